"""One contender's figures. Each is measured in a new process, with empty caches."""

import gc
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors.torch import load_file, save_file

from onediff_sd.bench import architectures, kernels, layers, workloads
from onediff_sd.bench.memory import allocated_bytes, reserved_mb
from onediff_sd.bench.plan import PEER, Plan
from onediff_sd.bench.timing import milliseconds, seconds
from onediff_sd.errors import log
from onediff_sd.generation.sampling import generate
from onediff_sd.pipeline.compiling import compile_pipe
from onediff_sd.pipeline.loading import load_pipeline
from onediff_sd.quant.calibration.file import Calibration
from onediff_sd.quant.calibration.statistics import measure
from onediff_sd.quant.layers import quantize

PROMPT = "a photo of an astronaut riding a horse on mars"


@dataclass(frozen=True)
class Shared:
    """The files in which one contender leaves what later ones need."""

    folder: Path

    output = property(lambda self: self.folder / "eager.safetensors")
    calibration = property(lambda self: self.folder / "calibrate_info.txt")
    graph = property(lambda self: self.folder / "unet")


@torch.no_grad()
def figures(contender: str, model: str, plan: Plan, folder: Path) -> dict[str, Any]:
    for cache in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[cache] = tempfile.mkdtemp(dir=folder)
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    shared = Shared(folder)
    result = _measure(contender, _pipeline(model), plan, shared)
    if "workloads" in result:  # the pipeline is gone by now
        gc.collect()
        torch.cuda.empty_cache()
        result["workloads"]["left_after_del_mb"] = reserved_mb()
    return result


def _measure(contender: str, pipe: Any, plan: Plan, shared: Shared) -> dict[str, Any]:
    device, arguments = pipe.unet.device, architectures.step_arguments(pipe.unet, 2, seed=0)
    others = allocated_bytes(device) - sum(parameter.nbytes for parameter in pipe.unet.parameters())
    _prepare(contender, pipe, shared)

    def step() -> Any:
        return _step(pipe.unet, **arguments)

    result: dict[str, Any] = {}
    if contender == "8-bit, loaded":
        result["load_s"] = seconds(device, lambda: pipe.unet.load_graph(shared.graph))
    result["start_s"] = result.get("load_s", 0) + seconds(device, step, times=3)  # torch.compile records on its third
    result["step_ms"] = milliseconds(device, step, times=plan.steps)
    if contender == "eager":
        save_file({"output": step().contiguous()}, shared.output)
    expected = load_file(shared.output)["output"].to(device, torch.float64)
    result["error"] = ((step() - expected).norm() / expected.norm()).item()
    if device.type == "cuda":
        result["peak_mb"] = (torch.cuda.max_memory_allocated() - others) / 2**20
        result["resident_mb"] = (allocated_bytes(device) - others) / 2**20
    if contender == "8-bit":
        pipe.unet.save_graph(shared.graph)
    for extra, (entrants, extra_figures) in EXTRAS.items():
        if extra in plan.extras and contender in entrants:
            try:
                result |= extra_figures(pipe, plan)
            except RuntimeError as error:  # such as too little memory for a batch; the other figures still hold
                log.error("%s failed at --also %s: %s", contender, extra, error)
                result["failed"] = f"{extra}: {error}"
    if contender == "eager":
        _calibration(pipe).save(shared.calibration)
    return result


def _step(unet: Any, sample: Any, timestep: Any, **others: Any) -> Any:
    """Two arguments by position, as in a pipeline: torch.compile would compile again for the other form."""
    return unet(sample, timestep, **others)[0]


def _pipeline(model: str) -> Any:
    if model in architectures.UNETS:
        pipe = architectures.pipeline(model, torch.device("cuda"), torch.float16)
    else:
        pipe = load_pipeline(model, bits=16, safety_checker=None)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _prepare(contender: str, pipe: Any, shared: Shared) -> None:
    if contender == PEER:
        _prepare_peer(pipe)
    elif contender != "eager":
        if contender != "16-bit":
            calibration = Calibration.load(shared.calibration)
            calibration = calibration.without_input_ranges() if "run-time" in contender else calibration
            quantize(pipe, calibration, "fp8" if contender == "FP8" else "int8")
        compile_pipe(pipe)
    if pipe.device.type == "cuda":
        gc.collect()
        torch.cuda.reset_peak_memory_stats()


def _prepare_peer(pipe: Any) -> None:
    torch.backends.cudnn.benchmark = True
    if hasattr(pipe, "upcast_vae") and pipe.vae.dtype == torch.float16 and pipe.vae.config.force_upcast:
        # It decodes in bfloat16 as we do, and is spared the pipeline's casts to float32 and back.
        torch.nn.Module.to(pipe.vae, torch.bfloat16)
        pipe.vae.post_quant_conv.register_forward_pre_hook(lambda _, args: args[0].bfloat16())
    for model in (pipe.unet, pipe.vae):
        model.fuse_qkv_projections()
        model.to(memory_format=torch.channels_last)
    options: dict[str, Any] = {"mode": "reduce-overhead", "dynamic": False}
    pipe.unet, pipe.vae.decoder = torch.compile(pipe.unet, **options), torch.compile(pipe.vae.decoder, **options)


def _calibration(pipe: Any) -> Calibration:
    """On other noise and timesteps than the timed step has."""
    calls = [architectures.step_arguments(pipe.unet, 2, seed, 300.0 * seed) for seed in (1, 2, 3)]
    return measure(pipe.unet, lambda: [pipe.unet(**arguments) for arguments in calls])


def _batch(pipe: Any, plan: Plan) -> dict[str, Any]:
    arguments = architectures.step_arguments(pipe.unet, 8, seed=0)
    return {"batch_ms": milliseconds(pipe.device, lambda: _step(pipe.unet, **arguments), max(3, plan.steps // 4))}


def _image(pipe: Any, plan: Plan) -> dict[str, Any]:
    def image() -> None:
        generate(pipe, [0], prompt=PROMPT, num_inference_steps=plan.steps)

    image()  # torch.compile records the decoder in the next
    return {"picture_ms": milliseconds(pipe.device, image, times=1, rounds=3)}


# In the order in which they run: who takes part, and how it is measured.
EXTRAS: dict[str, tuple[tuple[str, ...], Callable[[Any, Plan], dict[str, Any]]]] = {
    "workloads": (("8-bit",), lambda pipe, plan: {"workloads": workloads.figures(pipe.unet, plan.steps)}),
    "picture": (("eager", PEER, "8-bit"), _image),
    "batch": (("eager", PEER, "8-bit"), _batch),
    "kernels": (("16-bit", "8-bit"), lambda pipe, _: {"kernels": kernels.by_kind(pipe.unet)}),
    "ops": (("8-bit",), lambda pipe, _: {"ops": layers.single_ops(pipe.unet)}),
}
