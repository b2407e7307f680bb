"""What was added to an 8-bit weight, kept so that subtracting it restores the integers bit for bit."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.linalg import vector_norm

from onediff_sd.kernels.int8 import FP8, Int8Weight, along

TOLERANCE = 0.01  # a delta computed again, on another device or in bfloat16, is still the same delta
MAX_DELTAS = 4  # a server that fuses and unloads adapter after adapter never subtracts any
MAX_NUDGE = 0.25  # of a row's norm; past it the row is better off with a scale of its own
MIN_LOSS = 0.03  # the share of a change that rounding to nearest may drop


@dataclass(frozen=True)
class FusedDeltas:
    """A weight's integers and scales before `deltas` were added. All of it lies in host memory."""

    values: Tensor
    scale: Tensor
    deltas: tuple[Tensor, ...] = ()

    @classmethod
    def none_yet(cls, int8: Int8Weight) -> "FusedDeltas":
        return cls(int8.values.to("cpu", copy=True), int8.scale.to("cpu", copy=True))

    def plus(self, delta: Tensor, tolerance: float = TOLERANCE) -> "FusedDeltas":
        """The opposite of an earlier delta cancels it. Past the limit, the two oldest become one."""
        allowed = tolerance * vector_norm(delta, dtype=torch.float32)
        rests = [vector_norm(earlier.to(delta.device).float() + delta) for earlier in self.deltas]
        if rests and min(rests) <= allowed:
            index = rests.index(min(rests))
            return replace(self, deltas=self.deltas[:index] + self.deltas[index + 1 :])
        deltas = (*self.deltas, delta.to("cpu", copy=True))
        if len(deltas) > MAX_DELTAS:
            deltas = (deltas[0].float() + deltas[1], *deltas[2:])
        return replace(self, deltas=deltas)

    def result(self, like: Int8Weight) -> Int8Weight:
        """The weight with all the deltas in it, rounded once."""
        device = like.values.device
        base = replace(like, values=self.values.to(device), scale=self.scale.to(device))
        deltas = [delta.to(device).float() for delta in self.deltas]
        return base.plus(sum(deltas[1:], deltas[0])) if deltas else base


def is_nudge(int8: Int8Weight, floats: Tensor) -> bool:
    """Whether `floats` are this weight's own with a change so small that rounding to nearest would drop part of it.

    That is what fusing a DoRA assigns. Such floats cluster around the 8-bit levels, and the mean cosine of their phase
    between levels is the share that is dropped. A checkpoint's floats, however similar, have any phase.
    """
    if not floats.is_floating_point():
        return False
    present = int8.dequantize()
    distances = vector_norm((floats - present).flatten(1), dim=1)
    norms = vector_norm(present.flatten(1), dim=1)
    only_cast = vector_norm(distances) <= 0.3 * torch.finfo(floats.dtype).eps * vector_norm(norms)
    if only_cast or not (distances <= MAX_NUDGE * norms).all():
        return False
    steps = (floats / along(int8.gain, 1, floats) / along(int8.scale, 0, floats)).abs()
    steps = steps[(steps > 4) & (steps < 126)]  # any weight has a peak at zero, and each row's largest on a level
    if int8.values.dtype == FP8:
        steps = torch.frexp(steps).mantissa * 16  # eight levels from one power of two to the next
    chance = 5 / math.sqrt(2 * max(1, len(steps)))  # five standard deviations of that mean
    return bool(torch.cos(2 * math.pi * steps).mean() > max(MIN_LOSS, chance))


def nudge_tolerance(delta: Tensor, floats: Tensor) -> float:
    """Unfusing a DoRA divides the rounded weight, so it gives only roughly the opposite of fusing."""
    rounding = torch.finfo(delta.dtype).eps * vector_norm(floats.float()) / vector_norm(delta.float())
    return min(0.1 + float(rounding), 0.5)
