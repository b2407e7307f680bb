"""One strategy's figures. The cold start and the warm one each have a new process."""

import dataclasses
import gc
import os
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors.torch import load_file, save_file

from onediff_sd.bench.memory import allocated_bytes
from onediff_sd.bench.timing import milliseconds, seconds
from onediff_sd.bench.transformers import strategies
from onediff_sd.bench.transformers.plan import ARCHITECTURES, OUR_8_BITS, WITH_GRAPH_FILES, Plan
from onediff_sd.bench.transformers.subjects import Call, RandomWeights, WholePipeline, other_sizes
from onediff_sd.quant.calibration.statistics import measure
from onediff_sd.utils.profiling import timed

STEPS_A_ROUND = 3


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@torch.no_grad()
def figures(strategy: str, warm: bool, model: str, plan: Plan, folder: Path) -> dict[str, Any]:
    """`folder` holds what one process leaves for later ones."""
    # A graph file must do without the caches, while torch.compile has nothing else.
    caches = folder / f"{strategy}.caches{'.empty' if warm and strategy in WITH_GRAPH_FILES else ''}"
    os.environ.update(TRITON_CACHE_DIR=str(caches / "triton"), TORCHINDUCTOR_CACHE_DIR=str(caches / "inductor"))
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    trial = _Trial(strategy, model, plan, folder)
    result = trial.warm() if warm else trial.cold()
    if plan.other_sizes and strategy != "eager" and warm == plan.warm:  # in the strategy's last process
        result["sizes"] = trial.at_other_sizes()
    return result


class _Trial:
    def __init__(self, strategy: str, model: str, plan: Plan, folder: Path) -> None:
        self.strategy, self.model, self.plan, self.device = strategy, model, plan, device()
        self.outputs, self.calibration = folder / "eager.safetensors", folder / "calibrate_info.txt"
        self.graph = folder / f"{strategy}.graph"
        dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        self.subject = (RandomWeights if model in ARCHITECTURES else WholePipeline)(model, plan, self.device, dtype)
        self.sizes = [self.subject.size, *(other_sizes(self.subject.size) if plan.other_sizes else ())]
        self.calls = [self.subject.step(size) for size in self.sizes]
        own_bytes = sum(weight.nbytes for weight in self.subject.transformer.parameters())
        self.other_bytes = allocated_bytes(self.device) - own_bytes
        strategies.quantize(strategy, self.subject.transformer, self.calibration)

    def cold(self) -> dict[str, Any]:
        subject, on_gpu = self.subject, self.device.type == "cuda"
        if on_gpu:
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
        with timed(self.device) as start:
            subject.transformer = strategies.compiled(self.strategy, subject.transformer, self.plan)
            self._step(self.calls[0])
        result: dict[str, Any] = {"cold_s": start.seconds}
        result["step_ms"] = milliseconds(self.device, lambda: self._step(self.calls[0]), STEPS_A_ROUND)
        if on_gpu:
            result["peak_mb"] = (torch.cuda.max_memory_allocated() - self.other_bytes) / 2**20
            result["resident_mb"] = (allocated_bytes(self.device) - self.other_bytes) / 2**20
        if self.strategy == "eager":
            result["setting"] = self._setting()
            self._leave_references()
        result["error"] = self._error(0)
        if self.strategy in WITH_GRAPH_FILES and self.plan.warm:
            subject.transformer.save_graph(self.graph)
        if isinstance(subject, WholePipeline):
            subject.run(subject.size, steps=2)
            result["pipeline_s"] = seconds(self.device, lambda: subject.run(subject.size, self.plan.steps))
        return result

    def warm(self) -> dict[str, Any]:
        with timed(self.device) as load:
            self.subject.transformer = strategies.compiled(self.strategy, self.subject.transformer, self.plan)
            if self.strategy in WITH_GRAPH_FILES:
                self.subject.transformer.load_graph(self.graph)
        first = self._first_step(0)
        result = {"warm_s": load.seconds + first["first_step_s"], "warm_error": first["error"]}
        if self.strategy in WITH_GRAPH_FILES:
            result |= {"load_s": load.seconds, "warm_compilations": first["compilations"]}
        return result

    def at_other_sizes(self) -> list[dict[str, Any]]:
        return [dataclasses.asdict(self.sizes[index]) | self._first_step(index) for index in range(1, len(self.sizes))]

    def _first_step(self, index: int) -> dict[str, Any]:
        before = strategies.compilations(self.strategy, self.subject.transformer)
        return {
            "first_step_s": seconds(self.device, lambda: self._step(self.calls[index])),
            "compilations": strategies.compilations(self.strategy, self.subject.transformer) - before,
            "error": self._error(index),
        }

    def _step(self, call: Call) -> torch.Tensor:
        return self.subject.transformer(*call[0], **call[1])[0]

    def _error(self, index: int) -> float:
        expected = load_file(self.outputs)[str(index)].to(self.device, torch.float64)
        return ((self._step(self.calls[index]) - expected).norm() / expected.norm()).item()

    def _leave_references(self) -> None:
        save_file({str(index): self._step(call).contiguous() for index, call in enumerate(self.calls)}, self.outputs)
        if set(self.plan.strategies_for(self.model)) & set(OUR_8_BITS):
            measure(self.subject.transformer, self.subject.calibration_run).save(self.calibration)

    def _setting(self) -> dict[str, Any]:
        model = self.subject.transformer
        depth = sum(len(child) for child in model.children() if isinstance(child, torch.nn.ModuleList))
        return dataclasses.asdict(self.subject.size) | {"depth": depth, "tiny": self.plan.tiny}
