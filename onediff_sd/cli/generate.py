"""Draw a picture from a prompt, with an 8-bit, compiled model."""

import argparse
from pathlib import Path
from typing import Any

from onediff_sd.backends import BACKENDS
from onediff_sd.cli import values
from onediff_sd.errors import OneDiffError, log
from onediff_sd.files import check_writable
from onediff_sd.pipeline import picture_files
from onediff_sd.pipeline.schedulers import SCHEDULERS, check_steps, set_scheduler

# Written into the PNG. The flags left out say how a picture is timed or stored, not what it shows.
RECORDED = ("model", "calibration", "bits", "format", "lora", "scheduler", "compile", "compile_text_encoder")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", required=True, help="a diffusers folder, a hub id, a .safetensors checkpoint, or demo")
    add("--bits", type=int, choices=(8, 16), default=8, help="8 needs a calibration file (default: 8)")
    add("--format", choices=("int8", "fp8"), help="of the 8 bits (default: int8, or a packed model's own)")
    add("--calibration", type=Path, metavar="FILE", help="default: the model's own, else the one that quantize wrote")
    add("--lora", type=values.weighted_path, action="append", default=[], metavar="PATH[:WEIGHT]", help="repeatable")
    add("--device", type=values.device, help="cpu, cuda or cuda:N (default: cuda if there is one)")
    add("--dtype", choices=("float16", "bfloat16", "float32"), help="default: float16 on a GPU, else float32")

    add = parser.add_argument_group("picture").add_argument
    add("--saved_image", type=Path, required=True, metavar="FILE", help=", ".join(picture_files.FORMATS))
    add("--prompt", type=values.text, default="a photo of an astronaut riding a horse on mars")
    add("--negative_prompt", type=values.text, help="what the picture should not show")
    add("--height", type=values.pixels, help="a multiple of 8 (default: the model's own)")
    add("--width", type=values.pixels, help="a multiple of 8 (default: the model's own)")
    add("--steps", type=values.at_least(1), default=30, help="default: 30")
    add("--seed", type=values.seed, default=1, help="default: 1")
    add("--guidance_scale", type=values.number, help="1 or less turns guidance off (default: the pipeline's own)")
    add("--scheduler", choices=SCHEDULERS, help="default: the model's own")
    add("--num_images", type=values.at_least(1), default=1, help="drawn as one batch, with consecutive seeds")

    add = parser.add_argument_group("compiling").add_argument
    switch: dict[str, Any] = {"type": values.boolean, "metavar": "BOOL"}
    add("--compile", **switch, default=True, help="the UNet and the VAE's decoder (default: true)")
    add("--compile_text_encoder", **switch, default=False, help="default: false")
    add("--backend", choices=BACKENDS, default="fused", help="default: fused")
    add("--graph", **switch, default=True, help="replay the kernels as CUDA graphs (default: true)")
    add("--warmup", type=values.at_least(0), default=1, help="runs before the timed one (default: 1)")
    add("--save_graph", action="store_true", help="save the compiled graphs after drawing")
    add("--load_graph", action="store_true", help="load saved graphs instead of compiling")
    add("--graph_dir", type=Path, default=Path("graphs"), metavar="DIR", help="default: graphs")


def run(args: argparse.Namespace) -> None:
    _check_flags(args)
    paths = picture_files.paths(args.saved_image, args.num_images)
    for path in paths:
        check_writable(path)

    from onediff_sd.pipeline import drawing, graph_folder, lora_files, profiling

    parts = graph_folder.chosen(denoising=args.compile, text=args.compile_text_encoder)
    if args.load_graph:
        graph_folder.check_loadable(args.graph_dir, parts)
    if args.save_graph:
        graph_folder.check_savable(args.graph_dir, parts)
    for path, _ in args.lora:
        lora_files.check(path)

    pipe = _load(args)
    request = drawing.request(
        pipe,
        prompt=args.prompt,
        negative_prompt=args.negative_prompt,
        height=args.height,
        width=args.width,
        num_inference_steps=args.steps,
        guidance_scale=args.guidance_scale,
    )
    seeds = [(args.seed + index) % 2**64 if index else args.seed for index in range(args.num_images)]
    compiled = graph_folder.compile_parts(pipe, parts, use_graph=args.graph, backend=args.backend)
    if pipe.device.type == "cuda":
        profiling.add_nvtx_ranges(pipe)

    if args.load_graph:
        print("Loading graphs to avoid compilation...", flush=True)
        with profiling.timed(pipe.device) as timing:
            for name, part in compiled.items():
                part.load_graph(args.graph_dir / name)
        _report("warmup with loading graph", timing.seconds)
    elif compiled:
        log.info("The first run compiles; --load_graph skips that once --save_graph has saved the graphs.")

    pipe.set_progress_bar_config(desc="Warming up")
    with profiling.timed(pipe.device) as timing:
        for _ in range(args.warmup):
            drawing.draw(pipe, seeds, **request)
    _report("warmup with run", timing.seconds)

    pipe.set_progress_bar_config(desc="Drawing")
    with profiling.profiled(pipe.device), profiling.timed(pipe.device) as timing:
        pictures = drawing.draw(pipe, seeds, **request)
    _report(f"e2e ({args.steps} steps)", timing.seconds)

    settings = {name: getattr(args, name) for name in RECORDED} | {"device": pipe.device, "dtype": pipe.unet.dtype}
    for picture, path, seed in zip(pictures, paths, seeds):
        picture_files.save(picture, path, request | {"seed": seed} | settings)
        log.info("Saved %s", path)

    if args.save_graph:
        print("Saving graphs...", flush=True)
        with profiling.timed(pipe.device) as timing:
            for name, part in compiled.items():
                part.save_graph(args.graph_dir / name)
        _report("save graphs", timing.seconds)


def _check_flags(args: argparse.Namespace) -> None:
    if (args.save_graph or args.load_graph) and not (args.compile or args.compile_text_encoder):
        raise OneDiffError("With --compile false there are no graphs to save or load: leave out one of those flags.")
    if args.negative_prompt and args.guidance_scale is not None and args.guidance_scale <= 1:
        raise OneDiffError("A --negative_prompt works through guidance, so it needs a --guidance_scale above 1.")


def _load(args: argparse.Namespace) -> Any:
    import torch

    from onediff_sd.pipeline import loading, lora_files

    loading.check_model(args.model)
    if args.bits == 8:
        args.calibration = args.calibration or loading.find_calibration(args.model)
    if args.calibration:
        log.info("Using the calibration file %s", args.calibration)
    pipe = loading.load_pipeline(
        args.model,
        bits=args.bits,
        format=args.format,
        calibration=args.calibration,
        device=args.device,
        dtype=args.dtype and getattr(torch, args.dtype),
        safety_checker=None,
    )
    if args.scheduler:
        set_scheduler(pipe, args.scheduler)
    check_steps(pipe.scheduler, args.steps)
    if args.lora:
        lora_files.load(pipe, args.lora)
    return pipe


def _report(what: str, seconds: float) -> None:
    print(f"{what} elapsed: {seconds:.3f} s", flush=True)
