"""Which steps of an image run in full under step caching.

A noise level is the noise's size over the image's, as k-diffusion's sigma is. A schedule has one for each step.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

MIN_FULL_STEPS = 8  # with fewer, plain steps come closer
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
    gaps = _gap_errors(levels, knee, power)
    least = gaps[1]  # for each step, the least error before it if it is the next full one
    predecessors = []
    for _ in range(count - 2):
        totals = least[:steps, None] + gaps
        predecessors.append(totals.argmin(0))
        least = totals.min(0)
    chosen = [steps]  # the end, and backwards from there
    for best in reversed(predecessors):
        chosen.append(int(best[chosen[-1]]))
    return 0, 1, *reversed(chosen[1:])


def _gap_errors(levels: Levels, knee: float, power: float) -> np.ndarray:
    """[steps, steps + 1]: the error of caching all steps between a full step and a later one, or the end.

    A cached step errs by its distance from the last full one in log-SNR, times the noise that it removes.
    Above `knee` that noise counts only relatively, since the model scales its input down.
    """
    sigmas = np.clip(levels, LEAST_LEVEL, 1 / LEAST_LEVEL)
    sigmas = np.minimum(sigmas, HIGH_LEVEL * (sigmas / HIGH_LEVEL) ** HIGH_WEIGHT)
    removed = np.abs(np.diff(np.log(np.append(sigmas, 0) + knee)))
    distances = np.triu(np.abs(np.log(sigmas[:, None] / sigmas)))  # [full step, cached step]
    errors = np.pad((removed * distances**power).cumsum(1), ((0, 0), (1, 0)))
    errors[np.tril_indices_from(errors)] = np.inf
    return errors
