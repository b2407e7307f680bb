"""The jobs that time whole images, from the prompt to a PIL image, through the public calls."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

import diffusers
import torch
from diffusers import DiffusionPipeline, UNet2DConditionModel
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import onediff_sd as od
from onediff_sd.bench import architectures, commands, image_rows
from onediff_sd.bench.image_rows import CACHED_STEPS, FLUX_STEPS, FLUX_UNCACHED, STEP_COUNTS, USUAL_STEPS, steps_name
from onediff_sd.bench.memory import allocated_mb, peak_mb
from onediff_sd.bench.plan import Figures, Plan, Size
from onediff_sd.bench.processes import TURN, Task
from onediff_sd.bench.subjects import PROMPT, RandomTransformer, UnetPipeline, device, gradient
from onediff_sd.bench.timing import milliseconds, seconds
from onediff_sd.pipeline.packing import pack
from onediff_sd.quant.calibration.statistics import measure
from onediff_sd.quant.parts import CONTROLNET, DECODER, float_parts

Generate = Callable[[int], object]  # makes one image of so many steps

ROUNDS = 3
STEPS_A_ROUND = 8  # at the least
LORA_RANK = 32
LORA_STEPS = 4
LORA_LAYERS = {"a": ".attentions.", "b": ".resnets.", "c": ".attentions.", "warm-up": "mid_block.resnets.0."}

_serial = itertools.count()


def _new_prompt() -> str:
    """So that nothing can be kept from one image for the next."""
    return f"{PROMPT}, number {next(_serial)}"


def _calling(pipe: DiffusionPipeline, size: Size, **inputs: object) -> Generate:
    def generate(steps: int) -> object:
        return pipe(_new_prompt(), num_inference_steps=steps, height=size.height, width=size.width, **inputs)

    pipe.set_progress_bar_config(disable=True)
    return generate


def _warm_up(generate: Generate) -> None:
    for _ in range(3):  # torch.compile records the decoder's CUDA graph on its third call
        generate(2)


def _image_ms(generate: Generate, steps: int) -> float:
    return milliseconds(device(), lambda: generate(steps), math.ceil(STEPS_A_ROUND / steps), ROUNDS)


def _timed(generate: Generate, rows: dict[str, int]) -> Task:
    """`rows` gives each row's number of steps."""
    _warm_up(generate)
    yield TURN
    for name, steps in rows.items():
        yield {"images": {name: _image_ms(generate, steps)}}


def _calibration(pipe: DiffusionPipeline, size: Size, **inputs: object) -> od.Calibration:
    """Of every part that is 8-bit by default. No quality gate runs, since the weights may be random."""
    found: dict[str, od.Calibration] = {}

    def run() -> None:
        sides = {"height": size.height, "width": size.width}
        found["denoiser"] = od.calibrate(pipe, prompt=PROMPT, num_inference_steps=4, **sides, **inputs)

    if CONTROLNET in float_parts(pipe):
        found[CONTROLNET] = measure(pipe.controlnet, run)
    else:
        run()
    return replace(found.pop("denoiser"), parts=found | _decoder_calibration(pipe))


@torch.no_grad()
def _decoder_calibration(pipe: DiffusionPipeline) -> dict[str, od.Calibration]:
    """On a little noise: a decoder's speed does not depend on its scales."""
    decoder = float_parts(pipe).get(DECODER)
    if decoder is None:
        return {}
    shape = (1, pipe.vae.config.latent_channels, 8, 8)
    latents = torch.randn(shape, device=pipe.vae.device, dtype=pipe.vae.dtype)
    return {DECODER: measure(decoder, lambda: decoder(latents))}


def _make_ours(pipe: DiffusionPipeline, size: Size, **inputs: object) -> None:
    od.quantize(pipe, _calibration(pipe, size, **inputs))
    od.compile_pipe(pipe)


def _sibling(pipe: DiffusionPipeline, task: str, **parts: nn.Module) -> DiffusionPipeline:
    """The pipeline for another task on the same parts, which `from_pipe` would cast."""
    if hasattr(pipe, "text_encoder_2"):
        kind = getattr(diffusers, f"StableDiffusionXL{task}Pipeline")
        return kind(**pipe.components, **parts, add_watermarker=False)
    kind = getattr(diffusers, f"StableDiffusion{task}Pipeline")
    return kind(**pipe.components, **parts, requires_safety_checker=False)


