"""Runs a plan for one transformer."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onediff_sd.bench.processes import figures_or_cause, fresh_processes
from onediff_sd.bench.transformers import figures, strategies
from onediff_sd.bench.transformers.plan import ARCHITECTURES, Plan
from onediff_sd.bench.transformers.subjects import transformer_class
from onediff_sd.errors import OneDiffError, log
from onediff_sd.pipeline.models import check_model

IMPORTS = (figures.__name__, "diffusers.models.transformers")


def is_transformer(model: str) -> bool:
    if model in ARCHITECTURES:
        return True
    check_model(model)
    return transformer_class(model) is not None


def check(model: str, plan: Plan) -> None:
    if model in ARCHITECTURES:
        if figures.device().type != "cuda" and not plan.tiny:
            raise OneDiffError("The full-size architectures need a GPU. On a CPU, try --tiny.")
        if plan.gguf:
            raise OneDiffError(f"--gguf holds the transformer of a whole pipeline, which {model} is not.")
    elif plan.depth or plan.tiny:
        raise OneDiffError(f"--depth and --tiny are for architectures with random weights, which {model} is not.")
    if plan.gguf and not Path(plan.gguf).is_file():
        raise OneDiffError(f"There is no file {plan.gguf}.")
    strategies.check(model, plan, figures.device())


def results(model: str, plan: Plan) -> Iterator[tuple[str, dict[str, Any]]]:
    """A strategy's figures, as each of its processes ends. One that fails has the cause, and the others go on."""
    starts = {name: [False, True] if plan.warm and name != "eager" else [False] for name in plan.strategies_for(model)}
    count = sum(map(len, starts.values()))
    with tempfile.TemporaryDirectory() as folder, fresh_processes(count, *IMPORTS) as run_alone:
        for strategy in starts:
            for warm in starts[strategy]:
                log.info("Measuring %s: %s%s", model, strategy, ", warm" if warm else "")
                outcome = run_alone(figures.figures, strategy, warm, model, plan, Path(folder))
                yield strategy, figures_or_cause(outcome, strategy, model)
                if outcome.exception() and strategy == "eager":  # there is nothing to compare the others with
                    return
                if outcome.exception():
                    break
