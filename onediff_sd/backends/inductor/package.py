"""One AOTInductor package, and the calls that it serves."""

import base64
import hashlib
import platform
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

Fixed = Tensor | int  # a weight or a size


@dataclass(frozen=True)
class Package:
    machine: str
    graph: str  # a digest of the graph and of its arguments' types
    settings: str  # the user's options for Inductor
    guards: str  # a Python condition on the sizes, as PyTorch writes it
    archive: bytes = field(repr=False, compare=False)
    _loaded: dict[torch.device, Any] = field(default_factory=dict, repr=False, compare=False)

    def has(self, settings: str) -> bool:
        """With no settings, any package will do, so that a server need not repeat how its packages were tuned."""
        return settings in ("", self.settings)

    def fits(self, machine: str, graph: str, sizes: list[int]) -> bool:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        if self.machine != machine or self.graph != graph:
            return False
        return ShapeEnv().evaluate_guards_expression(self.guards, sizes)

    def loaded(self, device: torch.device) -> Any:
        """`aoti_load_package` would import Inductor and start a C++ compiler, to learn what `machine` says."""
        if device not in self._loaded:
            index = -1 if device.index is None else device.index
            single_threaded = True  # on the caller's thread, which a CUDA graph can record
            runners = 1
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "model.pt2")
                path.write_bytes(self.archive)
                loader: Any = torch._C._aoti.AOTIModelPackageLoader
                self._loaded[device] = loader(str(path), "model", single_threaded, runners, index)
        return self._loaded[device]

    def to_json(self) -> list[str]:
        archive = base64.b64encode(self.archive).decode()
        return [self.machine, self.graph, self.settings, self.guards, archive]

    @classmethod
    def from_json(cls, saved: list[str]) -> "Package":
        machine, graph, settings, guards, archive = saved
        return cls(machine, graph, settings, guards, base64.b64decode(archive))


def machine(device: torch.device) -> str:
    """All that a package's native code needs. Inductor uses every instruction that this CPU has."""
    features = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
    digest = hashlib.sha256(str(features).encode()).hexdigest()[:6]
    host = f"{platform.machine()} CPU {digest} and PyTorch {torch.__version__}"
    if device.type != "cuda":
        return host
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}, {host}"


def plain_tensors(tensor: Tensor) -> list[Tensor]:
    """What a package takes for it: itself, or the inner tensors of a subclass such as torchao's."""
    if is_traceable_wrapper_subclass(tensor):
        names, _ = tensor.__tensor_flatten__()
        return [getattr(tensor, name) for name in names]
    return [tensor]
