"""Runs a plan: one new process for each contender, one at a time."""

import contextlib
import importlib
import importlib.metadata
import multiprocessing
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from onediff_sd.bench import contenders
from onediff_sd.bench.plan import ARCHITECTURES, NEED_A_GPU, Plan
from onediff_sd.errors import OneDiffError, log
from onediff_sd.pipeline.models import check_model

LIBRARIES = ("torch", "triton", "diffusers", "transformers")


def check(plan: Plan) -> None:
    for model in plan.models:
        if model not in ARCHITECTURES:
            check_model(model)
    if not torch.cuda.is_available():
        if any(model in ARCHITECTURES for model in plan.models):
            raise OneDiffError("The full-size architectures need a GPU. On a CPU, try --model demo.")
        if extras := [extra for extra in plan.extras if extra in NEED_A_GPU]:
            raise OneDiffError(f"--also {extras[0]} needs a GPU.")


def machine() -> dict[str, str]:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    return {"device": device} | {name: importlib.metadata.version(name) for name in LIBRARIES}


def results(model: str, plan: Plan) -> Iterator[tuple[str, dict[str, Any]]]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        lacks_fp8 = torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9)
        turns = [name for name in plan.contenders if not (name == "FP8" and lacks_fp8)]
        spawn = multiprocessing.get_context("spawn")
        workers = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in turns]
        for ready in [worker.submit(_import_libraries) for worker in workers]:  # side by side, before any clock runs
            ready.result()
        for contender, worker in zip(turns, workers):
            log.info("Measuring %s: %s", model, contender)
            yield contender, worker.submit(contenders.figures, contender, model, plan, folder).result()
            worker.shutdown()


def _import_libraries() -> None:
    importlib.import_module("diffusers").StableDiffusionXLPipeline  # noqa: B018
