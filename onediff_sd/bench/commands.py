"""Whole processes that generate one image: our command, and a script of plain diffusers."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from onediff_sd.bench.plan import Size
from onediff_sd.bench.subjects import PROMPT
from onediff_sd.errors import OneDiffError
from onediff_sd.pipeline.components import dtype_option

STEPS = 30  # the default of `generate`

PLAIN_DIFFUSERS = """
import torch
from diffusers import DiffusionPipeline

pipe = DiffusionPipeline.from_pretrained({model!r}, **{options}).to({device!r})
images = pipe({prompt!r}, num_inference_steps={steps}, height={size.height}, width={size.width}).images
images[0].save({image!r})
"""


def generate(model: Path, size: Size, image: Path) -> list[str]:
    flags = {
        "model": model,
        "prompt": PROMPT,
        "steps": STEPS,
        "height": size.height,
        "width": size.width,
        "saved_image": image,
        "graph_dir": model.with_name("graphs"),
        "warmup": 0,
    }
    return [sys.executable, "-m", "onediff_sd", "generate", *(f"--{flag}={value}" for flag, value in flags.items())]


def plain_diffusers(model: Path, size: Size, image: Path, device: torch.device, dtype: torch.dtype) -> list[str]:
    options = dtype_option(dtype)
    script = PLAIN_DIFFUSERS.format(
        model=str(model), options=options, device=str(device), prompt=PROMPT, steps=STEPS, size=size, image=str(image)
    )
    return [sys.executable, "-c", script]


def run(command: list[str], image: Path) -> tuple[float, float]:
    """The seconds until it has saved the image, and until it has ended. Triton's cache is empty."""
    image.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TRITON_CACHE_DIR": cache}
        start = time.time()  # the clock of a file's times
        process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        end = time.time()
    if process.returncode:
        raise OneDiffError(f"The process ended with status {process.returncode}: {process.stderr[-2000:]}")
    return image.stat().st_mtime - start, end - start
