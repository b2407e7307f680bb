"""8-bit attention, as the compiler and the quality gate see it."""

import peft
import pytest
import torch

import onediff_sd as od
from onediff_sd.bench.transformer_architectures import Size, step_arguments, transformer
from onediff_sd.kernels import int8_attention as kernels
from onediff_sd.quant.calibration import attention_rounding
from onediff_sd.quant.calibration.attention_rounding import rounding_attention
from onediff_sd.quant.calibration.quality_gate import QualityGate
from onediff_sd.quant.calibration.statistics import measure
from onediff_sd.quant.layers import quantized_copy
from tests import transformer_pipelines
from tests.compiler.common import ops_of
from tests.models import relative_error

SIZE = Size(128, 192, text=12, frames=9)
SINGLE = "single_transformer_blocks.0.attn"
TEXT_QKV = [f"transformer_blocks.0.attn.add_{x}_proj" for x in "qkv"]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def however_few_the_keys(monkeypatch):
    monkeypatch.setattr(kernels, "FEW_KEYS", 0)


def with_wide_heads(name, device, dtype=torch.bfloat16, depth=2):
    tiny = transformer(name, tiny=True, depth=depth)
    axes = {"axes_dims_rope": (16, 56, 56)} if "axes_dims_rope" in tiny.config else {}
    wide = type(tiny).from_config(tiny.config, attention_head_dim=128, num_attention_heads=2, **axes)
    return torch.nn.Module.to(wide, device, dtype).eval()


@pytest.mark.parametrize(
    ("name", "dtype", "returned", "count"),
    [
        ("flux", torch.bfloat16, [], 2),
        ("flux", torch.bfloat16, TEXT_QKV, 1),
        ("flux", torch.bfloat16, [*TEXT_QKV, f"{SINGLE}.to_k"], 0),
        ("fused flux", torch.bfloat16, [], 2),
        ("flux", torch.float16, [], 0),
        ("qwen-image-edit", torch.bfloat16, [], 2),
        ("wan", torch.bfloat16, [], 2),  # and two cross-attentions, whose keys come from 16-bit layers
    ],
)
def test_the_gate_rounds_the_attentions_that_the_graph_does(monkeypatch, device, name, dtype, returned, count):
    fused, _, name = name.rpartition(" ")
    model = with_wide_heads(name, device, dtype)
    if fused:
        model.fuse_qkv_projections()
    arguments = step_arguments(name, model, SIZE)
    rounded = quantized_copy(model, measure(model, lambda: model(**arguments)).without(returned))
    calls = []
    monkeypatch.setattr(attention_rounding, "int8_attention", lambda *x: calls.append(x) or kernels.int8_attention(*x))
    with rounding_attention(rounded):
        in_the_gate = rounded(**arguments)[0]
    assert len(calls) == count
    assert not torch._C._len_torch_function_stack()

    compiled = od.oneflow_compile(rounded)
    assert relative_error(compiled(**arguments)[0], in_the_gate) < 0.02
    assert relative_error(compiled(**arguments)[0], model(**arguments)[0]) < 0.02
    assert ops_of(compiled).count("int8_attention") == (count if kernels.suits(device, torch.bfloat16, 128) else 0)


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("spoiled", [False, True])
def test_the_gate_returns_an_attention_that_int8_would_spoil(device, spoiled, adapted):
    """Two channels of its queries drown the others, by more than the keys can share. No layer's error tells of it."""
    pipe = transformer_pipelines.flux()
    pipe.transformer = with_wide_heads("flux", "cpu", depth=4)
    if adapted:
        pipe.transformer.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_k"]))
    pipe.to(device, torch.bfloat16)
    attention = pipe.transformer.get_submodule(SINGLE)
    outlier = 2**20 if spoiled else 1
    attention.norm_q.weight.mul_(3)[:2] *= outlier
    attention.norm_k.weight[:2] /= outlier
    call = {"prompt": "a ring", "height": 32, "width": 32, "max_sequence_length": 12, "num_inference_steps": 2}
    verdict = QualityGate(pipe, od.calibrate(pipe, **call), [call], seed=1).judge()
    assert verdict.passed
    assert (f"{SINGLE}.to_q" in verdict.returned) == spoiled
