"""Adapters, as changes of a layer's weight."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from onediff_sd.kernels.int8 import Int8Weight, Weight, along


class Update:
    """What an adapter adds to a weight, in the factored form in which it was trained."""

    def matrix(self) -> Tensor:
        """In float32, as [outputs, inputs * kernel height * kernel width]."""
        raise NotImplementedError

    def size(self) -> tuple[int, ...]:
        """That of `matrix`."""
        return tuple(self.matrix().shape)

    def tensors(self) -> list[Tensor]:
        found: list[Tensor] = []
        for part in vars(self).values():
            found += part.tensors() if isinstance(part, Update) else [part]
        return found

    def rows(self, index: Tensor) -> "Update":
        """The update of these output channels alone."""
        return Rows(self, index)


@dataclass(eq=False)
class Dense(Update):
    difference: Tensor

    def matrix(self) -> Tensor:
        return self.difference.reshape(len(self.difference), -1).float()


@dataclass(eq=False)
class LowRank(Update):
    """LoRA and LoCon."""

    up: Tensor  # [outputs, rank], or a 1x1 convolution's weight
    down: Tensor  # [rank, inputs, *kernel]

    def matrix(self) -> Tensor:
        return self.up.flatten(1).float() @ self.down.flatten(1).float()

    def size(self) -> tuple[int, ...]:
        return len(self.up), self.down.shape[1:].numel()

    def rows(self, index: Tensor) -> "LowRank":
        return LowRank(self.up[index], self.down)


@dataclass(eq=False)
class Tucker(Update):
    """A convolution whose channels are low-rank on both sides."""

    up: Tensor  # [rank, outputs]
    core: Tensor  # [rank, rank, *kernel]
    down: Tensor  # [rank, inputs]

    def matrix(self) -> Tensor:
        factors = [tensor.float() for tensor in (self.up, self.core, self.down)]
        return torch.einsum("ro,rs...,si->oi...", *factors).flatten(1)


@dataclass(eq=False)
class Hadamard(Update):
    """LoHa."""

    first: Update
    second: Update

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Hadamard":
        return cls(_factor(tensors, "hada", 1), _factor(tensors, "hada", 2))

    def matrix(self) -> Tensor:
        return self.first.matrix() * self.second.matrix()


@dataclass(eq=False)
class Kronecker(Update):
    """LoKr."""

    first: Update
    second: Update

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Kronecker":
        return cls(_factor(tensors, "lokr", 1), _factor(tensors, "lokr", 2))

    def matrix(self) -> Tensor:
        return torch.kron(self.first.matrix().contiguous(), self.second.matrix().contiguous())


@dataclass(eq=False)
class Rows(Update):
    whole: Update
    index: Tensor

    def matrix(self) -> Tensor:
        return self.whole.matrix()[self.index]


def _factor(tensors: Mapping[str, Tensor], kind: str, number: int) -> Update:
    """One side of a LoHa or a LoKr, under the names that LyCORIS and PEFT share."""
    name = f"{kind}_w{number}"
    if name in tensors:
        return Dense(tensors[name])
    up = tensors[f"{name}_a"]
    down = tensors[f"{name}_b"]
    core = tensors.get(f"{kind}_t{number}")
    return LowRank(up, down) if core is None else Tucker(up, core, down)


@dataclass(eq=False)
class Change:
    """One adapter on one weight: `weight + strength * update`, which DoRA then rescales."""

    update: Update
    strength: float = 1.0
    magnitude: Tensor | None = None  # DoRA's: the norm that each channel along `axis` is given
    axis: int = 0

    def tensors(self) -> list[Tensor]:
        return self.update.tensors() + ([] if self.magnitude is None else [self.magnitude])

    def delta(self, weight: Weight, earlier: Tensor) -> Tensor:
        """What it adds to `weight`, to which other adapters have added `earlier`."""
        update = self.update.matrix().reshape(earlier.shape) * self.strength
        if self.magnitude is None:
            return update
        direction = floats_of(weight) + update
        norm = torch.linalg.vector_norm(direction.movedim(self.axis, 0).flatten(1), dim=1)
        factor = self.magnitude.flatten().float() / norm.clamp_min(torch.finfo(norm.dtype).eps)
        return update + along(factor - 1, self.axis, direction) * (direction + earlier)


class Unwrapped(NamedTuple):
    """What a wrapper stands for. It leaves no guards, so it names the dicts and lists whose change would matter."""

    layer: nn.Module
    adapters: list[Change]  # to merge into the layer's weight
    containers: list[object]  # besides the wrapper's attributes
    called: list[nn.Module]  # its other parts, whose hooks would run


def floats_of(weight: Weight) -> Tensor:
    return weight.dequantize() if isinstance(weight, Int8Weight) else weight.float()
