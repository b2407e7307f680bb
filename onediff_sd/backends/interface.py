"""What the compiler asks of a backend."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import torch
from torch import Tensor, fx

from onediff_sd.ir.graph import is_random


class Executable(ABC):
    """One graph on one device. Its placeholders are the `fixed` weights and sizes, then the `inputs`.

    Weights may be written in place between calls, or be other tensors of the same shape.
    """

    recordable: ClassVar[bool] = True  # whether it launches its kernels on PyTorch's current stream

    def __init__(self, graph: fx.Graph, device: torch.device) -> None:
        self.device = device
        self.random = any(map(is_random, graph.nodes))
        self.host_work = next(filter(self._needs_host, graph.nodes), None)  # a CUDA graph could not replay it

    @abstractmethod
    def __call__(self, fixed: list[Any], inputs: list[Tensor]) -> list[object]:
        """The outputs may share memory with the arguments or with each other."""

    @abstractmethod
    def prepare(self, fixed: list[Any], inputs: list[Tensor], shapes: Hashable) -> None:
        """Build and load all that these shapes need, and draw nothing from the random generator."""

    def laid_out(self, inputs: list[Tensor]) -> list[Tensor]:
        """As a call takes them."""
        return [tensor.contiguous() for tensor in inputs]

    def keeping_generators(self) -> contextlib.AbstractContextManager[None]:
        return torch.random.fork_rng([self.device] if self.device.type == "cuda" else [], enabled=self.random)

    def _needs_host(self, node: fx.Node) -> bool:
        if node.meta.get("device", self.device) == self.device:
            return False
        varies = node.meta.get("source", [None])[0] in ("input", "weight")
        moved = any(getattr(user.target, "overloadpacket", None) is torch.ops.aten.to for user in node.users)
        return varies or moved or bool(node.meta["shape"])


class Backend(ABC):
    """Each compiled module has its own, which keeps what was built for it."""

    name: ClassVar[str]
    fuses: ClassVar[bool] = False  # whether its graphs call our ops; otherwise they are ATen's, on float weights
    symbolic: ClassVar[bool] = False  # whether its graphs compute their sizes, from a few that they take
    takes_wrapped_weights: ClassVar[bool] = False  # tensor subclasses that name their inner tensors, as torchao's do

    def __init__(self, options: Any) -> None:
        """`options` are the module's. Raises `OneDiffError` if the backend cannot work here."""
        self.options = options
        self.built: dict[Any, Any] = {}
        # Entered around a build that takes much memory.
        self.making_room: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext

    @abstractmethod
    def executable(self, graph: fx.Graph, device: torch.device) -> Executable:
        """Each placeholder's `meta["source"]` says what it stands for."""

    def check_compiles_for(self, device: torch.device) -> None:
        """Raises `OneDiffError` if `device`, or this machine's tools, would stop a new graph."""
        return None

    def to_json(self) -> object:
        """`built`, for a graph file."""
        return None

    def from_json(self, saved: Any, path: str | os.PathLike[str], device: torch.device) -> dict[Any, Any]:
        """What can be added to `built`. It gives a notice for what is out of date."""
        return {}
