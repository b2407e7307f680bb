"""What the compiler can be told about a library's modules. With these defaults it assumes nothing."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import Tensor, nn


class LowRank(NamedTuple):
    """An adapter, which adds `strength * up @ down` to a layer's weight."""

    down: Tensor
    up: Tensor
    strength: float


class SlowPath(Exception):
    """The module has to run uncompiled, for the reason given."""


class Hints:
    ignored: frozenset[str] = frozenset()  # names of attributes and keys that never change a result

    def unwrap(self, module: nn.Module) -> tuple[nn.Module, list[LowRank]]:
        """The layer that a submodule stands for, and the adapters to merge into its weight. May raise `SlowPath`."""
        return module, []

    def owns_hook(self, hook: Callable[..., Any]) -> bool:
        """Whether a forward hook is one that the module installs for itself when it needs it."""
        return False

    def prepare(self, module: nn.Module, arguments: dict[str, Any], device: Any) -> float:
        """Bring a call's arguments into one form, in place. Returns the factor on the adapters' strength."""
        return 1.0

    def generalize(self, copy: nn.Module) -> bool:
        """Adjust a submodule's copy so that its trace serves every size.

        Returns whether its `forward` tests sizes only to choose between equal results.
        """
        return False

    def widened_for_range(self, module: nn.Module) -> bool:
        """Asked when compiling: whether float32, should the module be moved to it later, is only against overflow."""
        return False

    def ones_are_ordinary(self, module: nn.Module, classes: Collection[type]) -> bool:
        """Whether `module`, made of these classes, treats a size of one like any other."""
        return False
