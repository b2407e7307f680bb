"""Which steps of an image run in full under step caching.

A noise level is the noise's size over the image's, as k-diffusion's sigma is. A schedule has one for each step.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MIN_FULL_STEPS = 8  # with fewer, plain steps come closer
MAX_GAP = 16  # the most intervals between two full steps; with no bound, placing them takes cubic time
CACHED_COST = 0.12  # of a full step, for comparing; in a full-size model it is less
LEAST_LEVEL = 1e-3  # and its inverse is the greatest, so that each has a logarithm
HIGH_LEVEL = 15  # just over Stable Diffusion's highest
HIGH_WEIGHT = 0.75  # of a distance above that, where the image is hardly decided yet

Levels = tuple[float, ...]


def full_step_count(steps: int, interval: int) -> int:
    return min(steps, max(math.ceil(steps / interval), MIN_FULL_STEPS))


def steps_of_the_same_cost(steps: int, interval: int) -> int:
    """How many plain steps could run instead."""
    full = full_step_count(steps, interval)
    return round(full + CACHED_COST * (steps - full))


def levels_of(sigmas: Sequence[float], *, is_flow: bool) -> Levels:
    """A flow model's sigmas are the noise's share of the latents instead."""
    if not is_flow:
        return tuple(sigmas)
    return tuple(sigma / max(1 - sigma, LEAST_LEVEL) for sigma in sigmas)


@functools.lru_cache(64)
def full_steps(levels: Levels, interval: int, knee: float, power: float) -> tuple[int, ...]:
    """Those that leave the least expected error, by dynamic programming. A forecast needs the first two."""
    steps = len(levels)
    count = full_step_count(steps, interval)
    if count == steps:
        return tuple(range(steps))
    longest = min(MAX_GAP * interval, steps)
    gaps = _gap_errors(levels, longest, knee, power)
    least = np.full(longest + steps + 1, np.inf)  # after padding, the least error before each step if it runs in full
    least[longest + 1] = 0
    earlier = sliding_window_view(least[:-1], longest)  # laid out as `gaps` is
    choices = []
    for _ in range(count - 1):
        totals = earlier + gaps
        best = totals.argmin(1)
        least[longest:] = totals[np.arange(steps + 1), best]
        choices.append(best.astype(np.min_scalar_type(longest)))
    chosen = [steps]  # the end, and backwards from there
    for best in reversed(choices):
        chosen.append(chosen[-1] - longest + int(best[chosen[-1]]))
    return 0, *reversed(chosen[1:])


def _gap_errors(levels: Levels, longest: int, knee: float, power: float) -> np.ndarray:
    """[steps + 1, longest]: the error of caching all steps up to a step or the end, from each of those before it.

    A cached step errs by its distance from the last full one in log-SNR, times the noise that it removes.
    Above `knee` that noise counts only relatively, since the model scales its input down.
    """
    steps = len(levels)
    sigmas = np.clip(levels, LEAST_LEVEL, 1 / LEAST_LEVEL)
    sigmas = np.minimum(sigmas, HIGH_LEVEL * (sigmas / HIGH_LEVEL) ** HIGH_WEIGHT)
    removed = np.abs(np.diff(np.log(np.append(sigmas, 0) + knee)))
    cached = np.minimum(np.arange(steps)[:, None] + np.arange(longest), steps - 1)  # from each full step on
    distances = np.abs(np.log(sigmas[:, None] / sigmas[cached]))
    errors = (removed[cached] * distances**power).cumsum(1)  # [full step, gap - 1]
    gaps = np.arange(longest, 0, -1)
    full = np.arange(steps + 1)[:, None] - gaps
    return np.where(full >= 0, errors[np.maximum(full, 0), gaps - 1], np.inf)
