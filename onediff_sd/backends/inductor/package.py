"""One AOTInductor package, and the calls that it serves."""

import base64
import tempfile
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class Package:
    machine: str
    graph: str  # a digest of the graph and of its arguments' types
    settings: str  # the user's options for Inductor
    guards: str  # a Python condition on the sizes, as PyTorch writes it
    archive: bytes = field(repr=False, compare=False)
    _loaded: dict[torch.device, Any] = field(default_factory=dict, repr=False, compare=False)

    def has(self, settings: str) -> bool:
        """One who asks for none takes any, so that a server need not repeat how its packages were tuned."""
        return settings in ("", self.settings)

    def fits(self, machine: str, graph: str, sizes: list[int]) -> bool:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        same = (self.machine, self.graph) == (machine, graph)
        return same and ShapeEnv().evaluate_guards_expression(self.guards, sizes)

    def loaded(self, device: torch.device) -> Any:
        """`aoti_load_package` would import Inductor and start a C++ compiler, to learn what `machine` says."""
        if device not in self._loaded:
            with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
                file.write(self.archive)
                file.flush()
                index = -1 if device.index is None else device.index
                # On the caller's thread alone, which a CUDA graph can record.
                self._loaded[device] = torch._C._aoti.AOTIModelPackageLoader(file.name, "model", True, 1, index)  # type: ignore[call-arg]
        return self._loaded[device]

    def to_json(self) -> list[str]:
        return [self.machine, self.graph, self.settings, self.guards, base64.b64encode(self.archive).decode()]

    @classmethod
    def from_json(cls, saved: list[str]) -> "Package":
        machine, graph, settings, guards, archive = saved
        return cls(machine, graph, settings, guards, base64.b64decode(archive))
