"""The jobs that time one variant's starts and steps. Each has a new process."""

import dataclasses
import gc
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from onediff_sd.bench import images, kernels, layers, subjects, variants, workloads
from onediff_sd.bench.memory import allocated_mb, peak_mb, reserved_mb
from onediff_sd.bench.plan import FP8_PEER, OUR_8_BITS, OURS, PEER, Figures, Plan, Size, shape_name
from onediff_sd.bench.processes import TURN, Task
from onediff_sd.bench.subjects import TransformerPipeline, UnetPipeline
from onediff_sd.bench.timing import milliseconds, seconds
from onediff_sd.utils.profiling import timed

SLOW_STEPS_A_ROUND = 3  # for a transformer, and for eager
RECORDING_STEPS = 3  # torch.compile records its CUDA graph on the third

# The variants that take part in each of a UNet's extras.
ENTRANTS = {
    "picture": ("eager", PEER, FP8_PEER, "int8"),
    "images": (PEER, FP8_PEER),  # our side has jobs of its own
    "kernels": ("default", "int8"),
    "ops": ("int8",),
}


@dataclass(frozen=True)
class Entry:
    """One variant of one model."""

    model: str
    variant: str
    plan: Plan
    rivals: tuple[str, ...]  # all of the model's variants
    folder: Path  # where the model's processes leave files for each other
    side_by_side: bool = False  # whether other processes prepare at the same time


def main(entry: Entry, shapes: Sequence[dict[str, int]], other_sizes: bool) -> dict[str, Task]:
    """The cold start, the step, and all that can follow them in the same process."""
    trial = _Trial(entry, caches=entry.variant)
    tasks = {"step": trial.step(trial.cold_start())}
    subject = trial.subject
    if isinstance(subject, TransformerPipeline):
        tasks["pipeline"] = trial.whole_pipeline(subject)
    if isinstance(subject, UnetPipeline):
        extras = {
            "picture": images.one_image(subject, entry.plan.steps),
            "images": images.few_and_many_steps(subject),
            "kernels": trial.kernels(),
            "ops": trial.ops(),
        }
        for name, task in extras.items():
            if name in entry.plan.extras and entry.variant in ENTRANTS[name]:
                tasks[name] = task
    if other_sizes:
        tasks["sizes"] = trial.other_sizes()
    return tasks | {shape_name(shape): trial.next_shape(shape) for shape in shapes}


def warm_start(entry: Entry, other_sizes: bool) -> dict[str, Task]:
    """A graph file must do without the cold start's caches; torch.compile has nothing else."""
    caches = f"{entry.variant}-warm" if entry.variant in OURS else entry.variant
    return {"warm start": _Trial(entry, caches).warm_start(other_sizes)}


def own_shape(entry: Entry, shape: dict[str, int]) -> dict[str, Task]:
    """torch.compile is fastest at the first shape that it sees, so each gets a process."""
    trial = _Trial(entry, caches=f"{entry.variant}-{entry.plan.shapes.index(shape)}")
    return {shape_name(shape): trial.first_shape(shape)}


def server_workloads(entry: Entry) -> dict[str, Task]:
    """In a process of their own, since they count its memory."""
    return {"workloads": _Trial(entry, caches="workloads").workloads()}


