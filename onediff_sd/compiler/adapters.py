"""Adapters, as changes of a layer's weight."""

from typing import Any, NamedTuple

from torch import Tensor, nn


class LowRank(NamedTuple):
    """An adapter, which adds `strength * up @ down` to a layer's weight."""

    down: Tensor
    up: Tensor
    strength: float


class Unwrapped(NamedTuple):
    """What a wrapper stands for. It leaves no facts, so it names the dicts and lists whose change would matter."""

    layer: nn.Module
    adapters: list[LowRank]  # to merge into the layer's weight
    containers: list[Any]  # besides the wrapper's attributes
    called: list[nn.Module]  # its other parts, whose hooks would run
