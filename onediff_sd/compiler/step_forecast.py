"""Which steps of one image run in full, and the forecast of the deep feature that the others get."""

import bisect
import contextlib
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from onediff_sd.compiler.step_caching import Feature, Step, caching
from onediff_sd.compiler.step_correction import Call, shortfall

MIN_FULL_STEPS = 8  # with fewer, plain steps come closer
CACHED_COST = 0.12  # of a full step, for comparing; in a full-size model it is less
DAMPING = 0.8  # of the trend that a forecast follows where the latents tell nothing
FADING_STEPS = 4  # so many from the end, a correction is halved: the last steps undo much of an error themselves


@dataclass(frozen=True)
class Policy:
    """`scripts/measure_step_cache.py` compares these."""

    early: float = 1.3  # above 1, full steps lie closer together at the start, where the layout is decided
    late: float = 1.25  # above 1, they also do at the end
    moves: int = 4  # how many of the last moves a forecast mixes
    ridge: float = 1e-4  # how firmly it holds to the trend, against the latents' last move
    correction: float = 1.0  # how much of the cached steps' shortfall the next full step makes up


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


def full_steps(steps: int, interval: int, policy: Policy = POLICY) -> list[int]:
    """One in `interval` on average. A forecast needs the first two, and nothing would mend an error in the last."""
    count = max(math.ceil(steps / interval), MIN_FULL_STEPS)
    if count >= steps:
        return list(range(steps))
    chosen = [0]
    for rank in range(1, count):
        share = (rank - 1) / (count - 2)
        warped = 1 - (1 - share**policy.early) ** policy.late
        earliest = chosen[-1] + 1
        latest = steps - (count - rank)
        chosen.append(min(max(round(1 + warped * (steps - 2)), earliest), latest))
    return chosen


def steps_of_the_same_cost(steps: int, interval: int) -> int:
    """How many plain steps could run instead."""
    full = len(full_steps(steps, interval))
    return round(full + CACHED_COST * (steps - full))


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

    def __init__(self, steps: int, interval: int, policy: Policy = POLICY) -> None:
        self.steps = steps
        self.full_steps = full_steps(steps, interval, policy)
        self.skipped_calls = 0
        self.has_had_feature = False
        self._policy = policy
        self._histories: dict[Hashable, History] = {}  # by branch

    @property
    def can_gain(self) -> bool:
        return len(self.full_steps) < self.steps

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
        if len(earlier) < 2:
            return output
        remaining = max(self.steps - 1 - index, 0)
        weight = self._policy.correction * remaining / (remaining + FADING_STEPS)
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