class _Trial:
    def __init__(self, entry: Entry, caches: str) -> None:
        os.environ["TRITON_CACHE_DIR"] = str(entry.folder / "triton" / caches)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(entry.folder / "inductor" / caches)
        self.entry = entry
        self.variant = entry.variant
        self.device = subjects.device()
        self.graph_file = entry.folder / f"{entry.variant}.graph"
        self.started = entry.folder / f"{entry.variant}.started"
        self.calibration_file = entry.folder / "calibrate_info.txt"
        self.subject = subjects.subject_class(entry.model)(entry.model, entry.plan)
        self.calls = {size: self.subject.call(size) for size in self._sizes()}
        own_mb = sum(weight.nbytes for weight in self.subject.denoiser.parameters()) / 2**20
        self.other_parts_mb = allocated_mb() - own_mb
        variants.prepare_weights(self.variant, self.subject, self.calibration_file)

    def cold_start(self) -> Figures:
        size = self.subject.size
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
        with timed(self.device) as start:
            self._compile()
            self._start(size)
        self._warm_up(size)
        figures = {"cold_s": start.seconds, "side_by_side": self.entry.side_by_side}
        if self.device.type == "cuda":
            figures["peak_mb"] = peak_mb() - self.other_parts_mb
            figures["resident_mb"] = allocated_mb() - self.other_parts_mb
        if self.variant in OURS and "warm" not in self.entry.plan.skipped:
            self.subject.denoiser.save_graph(self.graph_file)
        self.started.touch()
        return figures

    def step(self, cold_start: Figures) -> Task:
        yield cold_start | {"setting": self._setting()}
        if self.variant == "eager":  # it leaves what the others need
            for size in self.calls:
                save_file({"output": self._step(size).contiguous()}, self._reference(size))
            if set(self.entry.rivals) & set(OUR_8_BITS) and not self.entry.side_by_side:
                variants.calibration(self.subject, self.calibration_file)
        yield TURN
        yield self._timed_step(self.subject.size)

    def warm_start(self, other_sizes: bool) -> Task:
        yield TURN
        if not self.started.exists():  # the cold start has failed, and has said why
            return
        with timed(self.device) as load:
            self._compile()
            if self.variant in OURS:
                self.subject.denoiser.load_graph(self.graph_file)
        first = self._first_step(self.subject.size)
        yield {"warm_s": load.seconds + first["first_step_s"], "warm_error": first["error"]}
        if self.variant in OURS:
            yield {"load_s": load.seconds, "warm_compilations": first["compilations"]}
        if other_sizes:
            yield self._at_other_sizes()

    def other_sizes(self) -> Task:
        yield TURN
        yield self._at_other_sizes()

    def first_shape(self, shape: dict[str, int]) -> Task:
        size = dataclasses.replace(self.subject.size, **shape)
        self._compile()
        self._warm_up(size)
        yield TURN
        yield {"shapes": {shape_name(shape): self._timed_step(size)}}

    def next_shape(self, shape: dict[str, int]) -> Task:
        size = dataclasses.replace(self.subject.size, **shape)
        yield TURN
        first = self._first_step(size)
        yield {"shapes": {shape_name(shape): first | self._timed_step(size)}}

    def whole_pipeline(self, subject: TransformerPipeline) -> Task:
        steps = self.entry.plan.steps
        subject.generate(subject.size, steps=2)
        yield TURN
        yield {"image_ms": 1e3 * seconds(self.device, lambda: subject.generate(subject.size, steps))}

    def kernels(self) -> Task:
        yield TURN
        yield {"kernels": kernels.by_kind(lambda: self._step(self.subject.size))}

    def ops(self) -> Task:
        yield TURN
        yield {"ops": layers.single_ops(self.subject.denoiser)}

    def workloads(self) -> Task:
        self._compile()
        self._warm_up(self.subject.size)
        yield TURN
        yield {"workloads": workloads.figures(self.subject.denoiser, self.entry.plan.steps)}
        del self.subject, self.calls
        gc.collect()
        torch.cuda.empty_cache()
        yield {"workloads": {"left_after_del_mb": reserved_mb()}}

    def _sizes(self) -> list[Size]:
        plan = self.entry.plan
        size = self.subject.size
        others = subjects.other_sizes(size) if "sizes" in plan.extras else []
        return [size, *others, *(dataclasses.replace(size, **shape) for shape in plan.shapes)]

    def _compile(self) -> None:
        variants.compile_subject(self.variant, self.subject, self.entry.plan)

    def _step(self, size: Size) -> Tensor:

        return self.subject.step(self.calls[size])

    def _start(self, size: Size) -> None:
        """A transformer's start is its first step, and a UNet's includes the peer's recording."""
        for _ in range(RECORDING_STEPS if isinstance(self.subject, UnetPipeline) else 1):
            self._step(size)

    def _warm_up(self, size: Size) -> None:
        for _ in range(RECORDING_STEPS):
            self._step(size)

    def _first_step(self, size: Size) -> Figures:
        before = variants.compilations(self.variant, self.subject.denoiser)
        return {
            "first_step_s": seconds(self.device, lambda: self._step(size)),
            "compilations": variants.compilations(self.variant, self.subject.denoiser) - before,
            "error": self._error(size),
        }

    def _timed_step(self, size: Size) -> Figures:
        times = self.entry.plan.steps
        if self.variant == "eager" or not isinstance(self.subject, UnetPipeline):
            times = SLOW_STEPS_A_ROUND
        elif size.batch and size.batch > 2:  # so that a round takes no longer than at batch 2
            times = max(SLOW_STEPS_A_ROUND, times * 2 // size.batch)
        step_ms = milliseconds(self.device, lambda: self._step(size), times)
        return {"step_ms": step_ms, "error": self._error(size)}

    def _at_other_sizes(self) -> Figures:
        sizes = subjects.other_sizes(self.subject.size)
        return {"sizes": [dataclasses.asdict(size) | self._first_step(size) for size in sizes]}

    def _reference(self, size: Size) -> Path:
        return self.entry.folder / f"eager-{list(self.calls).index(size)}.safetensors"

    def _error(self, size: Size) -> float | None:
        """None if eager has failed."""
        if not self._reference(size).exists():
            return None
        expected = load_file(self._reference(size))["output"].to(self.device, torch.float64)
        return ((self._step(size) - expected).norm() / expected.norm()).item()

    def _setting(self) -> Figures:
        setting = dataclasses.asdict(self.subject.size) | {"tiny": self.entry.plan.tiny}
        if not isinstance(self.subject, UnetPipeline):
            children = self.subject.denoiser.children()
            setting["depth"] = sum(len(child) for child in children if isinstance(child, nn.ModuleList))
        return setting
