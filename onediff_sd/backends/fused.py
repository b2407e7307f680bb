"""Runs a fused graph op by op: Triton kernels on a GPU, their PyTorch references elsewhere."""

import os
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, fx

from onediff_sd.backends.interface import Backend, Executable
from onediff_sd.errors import log
from onediff_sd.ir.rewrite import aten, order_of
from onediff_sd.kernels import tiles
from onediff_sd.kernels.jit import gpu, launch
from onediff_sd.kernels.jit.driver import Binary
from onediff_sd.kernels.jit.variant import Variant, toolchain
from onediff_sd.utils.types import JsonObject

MAX_PREPARED = 256  # shapes that a graph remembers


class Fused(Backend):
    name = "fused"
    fuses = True
    built: dict[Variant, Binary]

    def __init__(self, options: object) -> None:
        super().__init__(options)
        self._tables: dict[int, tiles.Table] = {}  # by capability; once set, one stays, so that a seed repeats

    def executable(self, graph: fx.Graph, device: torch.device) -> Executable:
        return OpByOp(graph, device, self.built, self._choose_tile)

    def _choose_tile(self, card: gpu.Gpu, gemm: tiles.Gemm) -> tiles.Tile:
        if card.capability not in self._tables:
            self._tables[card.capability] = tiles.usual_table(card)
        return self._tables[card.capability].cheapest(card, gemm)

    def to_json(self) -> JsonObject:
        kernels = [[variant, self.built[variant].to_json()] for variant in sorted(self.built, key=str)]
        tables = {str(capability): table.to_json() for capability, table in sorted(self._tables.items())}
        return {"toolchain": toolchain(), "kernels": kernels, "tiles": tables}

    def from_json(self, saved: JsonObject, path: str | os.PathLike[str], device: torch.device) -> dict[Variant, Binary]:
        kernels = {Variant.from_json(variant): Binary.from_json(binary) for variant, binary in saved["kernels"]}
        outdated = saved["toolchain"] != toolchain()
        if not outdated:
            self._adopt_tables(saved["tiles"], path)
        if not kernels or not torch.cuda.is_available():
            return {}
        device = device if device.type == "cuda" else torch.device("cuda")  # an offloaded module will run there
        capabilities = {variant.capability for variant in kernels}
        if outdated or gpu.gpu_of(device).capability not in capabilities:
            origin = f"sm_{min(capabilities)} from {saved['toolchain']}"
            log.warning("%s has kernels for %s, so they will be rebuilt.", path, origin)
        if outdated:
            return {}
        launch.binaries.update(kernels)
        return kernels

    def _adopt_tables(self, saved: JsonObject, path: str | os.PathLike[str]) -> None:
        """The file's kernels and images came from these, whatever this machine was tuned to."""
        for capability, fields in saved.items():
            table = tiles.Table.from_json(int(capability), fields)
            if self._tables.setdefault(int(capability), table) != table:
                log.warning(
                    "%s was built with other tiles than this module already has, so its images may differ in their "
                    "rounding. Load it before the first call.",
                    path,
                )


class OpByOp(Executable):
    def __init__(
        self, graph: fx.Graph, device: torch.device, kernels: dict[Variant, Binary], chooser: tiles.Chooser
    ) -> None:
        """It adds the kernels that it uses to `kernels`."""
        super().__init__(graph, device)
        self._kernels = kernels
        self._chooser = chooser
        self._prepared: set[Hashable] = set()
        self._read_channels_last = list(map(_is_read_channels_last, graph.find_nodes(op="placeholder")))
        code = graph.python_code("self")
        exec(compile(code.src, "<onediff_sd graph>", "exec"), code.globals)
        self._forward = code.globals["forward"]

    def __call__(self, fixed: Sequence[object], inputs: list[Tensor]) -> list[object]:
        with tiles.choosing(self._chooser):
            return self._forward(None, *fixed, *inputs)

    def laid_out(self, inputs: list[Tensor]) -> list[Tensor]:
        """One that comes channels-last and is only read so, as a ControlNet's residual is, stays as it lies."""
        pairs = zip(inputs, self._read_channels_last[len(self._read_channels_last) - len(inputs) :])
        return [
            x if last and x.is_contiguous(memory_format=torch.channels_last) else x.contiguous() for x, last in pairs
        ]

    def prepare(self, fixed: Sequence[object], inputs: list[Tensor], shapes: Hashable) -> None:
        if not gpu.has_kernels(self.device) or shapes in self._prepared:
            return
        with self.keeping_generators():
            with launch.precompile() as precompilation:
                self(fixed, inputs)
            used = precompilation.used
            if not gpu.is_verified(self.device) and any(launch.binaries[variant].passed is None for variant in used):
                self(fixed, inputs)  # checks them, which cannot be done while a CUDA graph is recorded
        self._kernels |= {variant: launch.binaries[variant] for variant in used}
        launch.load(used, self.device)
        if len(self._prepared) >= MAX_PREPARED:
            self._prepared.clear()
        self._prepared.add(shapes)


def _is_read_channels_last(x: fx.Node) -> bool:
    return all(user.target is aten.permute.default and order_of(user) == [0, 2, 3, 1] for user in x.users)
