"""What was added to an 8-bit weight, kept so that subtracting it restores the integers bit for bit."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from onediff_sd.kernels.int8 import Int8Weight

TOLERANCE = 0.01  # a delta computed again, on another device or in bfloat16, is still the same delta
MAX_DELTAS = 4  # a server that fuses and unloads adapter after adapter never subtracts any


@dataclass(frozen=True)
class FusedDeltas:
    """A weight's integers and scales before `deltas` were added. All of it lies in host memory."""

    values: Tensor
    scale: Tensor
    deltas: tuple[Tensor, ...] = ()

    @classmethod
    def none_yet(cls, int8: Int8Weight) -> "FusedDeltas":
        return cls(int8.values.to("cpu", copy=True), int8.scale.to("cpu", copy=True))

    def plus(self, delta: Tensor) -> "FusedDeltas":
        """The opposite of an earlier delta cancels it. Past the limit, the two oldest become one."""
        allowed = TOLERANCE * torch.linalg.vector_norm(delta, dtype=torch.float32)
        rests = [torch.linalg.vector_norm(earlier.to(delta.device).float() + delta) for earlier in self.deltas]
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
