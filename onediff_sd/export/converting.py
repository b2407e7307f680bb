"""Turns one part into an optimized ONNX graph."""

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules
from torch import Tensor, nn

from onediff_sd.errors import OneDiffError
from onediff_sd.export.dtypes import narrow_doubles, promote_concats
from onediff_sd.export.layers import OPSET
from onediff_sd.export.parts import Part
from onediff_sd.quant.calibration.file import MAX_CHANNELS

# Not the optimizer's default rules: one of those walks the whole graph at every node, too slowly for SDXL.
RULES = (
    rules.add_0_rule,
    rules.mul_by_1_rule,
    rules.div_by_1_rule,
    rules.cast_constant_of_shape_rule,
    rules.collapse_slice_rule,
    rules.collapse_slice2_rule,
    rules.materialize_reshape_shape_rule,
    rules.cast_cast_rule,
    rules.no_op_cast_rule,
    rules.no_op_expand_rule,
    rules.reshape_reshape_rule,
    rules.no_op_transpose_rule,
    rules.transpose_transpose_rule,
    rules.unsqueeze_unsqueeze_rule,
    rules.squeeze_reshape_1d_rule,
    rules.remove_optional_bias_from_conv_rule,
)


class _Call(nn.Module):
    def __init__(self, part: Part) -> None:
        super().__init__()
        self.model = part.module
        self.call = part.call

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.call(self.model, **inputs))


# Both passes must choose the same attention kernel, whose strides the first one records. With
# gradients on, T5's learned position bias would choose another.
@torch.no_grad()
def trace(name: str, part: Part) -> ir.Model:
    """The graph as PyTorch's exporter leaves it. It shares the part's weights."""
    axis_names = {
        input_name: {index: axis for index, axis in enumerate(axes) if isinstance(axis, str)}
        for input_name, axes in part.inputs.items()
    }
    dynamic = {input_name: dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for input_name, axes in axis_names.items()}
    # Given the module, the ONNX exporter would turn `Upsample2D`'s tests of sizes into assertions,
    # and fail on them.
    captured = torch.export.export(_Call(part).eval(), (part.example(),), dynamic_shapes=(dynamic,))
    try:
        program = torch.onnx.export(
            captured,
            dynamic_shapes=(axis_names,),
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
    passes.InlinePass()(model)
    promote_concats(model)
    for _ in range(2):  # each leaves work for the other
        optimizer.fold_constants(model, onnx_shape_inference=True)
        rewriter.rewrite(model, RULES)
    narrow_doubles(model)  # after folding, so that tables are computed in float64 and rounded once
    ir.passes.Sequential(
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        # Layers with equal smoothing come to read one tensor, so those that also read one input share one pair.
        passes.DeduplicateHashedInitializersPass(size_limit=MAX_CHANNELS),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
        passes.ClearMetadataAndDocStringPass(),  # it holds stack traces, with this machine's paths
    )(model)
    for output, axes in zip(model.graph.outputs, part.outputs.values()):
        output.shape = ir.Shape(axes)
