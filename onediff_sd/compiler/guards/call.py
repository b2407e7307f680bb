"""One call of a module, in a form that does not depend on how its arguments were passed."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from onediff_sd.compiler.guards.state import State
from onediff_sd.compiler.hints import Hints
from onediff_sd.utils.types import Args, Kwargs

Numbers = dict[str, Any]  # by an argument's path, a tensor's shape or a float's value


class Call:
    def __init__(
        self, module: nn.Module, args: Args, kwargs: Kwargs, hints: Hints, device: torch.device | None
    ) -> None:
        """`device` is where the module's weights are, if it has any."""
        names, self._defaults = _parameters(type(module).forward)
        self._positional = [names[index] if index < len(names) else f"*{index}" for index in range(len(args))]
        if repeated := kwargs.keys() & self._positional:
            raise TypeError(f"forward() got multiple values for argument {repeated.pop()!r}")
        self._keywords = set(kwargs)
        self.arguments = self._defaults | dict(zip(self._positional, args)) | kwargs
        self.adapter_scale = hints.prepare(module, self.arguments, device)
        self.state = State(self.arguments, hints)
        if others := [name for name in kwargs if name not in names and name not in self._defaults]:
            self.state.guards["(other keywords)"] = " ".join(others)  # in their order
        tensors = self.state.tensors
        self.device = device or next((tensor.device for tensor in tensors.values()), torch.device("cpu"))
        if torch.is_autocast_enabled(self.device.type):
            self.state.guards["(autocast)"] = str(torch.get_autocast_dtype(self.device.type))
        floats = {path: guard for path, guard in self.state.guards.items() if isinstance(guard, float)}
        self.numbers: Numbers = floats | {path: list(tensor.shape) for path, tensor in tensors.items()}
        self.numbers |= {path: [size] for path, size in self.state.sizes.items()}

    def is_given(self, argument: str) -> bool:
        return argument in self._keywords or argument in self._positional

    def apply(self, forward: Callable[..., object], module: nn.Module, arguments: Kwargs) -> object:
        """Call `forward` as it was called, with other values for the arguments."""
        keywords = {name: arguments[name] for name in arguments if name in self._keywords}
        return forward(module, *(arguments[name] for name in self._positional), **keywords)


@functools.lru_cache(1024)
def _parameters(forward: Callable[..., object]) -> tuple[list[str], Kwargs]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return positional, {p.name: p.default for p in parameters if p.default is not p.empty}
