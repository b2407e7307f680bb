"""The ways of compiling a transformer, each as its user would ask for it."""

import importlib.util
from pathlib import Path
from typing import Any

import torch
from torch import nn

from onediff_sd.bench.transformers.plan import JUST_IN_TIME, OUR_8_BITS, PEER, WITH_GRAPH_FILES, Plan
from onediff_sd.errors import OneDiffError
from onediff_sd.pipeline.compiling import oneflow_compile
from onediff_sd.quant.calibration.file import Calibration
from onediff_sd.quant.layers import format_dtype, quantize_module
from onediff_sd.regional.blocks import compile_blocks
from onediff_sd.regional.repeated_blocks import find_blocks


def check(model: str, plan: Plan, device: torch.device) -> None:
    """Refuse at once what cannot run."""
    if plan.from_gguf(model):
        _require("gguf", "GGUF weights")
    for strategy in plan.strategies_for(model):
        if plan.from_gguf(model) and strategy in WITH_GRAPH_FILES:
            raise OneDiffError(
                f"The strategy {strategy} cannot read GGUF weights. Choose from {', '.join(JUST_IN_TIME)}."
            )
        if strategy.endswith("fp8"):
            format_dtype("fp8", device)
        if strategy == "aot-fp8":
            _require("torchao", "aot-fp8")
            if device.type != "cuda":
                raise OneDiffError("aot-fp8 needs a GPU, for torchao's FP8 products.")


def _require(package: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise OneDiffError(f'The package {package} is needed for {purpose}. In a clone: pip install ".[{package}]"')


def quantize(strategy: str, model: nn.Module, calibration_file: Path) -> None:
    if strategy in OUR_8_BITS:
        calibration = Calibration.load(calibration_file)
        calibration = calibration.without_input_ranges() if "run-time" in strategy else calibration
        quantize_module(model, calibration, "fp8" if strategy == "fp8" else "int8")
    elif strategy == "aot-fp8":
        from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

        # Otherwise it turns on Inductor's slow coordinate descent, which no other strategy has.
        config = Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False)
        for block in find_blocks(model):
            quantize_(block, config)


def compiled(strategy: str, model: Any, plan: Plan) -> Any:
    if strategy == "eager":
        return model
    if strategy == PEER:
        model.compile(fullgraph=True, mode=plan.compile_mode)
        return model
    if strategy in JUST_IN_TIME:
        return compile_blocks(model, hierarchical=strategy == "hierarchical", fullgraph=True, mode=plan.compile_mode)
    return oneflow_compile(model, backend="inductor" if strategy.startswith("aot") else None)


def compilations(strategy: str, model: Any) -> int:
    """A count that goes up whenever a graph is compiled."""
    if strategy.startswith("aot"):
        return len(model._runtime.backend.built)
    if strategy in WITH_GRAPH_FILES:
        return len(model.graph_stats().captures)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
