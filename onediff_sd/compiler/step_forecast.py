"""Which steps of one image run in full, and the forecast of the deep feature that the others get."""

import bisect
import contextlib
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from onediff_sd.compiler.step_caching import Feature, Step, caching

MIN_FULL_STEPS = 6
CACHED_COST = 0.12  # of a full step, for comparing; in a full-size model it is less


@dataclass(frozen=True)
class Policy:
    """`scripts/measure_step_cache.py` compares these."""

    early: float = 1.3  # above 1, full steps lie closer together at the start
    late: float = 1.0  # and at the end
    tail: int = 0  # the cached steps after the last full one
    damping: float = 0.8  # 0 reuses the last feature, and 1 follows the line through the last two


POLICY = Policy()


class Known(NamedTuple):
    step: int
    feature: Feature


def full_steps(steps: int, interval: int, policy: Policy = POLICY) -> list[int]:
    """One in `interval` on average. The first two are among them, since a forecast needs two features."""
    count = max(math.ceil(steps / interval), MIN_FULL_STEPS)
    if count >= steps:
        return list(range(steps))
    last = steps - 1 - policy.tail
    chosen = [0]
    for rank in range(1, count):
        share = (rank - 1) / (count - 2)
        warped = 1 - (1 - share**policy.early) ** policy.late
        earliest = chosen[-1] + 1
        latest = last - (count - 1 - rank)
        chosen.append(min(max(round(1 + warped * (last - 1)), earliest), latest))
    return chosen


def steps_of_the_same_cost(steps: int, interval: int) -> int:
    """How many plain steps could run instead."""
    full = len(full_steps(steps, interval))
    return round(full + CACHED_COST * (steps - full))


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
        self._known: dict[Hashable, list[Known]] = defaultdict(list)  # by branch, the last two

    @property
    def can_gain(self) -> bool:
        return len(self.full_steps) < self.steps

    def will_skip(self, index: int, branch: Hashable = None) -> bool:
        """Unless the call or the module turns out to have changed."""
        known = self._known[branch]
        if len(known) < 2 or not known[-1].step < index < self.steps:
            return False
        last_due = self.full_steps[bisect.bisect_right(self.full_steps, index) - 1]
        return known[-1].step >= last_due

    @contextlib.contextmanager
    def step(self, module: nn.Module, index: int, branch: Hashable = None) -> Iterator[Step]:
        """Call `module` once inside. It runs in full if its shapes, settings or weights have changed."""
        step = Step(forecast=self._forecast(index, branch) if self.will_skip(index, branch) else None)
        with caching(module, step) if self.can_gain else contextlib.nullcontext():
            yield step
        if step.skipped:
            self.skipped_calls += 1
        else:
            self._remember(index, branch, step.feature)

    def forget(self) -> None:
        """For a change that the module cannot see, such as another prompt. The next two steps run in full."""
        self._known.clear()

    def _forecast(self, index: int, branch: Hashable) -> Feature:
        older, newer = self._known[branch]
        ahead = (index - newer.step) / (newer.step - older.step)
        values = torch.lerp(older.feature.values, newer.feature.values, 1 + self._policy.damping * ahead)
        return newer.feature._replace(values=values)

    def _remember(self, index: int, branch: Hashable, feature: Feature | None) -> None:
        if feature is None:
            self._known[branch] = []
            return
        self.has_had_feature = True
        alike = [known for known in self._known[branch] if known.feature.origin == feature.origin]
        earlier = [known for known in alike if known.step < index]
        self._known[branch] = [*earlier[-1:], Known(index, feature)]
