"""Runs a plan: one new process for each contender, one at a time."""

import importlib.metadata
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from onediff_sd.bench import contenders
from onediff_sd.bench.plan import ARCHITECTURES, NEED_A_GPU, Plan
from onediff_sd.bench.processes import figures_or_cause, fresh_processes
from onediff_sd.errors import OneDiffError, log
from onediff_sd.pipeline.models import check_model

LIBRARIES = ("torch", "triton", "diffusers", "transformers")
IMPORTS = (contenders.__name__, "diffusers.pipelines.stable_diffusion_xl.pipeline_stable_diffusion_xl")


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
    lacks_fp8 = torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9)
    turns = [name for name in plan.contenders if not (name == "FP8" and lacks_fp8)]
    with tempfile.TemporaryDirectory() as folder, fresh_processes(len(turns), *IMPORTS) as run_alone:
        for contender in turns:
            log.info("Measuring %s: %s", model, contender)
            outcome = run_alone(contenders.figures, contender, model, plan, Path(folder))
            yield contender, figures_or_cause(outcome, contender, model)
            if outcome.exception() and contender == "eager":  # there is nothing to compare the others with
                return
