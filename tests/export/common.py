"""Runs exported files, and holds them against TensorRT's rules."""

import diffusers
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch
import transformers

from onediff_sd.export.folder import write_part
from onediff_sd.export.parts import Part
from tests import models

ONE_LEVEL = {
    "block_out_channels": (32,),
    "down_block_types": ("DownBlock2D",),
    "up_block_types": ("UpBlock2D",),
}

# Of those that the parser's table (onnx-tensorrt, docs/operators.md, 10.15) supports, the ones these models may need.
TENSORRT_OPS = set(
    """Abs Add And ArgMax Cast Clip Concat Conv ConvTranspose Cos DequantizeLinear Div Einsum Equal Erf Exp Expand
    Gather GatherND Gelu Gemm Greater GreaterOrEqual Identity InstanceNormalization IsInf IsNaN LayerNormalization Less
    LessOrEqual Log MatMul Max Min Mod Mul Neg Not Or Pow QuantizeLinear Range Reciprocal ReduceMax ReduceMean Relu
    Reshape Resize Shape Sigmoid Sin Slice Softmax Split Sqrt Squeeze Sub Tanh Transpose Unsqueeze Where""".split()  # noqa: SIM905
)
# A strongly typed network converts nothing by itself: so many inputs of these must have the output's type.
SAME_TYPE = dict.fromkeys(["LayerNormalization", "InstanceNormalization", "Conv", "ConvTranspose", "Gemm"], 3)
SAME_TYPE |= dict.fromkeys(["MatMul", "Add", "Sub", "Mul", "Div"], 2) | {"Resize": 1, "Softmax": 1}


def flux_pipeline():
    parts = models.sd_pipeline().components
    t5 = transformers.T5Config(vocab_size=574, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
        guidance_embeds=True,
    )
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=transformer.eval(),
        text_encoder_2=transformers.T5EncoderModel(t5).eval(),
        tokenizer_2=parts["tokenizer"],
        **{name: parts[name] for name in ("vae", "text_encoder", "tokenizer")},
    )


def session(folder):
    """A function from named tensors to named tensors. It converts each input to the type that the file declares."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    running = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    types = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int64)": np.int64}

    def run(**inputs):
        assert set(inputs) == {x.name for x in running.get_inputs()}
        results = running.run(
            None, {x.name: inputs[x.name].numpy().astype(types[x.type]) for x in running.get_inputs()}
        )
        return {x.name: torch.from_numpy(result) for x, result in zip(running.get_outputs(), results)}

    return run


def graph(folder):
    return ir.load(folder / "model.onnx").graph


def nodes(folder, op):
    return [node for node in graph(folder) if node.op_type == op]


def signature(folder):
    loaded = graph(folder)
    return {x.name: (x.dtype.short_name(), *map(str, x.shape)) for x in (*loaded.inputs, *loaded.outputs)}


def write_module(module, folder, axes, output_axes, dtype=torch.float32):
    """Exports a plain module from `x` to `y`."""
    part = Part(module, lambda module, x: [module(x)], {"x": axes}, {"y": output_axes}, dtype)
    write_part("module", part, folder)


def assert_suits_tensorrt(folder):
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    loaded = graph(folder)
    unknown = {node.op_type for node in loaded} - TENSORRT_OPS
    assert not unknown, unknown
    for node in loaded:
        assert node.domain == ""
        types = [value.dtype for value in (*node.inputs, node.outputs[0]) if value is not None]
        assert None not in types and ir.DataType.DOUBLE not in types, node
        alike = [value for value in node.inputs[: SAME_TYPE.get(node.op_type, 0)] if value is not None]
        assert all(value.dtype == node.outputs[0].dtype for value in alike), node
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            x, scale, zero = node.inputs
            assert (scale.const_value.numpy() > 0).all() and not zero.const_value.numpy().astype(float).any()
            assert x.is_initializer() or scale.shape == ()
