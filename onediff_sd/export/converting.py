"""Turns one part into an optimized ONNX graph."""

from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common
from torch import Tensor, nn

from onediff_sd.errors import OneDiffError
from onediff_sd.export.dtypes import narrow_doubles, promote_concats
from onediff_sd.export.layers import OPSET
from onediff_sd.export.parts import Part
from onediff_sd.quant.calibration import MAX_CHANNELS


class _Call(nn.Module):
    def __init__(self, part: Part) -> None:
        super().__init__()
        self.model, self.call = part.module, part.call

    def forward(self, inputs: dict[str, Tensor]) -> Any:
        return tuple(self.call(self.model, **inputs))


def trace(name: str, part: Part) -> ir.Model:
    """The graph as PyTorch's exporter leaves it. It shares the part's weights."""
    names = {
        input: {index: axis for index, axis in enumerate(axes) if isinstance(axis, str)}
        for input, axes in part.inputs.items()
    }
    dynamic = {input: dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for input, axes in names.items()}
    # Given the module, the ONNX exporter would turn `Upsample2D`'s tests of sizes into assertions, and fail on them.
    with torch.no_grad():
        captured = torch.export.export(_Call(part).eval(), (part.example(),), dynamic_shapes=(dynamic,))
    try:
        program = torch.onnx.export(
            captured,
            dynamic_shapes=(names,),
            input_names=list(part.inputs),
            output_names=list(part.outputs),
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise OneDiffError(f"PyTorch cannot export the {name}: {str(error.__cause__ or error)[:1000]}") from error
    assert program is not None
    return program.model


def optimize(model: ir.Model, part: Part) -> None:
    """Folds constants, infers shapes, and removes what is unused or computed twice."""
    promote_concats(model)
    # Layers with equal smoothing now read one tensor, so those that also read one input will share one pair.
    common.DeduplicateHashedInitializersPass(size_limit=MAX_CHANNELS)(model)
    onnxscript.optimizer.optimize_ir(model)
    narrow_doubles(model)  # after folding, so that tables are computed in float64 and rounded once
    common.ClearMetadataAndDocStringPass()(model)  # it holds stack traces, with this machine's paths
    for output, axes in zip(model.graph.outputs, part.outputs.values()):
        output.shape = ir.Shape(axes)
