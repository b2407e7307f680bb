"""What the compiler can be told about a library's modules. With these defaults it assumes nothing."""

from collections.abc import Callable, Collection

import torch
from torch import nn

from onediff_sd.compiler.adapters import Unwrapped
from onediff_sd.utils.types import Kwargs


class Size(int):
    """An integer argument that a graph takes as an input, as it does a tensor's size."""


class Obstacle(Exception):
    """Why a module cannot be one graph. It says what the module does, such as "has a forward hook"."""

    def __init__(self, reason: str, place: str = "", writes: bool = False) -> None:
        super().__init__(f"{place or 'it'} {reason}")
        self.reason = reason
        self.place = place  # the path of the submodule at fault
        self.writes = writes  # whether a call changes some state


class Hints:
    def ignored(self, owner: object) -> frozenset[str]:
        """The names of this object's attributes or keys that never change a result."""
        return frozenset()

    def is_library(self, python_module: str) -> bool:
        """Whether its global dicts and lists are registries, which grow with use and change no result."""
        return python_module.partition(".")[0] == "torch"

    def unwrap(self, module: nn.Module) -> Unwrapped | None:
        """None unless this submodule only wraps a layer. May raise `Obstacle`."""
        return None

    def cannot_merge(self, module: nn.Module, parts: Collection[object]) -> str | None:
        """Why the adapters inside `module` cannot be merged, if there is a reason."""
        return None

    def takes_any_layout(self, parts: Collection[object]) -> bool:
        """Whether a module of these parts still runs uncompiled once its convolutions' weights are channels-last."""
        return False

    def returns_any_layout(self, module: nn.Module) -> bool:
        """Whether its outputs may stay channels-last within `one_image`, where only another model reads them."""
        return False

    def own_name(self, weight: str) -> str | None:
        """A weight's path in the bare model, or None if users add or resize it and still call that the same model."""
        return weight

    def uses_up(self, module: nn.Module) -> Collection[str]:
        """The arguments that `forward` empties, and that no caller reads afterwards."""
        return ()

    def steady_arguments(self, module: nn.Module) -> Collection[str]:
        """Those that mostly stay the same over an image's steps. A wrong guess costs a little time, and no more."""
        return ()

    def owns_hook(self, hook: Callable[..., object]) -> bool:
        """Whether a forward hook is one that the module installs for itself when it needs it."""
        return False

    def is_cancellation(self, error: Exception) -> bool:
        """Whether the module raises it to stop at its user's wish, which says nothing about capturing it."""
        return False

    @staticmethod
    def quicker_members(kind: type) -> dict[str, object]:
        """What the compiled subclass of `kind` overrides besides `forward`, with the same results."""
        return {}

    def prepare(self, module: nn.Module, arguments: Kwargs, device: torch.device | None) -> float:
        """Bring a call's arguments into one form, in place. Returns the factor on the adapters' strength."""
        return 1.0

    def generalize(self, copy: nn.Module) -> bool:
        """Adjust a submodule's copy so that its trace serves every size.

        Returns whether its `forward` tests sizes only to choose between equal results, unless it is patched.
        """
        return False

    def widened_for_range(self, module: nn.Module) -> bool:
        """Asked when compiling: whether float32, should the module be moved to it later, is only against overflow."""
        return False

    def ones_are_ordinary(self, module: nn.Module, parts: Collection[object]) -> bool:
        """Whether `module`, made of these parts, treats a size of one like any other, unless it is patched."""
        return False

    def unbatched_arguments(self, module: nn.Module) -> Collection[str]:
        """Those that all samples share, so that their tensors' first axis is not the batch."""
        return ()
