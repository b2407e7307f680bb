"""The forecast of the deep feature that cached steps get, and the cache that follows one image."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from onediff_sd.compiler.step_caching import Feature, Step, caching
from onediff_sd.compiler.step_correction import Call, shortfall
from onediff_sd.compiler.step_schedule import Levels, full_step_count, full_steps

DAMPING = 0.8  # of the trend that a forecast follows where the latents tell nothing
FADING_STEPS = 4  # so many from the end, a correction is halved: the last steps undo much of an error themselves


@dataclass(frozen=True)
class Policy:
    """`scripts/measure_step_cache.py` compares these."""

    knee: float = 2.0  # the noise level above which a step's size counts relatively; raising it favours early steps
    power: float = 1.0  # with which a forecast's error grows over its distance
    moves: int = 4  # how many of the last moves a forecast mixes
    ridge: float = 1e-4  # how firmly it holds to the trend, against the latents' last move
    corrected: int = (
        1  # the most cached steps in a row that a full step makes up for; over more, it gains little or overshoots
    )


POLICY = Policy()


class State(NamedTuple):
    """At a full step, or the move from one full step to the next."""

    step: int
    latents: Tensor  # [batch, elements], in float32
    feature: Tensor


class History(NamedTuple):
    origin: Hashable  # of its features
    last: State
    moves: list[State]  # the oldest first
    calls: list[Call]  # the last full step's, then those of the cached steps since


def forecast(history: History, index: int, latents: Tensor, policy: Policy) -> Tensor:
    """Finds the mix of earlier moves that best explains where the latents went, and moves the feature alike.

    That is Anderson's multi-secant model. Extrapolating over the steps alone overshoots where guidance makes the
    latents swing from step to step. Each sample has its own mix, and nothing here waits for the GPU.
    """
    last = history.last
    moves = torch.stack([move.latents for move in history.moves], dim=1)  # [batch, moves, elements]
    present = _flat(latents)
    # As sums, since autocast and TF32 would round a GEMM.
    gram = (moves[:, :, None] * moves[:, None]).sum(-1)
    alignment = (moves * (present - last.latents)[:, None]).sum(-1)

    rounding = (torch.finfo(latents.dtype).eps / 2) ** 2 * present.square().sum(-1)
    ridge = policy.ridge * gram[:, -1, -1] + rounding + torch.finfo(torch.float32).eps  # [batch]
    gram.diagonal(dim1=1, dim2=2).add_(ridge[:, None])
    alignment[:, -1] += ridge * DAMPING * (index - last.step) / history.moves[-1].step
    mix = torch.linalg.solve_ex(gram, alignment).result

    values = last.feature.view(len(mix), -1)  # a video's feature may have a row for each frame
    for share, move in zip(mix.to(values.dtype).split(1, dim=1), history.moves):
        values = torch.addcmul(values, share, move.feature.view_as(values))
    return values.view_as(last.feature)


class StepCache:
    """For one image, or one batch of them, in one thread.

    A branch is any key that tells apart the calls of one step, such as the two halves of guidance.
    """

    def __init__(self, steps: int, levels: Callable[[], Levels], interval: int, policy: Policy = POLICY) -> None:
        """`levels` is called once the loop runs: some pipelines set their timesteps only inside it."""
        self.steps = steps
        self.can_gain = full_step_count(steps, interval) < steps
        self.skipped_calls = 0
        self.has_had_feature = False
        self._levels = levels
        self._interval = interval
        self._policy = policy
        self._histories: dict[Hashable, History] = {}  # by branch

    @functools.cached_property
    def full_steps(self) -> tuple[int, ...]:
        return full_steps(self._levels(), self._interval, self._policy.knee, self._policy.power)

    def will_skip(self, index: int, branch: Hashable = None) -> bool:
        """Unless the call or the module turns out to have changed."""
        history = self._histories.get(branch)
        if not (history and history.moves and history.last.step < index < self.steps):
            return False
        last_due = self.full_steps[bisect.bisect_right(self.full_steps, index) - 1]
        return history.last.step >= last_due

    @contextlib.contextmanager
    def step(self, module: nn.Module, index: int, branch: Hashable, latents: Tensor) -> Iterator[Step]:
        """Call `module` once inside, on these latents. It runs in full if its shapes, settings or weights changed."""
        if not self.can_gain:
            yield Step()
            return
        with caching(module, Step(forecast=self._forecast(index, branch, latents))) as step:
            yield step
        if step.skipped:
            self.skipped_calls += 1
        elif step.feature:
            self._remember(index, branch, latents, step.feature)
        else:
            self._histories.pop(branch, None)

    def corrected(self, index: int, branch: Hashable, latents: Tensor, output: Tensor) -> Tensor:
        """Call it after each `step`. A full step's output also makes up for the cached steps before it."""
        history = self._histories.get(branch)
        if not history or len(output) != len(latents):
            return output
        history.calls.append(Call(_flat(latents).clone(), _flat(output).clone()))
        if history.last.step != index:
            return output
        *earlier, now = history.calls
        history.calls[:] = [now]
        if not 1 <= len(earlier) - 1 <= self._policy.corrected:
            return output
        remaining = max(self.steps - 1 - index, 0)
        weight = remaining / (remaining + FADING_STEPS)
        total = now.output + weight * shortfall(earlier[0], earlier[1:], now)
        return total.view(output.shape).to(output.dtype)

    def forget(self) -> None:
        """For a change that the module cannot see, such as another prompt. The next two steps run in full."""
        self._histories.clear()

    def _forecast(self, index: int, branch: Hashable, latents: Tensor) -> Feature | None:
        if not self.will_skip(index, branch):
            return None
        history = self._histories[branch]
        if history.last.latents.shape != (len(latents), latents[0].numel()):
            return None
        return Feature(forecast(history, index, latents, self._policy), history.origin)

    def _remember(self, index: int, branch: Hashable, latents: Tensor, feature: Feature) -> None:
        self.has_had_feature = True
        now = State(index, _flat(latents).clone(), feature.values)
        history = self._histories.get(branch)
        moves: list[State] = []
        calls: list[Call] = []
        if history and history.origin == feature.origin and history.last.step <= index:
            if history.last.step == index:  # a second call of one step, with no branch of its own
                return
            last = history.last
            move = State(index - last.step, now.latents - last.latents, now.feature - last.feature)
            moves = [*history.moves, move][-self._policy.moves :]
            calls = history.calls
        self._histories[branch] = History(feature.origin, now, moves, calls)


def _flat(x: Tensor) -> Tensor:
    return x.flatten(1).float()