def one_image(subject: UnetPipeline, steps: int) -> Task:
    generate = _calling(subject.pipe, subject.size)
    _warm_up(generate)
    yield TURN
    yield {"image_ms": _image_ms(generate, steps)}


def few_and_many_steps(subject: UnetPipeline) -> Task:
    rows = {steps_name(steps): steps for steps in STEP_COUNTS}
    yield from _timed(_calling(subject.pipe, subject.size), rows)


def pipeline_job(model: str, plan: Plan, folder: Path, groups: Collection[str]) -> dict[str, Task]:
    """The rows that one compiled pipeline can give. Others are compared with its first."""
    subject = UnetPipeline(model, plan)
    _make_ours(subject.pipe, subject.size)
    tasks = {"pipeline": few_and_many_steps(subject)}
    if "schedulers" in groups:
        tasks |= {name: _scheduler(subject, name) for name in image_rows.SCHEDULERS}
    if "inpainting" in groups:
        tasks["inpainting"] = _inpainting(subject)
    if "cache" in groups:
        generate = _calling(subject.pipe, subject.size)
        tasks["cache"] = _step_cache(subject.pipe, generate, steps_name(CACHED_STEPS), CACHED_STEPS)
    if "loras" in groups:  # last, since it changes the weights
        tasks["loras"] = _loras(subject, folder)
    return tasks


def _scheduler(subject: UnetPipeline, name: str) -> Task:
    pipe = subject.pipe
    euler = pipe.scheduler
    kind, settings = image_rows.SCHEDULERS[name]
    steps = USUAL_STEPS - 1 if name == image_rows.PNDM else USUAL_STEPS
    yield TURN
    try:
        pipe.scheduler = getattr(diffusers, kind).from_config(euler.config, **settings)
        yield {"images": {name: _image_ms(_calling(pipe, subject.size), steps)}}
    finally:
        pipe.scheduler = euler


