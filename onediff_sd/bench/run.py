"""Checks a plan, turns it into jobs, and gathers their figures."""

import importlib.metadata
import importlib.util
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from onediff_sd.bench import image_rows, images, processes, trials, variants
from onediff_sd.bench import plan as names
from onediff_sd.bench.plan import ARCHITECTURES, OURS, PEERS, Figures, Plan, shape_name
from onediff_sd.bench.processes import Job, Result
from onediff_sd.bench.subjects import TransformerPipeline, UnetPipeline, device, subject_class
from onediff_sd.errors import OneDiffError, log

LIBRARIES = ("torch", "triton", "diffusers", "transformers")


def machine() -> dict[str, str]:
    name = torch.cuda.get_device_name() if device().type == "cuda" else "CPU"
    installed = [library for library in LIBRARIES if importlib.util.find_spec(library)]
    return {"device": name} | {library: importlib.metadata.version(library) for library in installed}


def is_unet(model: str) -> bool:
    return subject_class(model) is UnetPipeline


def check(model: str, plan: Plan) -> None:
    """Refuse at once what cannot run."""
    on_gpu = device().type == "cuda"
    if model in ARCHITECTURES and not (on_gpu or plan.tiny):
        raise OneDiffError("The full-size architectures need a GPU. On a CPU, try --tiny or --model demo.")
    if model not in ARCHITECTURES and (plan.tiny or (plan.depth and not is_unet(model))):
        raise OneDiffError(f"--depth and --tiny are for architectures with random weights, which {model} is not.")
    if is_unet(model):
        _check_unet(plan, on_gpu)
    else:
        _check_transformer(model, plan)
    for variant in plan.variants:
        variants.check(variant)


def _check_unet(plan: Plan, on_gpu: bool) -> None:
    for extra in plan.extras:
        if extra in names.GPU_EXTRAS and not on_gpu:
            raise OneDiffError(f"--also {extra} needs a GPU.")
    if "workloads" in plan.extras:
        variants.require("peft", "--also workloads", extra="lora")
    if "aot-fp8" in plan.variants:
        raise OneDiffError(f"aot-fp8 is for transformers. For a UNet, choose fp8 or {names.FP8_PEER}.")


def _check_transformer(model: str, plan: Plan) -> None:
    if plan.gguf and model in ARCHITECTURES:
        raise OneDiffError(f"--gguf holds the transformer of a whole pipeline, which {model} is not.")
    if plan.gguf and not Path(plan.gguf).is_file():
        raise OneDiffError(f"There is no file {plan.gguf}.")
    if subject_class(model) is TransformerPipeline and any("batch" in shape for shape in plan.shapes):
        raise OneDiffError(f"{model} is a whole pipeline, which sets its transformer's batch itself.")
    if plan.from_gguf(model):
        variants.require("gguf", "GGUF weights")
        for variant in plan.variants:
            if variant not in ("eager", *names.FOR_GGUF):
                choices = ", ".join(names.FOR_GGUF)
                raise OneDiffError(f"The variant {variant} cannot read GGUF weights. Choose from {choices}.")


def variants_for(model: str, plan: Plan) -> tuple[str, ...]:
    """Eager always comes first, since the others' outputs are compared with its."""
    usual = names.FOR_GGUF if plan.from_gguf(model) else names.FOR_TRANSFORMERS
    chosen = plan.variants or (names.FOR_UNETS if is_unet(model) else usual)
    kept = [variant for variant in chosen if variant not in plan.skipped and _can_run(variant)]
    return tuple(dict.fromkeys(["eager", *kept]))


def _can_run(variant: str) -> bool:
    try:
        variants.check(variant)
    except OneDiffError as reason:
        log.info("Leaving out %s. %s", variant, reason)
        return False
    return True


def results(models: Sequence[str], plan: Plan, parallel: int = 1, timeout: float | None = None) -> Iterator[Result]:
    """The figures of these models, as they arrive. `parallel` jobs prepare at a time."""
    with tempfile.TemporaryDirectory() as scratch:
        jobs: list[Job] = []
        for model in models:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            jobs += _step_jobs(model, plan, folder, side_by_side=parallel > 1)
            if "images" in plan.extras and is_unet(model):
                jobs += _image_jobs(model, plan, folder)
            if "images" in plan.extras and model == "flux" and "cache" not in plan.skipped:
                jobs.append(Job(model, image_rows.VARIANT, "images", partial(images.flux_job, plan)))
        log.info("Starting %d processes", len(jobs))
        yield from processes.run(jobs, parallel, timeout)


def _step_jobs(model: str, plan: Plan, folder: Path, side_by_side: bool) -> Iterator[Job]:
    chosen = variants_for(model, plan)
    restarted = ["int8"] if is_unet(model) else [*PEERS, *OURS]
    for variant in chosen:
        entry = trials.Entry(model, variant, plan, chosen, folder, side_by_side)
        job = partial(Job, model, variant)
        warm = variant in restarted and "warm" not in plan.skipped
        sizes = "sizes" in plan.extras and variant != "eager"  # in the variant's last process
        shapes = () if variant in PEERS else plan.shapes
        yield job("step", partial(trials.main, entry, shapes, sizes and not warm))
        if warm:
            yield job("warm start", partial(trials.warm_start, entry, sizes))
        if variant in PEERS:
            for shape in plan.shapes:
                yield job(shape_name(shape), partial(trials.own_shape, entry, shape))
        if variant == "int8" and "workloads" in plan.extras and is_unet(model):
            yield job("workloads", partial(trials.server_workloads, entry))


def _image_jobs(model: str, plan: Plan, folder: Path) -> Iterator[Job]:
    groups = image_rows.groups_for(model) - plan.skipped
    ours = partial(Job, model, image_rows.VARIANT)
    plain = partial(Job, model, "eager")
    if groups & {"pipeline", "schedulers", "inpainting", "controlnet", "cache", "loras"}:
        yield ours("images", partial(images.pipeline_job, model, plan, folder, groups))
    if "controlnet" in groups:
        yield ours("controlnet", partial(images.controlnet_job, model, plan))
    if groups & {"engine", "start"}:
        yield ours("packed model", partial(images.packed_job, model, plan, folder, groups))
    if "start" in groups:
        yield plain("start", partial(images.plain_start_job, model, plan, folder))
    if "offload" in groups:
        yield ours("offload", partial(images.offload_job, model, plan, ours=True))
        yield plain("offload", partial(images.offload_job, model, plan, ours=False))


def merge(into: Figures, figures: Figures) -> None:
    for key, value in figures.items():
        if isinstance(value, dict):
            merge(into.setdefault(key, {}), value)
        else:
            into[key] = value