def _inpainting(subject: UnetPipeline) -> Task:
    size = subject.size
    pipe = od.compile_pipe(_sibling(subject.pipe, "Inpaint"))
    mask = Image.new("L", (size.width, size.height))
    mask.paste(255, (size.width // 4, size.height // 4, size.width * 3 // 4, size.height * 3 // 4))
    generate = _calling(pipe, size, image=gradient(size), mask_image=mask)
    yield from _timed(generate, {image_rows.INPAINTING: USUAL_STEPS})


def _step_cache(pipe: DiffusionPipeline, generate: Generate, uncached: str, steps: int) -> Task:
    yield TURN
    try:
        for interval in image_rows.CACHE_INTERVALS:
            od.enable_step_cache(pipe, interval)
            yield {"images": {image_rows.cached_name(uncached, interval): _image_ms(generate, steps)}}
    finally:
        od.disable_step_cache(pipe)


def flux_job(plan: Plan) -> dict[str, Task]:
    """From a prompt's embeddings to a PIL image, without and with step caching."""
    subject = RandomTransformer("flux", plan)
    size = subject.size
    pipe = architectures.flux_pipeline(subject.denoiser, tiny=plan.tiny)
    calibration = measure(subject.denoiser, subject.calibration_run)
    od.quantize(pipe, replace(calibration, parts=_decoder_calibration(pipe)))
    od.compile_pipe(pipe)
    pipe.set_progress_bar_config(disable=True)
    given = subject.call(size).kwargs
    prompt = {"prompt_embeds": given["encoder_hidden_states"], "pooled_prompt_embeds": given["pooled_projections"]}

    def generate(steps: int) -> object:
        return pipe(**prompt, num_inference_steps=steps, height=size.height, width=size.width)

    return {
        "pipeline": _timed(generate, {FLUX_UNCACHED: FLUX_STEPS}),
        "cache": _step_cache(pipe, generate, FLUX_UNCACHED, FLUX_STEPS),
    }


def _loras(subject: UnetPipeline, folder: Path) -> Task:
    """What each change of adapter adds to the next image."""
    pipe = subject.pipe
    generate = _calling(pipe, subject.size)
    files = {name: folder / f"lora-{name}.safetensors" for name in LORA_LAYERS}
    for name, layers in LORA_LAYERS.items():
        _save_lora(pipe.unet, layers, files[name])

    def change(adapter: str | None) -> None:
        od.set_loras(pipe, [(files[adapter], 1.0)] if adapter else [])
        generate(LORA_STEPS)

    def change_ms(adapter: str | None) -> float:
        return 1e3 * seconds(device(), functools.partial(change, adapter))

    for adapter in ("warm-up", None):  # builds the merging kernels, which a machine does once
        change(adapter)
    yield TURN
    plain_ms = _image_ms(generate, LORA_STEPS)
    before_mb = allocated_mb()
    if device().type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    used = set()
    for name, (adapter, _) in image_rows.LORA_CHANGES.items():
        rounds = [change_ms(adapter)]
        while adapter and adapter in used and len(rounds) < ROUNDS:  # a file is new only once
            change(None)
            rounds.append(change_ms(adapter))
        used.add(adapter)
        yield {"images": {name: statistics.median(rounds) - plain_ms}}
    if device().type == "cuda":
        yield {"lora_memory": {"before_mb": before_mb, "peak_mb": peak_mb(), "after_mb": allocated_mb()}}


def _save_lora(unet: UNet2DConditionModel, layers: str, path: Path) -> None:
    """A random adapter for each Linear and Conv2d that has `layers` in its name."""
    factors = {}
    for name, layer in unet.named_modules():
        if layers in name and isinstance(layer, nn.Linear | nn.Conv2d):
            outputs, inputs, *kernel = layer.weight.shape
            down = torch.randn(LORA_RANK, inputs, *kernel, device=device())
            up = torch.randn(outputs, LORA_RANK, *[1] * len(kernel), device=device())
            factors[f"unet.{name}.lora_A.weight"] = (down / down[0].numel() ** 0.5).half().cpu()
            factors[f"unet.{name}.lora_B.weight"] = (up / 100).half().cpu()
    save_file(factors, path)


def controlnet_job(model: str, plan: Plan) -> dict[str, Task]:
    subject = UnetPipeline(model, plan)
    size = subject.size
    pipe = _sibling(subject.pipe, "ControlNet", controlnet=architectures.controlnet(subject.denoiser))
    generate = _calling(pipe, size, image=gradient(size))
    _make_ours(pipe, size, image=gradient(size))
    return {"controlnet": _timed(generate, {image_rows.CONTROLNET: USUAL_STEPS})}


def offload_job(model: str, plan: Plan, ours: bool) -> dict[str, Task]:
    subject = UnetPipeline(model, plan)
    if ours:
        _make_ours(subject.pipe, subject.size)
    subject.pipe.enable_model_cpu_offload(device=device())
    return {"offload": _timed(_calling(subject.pipe, subject.size), {image_rows.OFFLOADED: USUAL_STEPS})}


def packed_job(model: str, plan: Plan, folder: Path, groups: Collection[str]) -> dict[str, Task]:
    """The rows that start from a packed model on disk."""
    subject = UnetPipeline(model, plan)
    packed = folder / "packed"
    pack(subject.pipe, _calibration(subject.pipe, subject.size), packed)
    tasks = {"engine": _engine(packed, subject.size), "start": _our_start(packed, subject.size)}
    return {name: task for name, task in tasks.items() if name in groups}


def _engine(model: Path, size: Size) -> Task:
    engine = od.Engine(str(model))

    def generate(steps: int) -> object:
        return engine.generate(_new_prompt(), steps=steps, height=size.height, width=size.width)

    yield from _timed(generate, {steps_name(steps, "Engine"): steps for steps in STEP_COUNTS})


def _our_start(model: Path, size: Size) -> Task:
    image = model.with_suffix(".png")
    command = commands.generate(model, size, image)
    commands.run([*command, "--save_graph"], image)
    yield TURN
    yield _start_figures([*command, "--load_graph"], image)


def plain_start_job(model: str, plan: Plan, folder: Path) -> dict[str, Task]:
    subject = UnetPipeline(model, plan)
    subject.pipe.save_pretrained(folder / "plain")
    return {"start": _plain_start(folder / "plain", subject.size, subject.denoiser.dtype)}


def _plain_start(model: Path, size: Size, dtype: torch.dtype) -> Task:
    image = model.with_suffix(".png")
    command = commands.plain_diffusers(model, size, image, device(), dtype)
    commands.run(command, image)  # so that it finds the system's caches as warm as ours does
    yield TURN
    yield _start_figures(command, image)


def _start_figures(command: list[str], image: Path) -> Figures:
    saved_s, exit_s = commands.run(command, image)
    return {"images": {image_rows.PROCESS_START: 1e3 * saved_s, image_rows.PROCESS_END: 1e3 * exit_s}}
