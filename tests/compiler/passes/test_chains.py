import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import onediff_sd as od
from onediff_sd.bench.architectures import step_arguments
from onediff_sd.compiler.passes import residuals
from onediff_sd.compiler.passes.name_layers import name_layers
from onediff_sd.quant.calibration.statistics import measure
from onediff_sd.quant.layers import quantize_module
from tests import models
from tests.compiler.common import Function, agree, graph_of, ops_of, pair

FREE = {"permute", "reshape", "slice", "unsqueeze", "getitem"}  # views


@pytest.mark.parametrize("config", [{}, models.XL], ids=["sd", "sdxl"])
@torch.no_grad()
def test_a_unet_runs_on_fused_ops_from_its_first_convolution_on(config):
    unet = models.unet(**config)
    arguments = step_arguments(unet, 2, seed=0)
    expected = unet(**arguments)[0]
    quantize_module(unet, measure(unet, lambda: unet(**arguments)))
    compiled = od.oneflow_compile(unet)
    assert models.relative_error(compiled(**arguments)[0], expected) < 0.05

    ops = [op for op in ops_of(compiled) if op not in FREE]
    found = Counter(ops[ops.index("conv2d") :])
    assert found.pop("silu") == 1  # of the time embedding, for all its projections
    assert {op.partition("+")[0] for op in found} == {
        "conv2d", "upsampled_conv2d", "linear", "group_norm", "layer_norm", "self_attention", "cross_attention",
        "quantize",
    }  # fmt: skip
    blocks = sum(name.endswith("transformer_blocks.0") for name, _ in unet.named_modules())
    assert found["layer_norm+to"] == 3 * blocks
    assert found["quantize+to"] == 2 * blocks  # the attentions' outputs
    assert found["self_attention"] == found["cross_attention"] == blocks
    assert found["linear+geglu+to"] == blocks
    assert found["group_norm+skip+silu+to"] == 4
    # In each block proj_in; one for all K and V, and one for the time.
    shortcuts = sum(name.endswith("conv_shortcut") for name, _ in unet.named_modules())
    assert found["linear"] == blocks + 2 + shortcuts

    graph = graph_of(compiled)
    name_layers(graph)
    labels = [node.args[0] for node in graph.nodes if node.target is torch.cuda.nvtx.range_push]
    assert {"conv_in", "mid_block.attentions.0.transformer_blocks.0.attn1.to_q and 2 more"} <= set(labels)


@torch.no_grad()
def test_diffusers_own_fused_projections_reach_self_attention():
    unet = models.unet()
    arguments = step_arguments(unet, 2, seed=0)
    quantize_module(unet, measure(unet, lambda: unet(**arguments)))
    unet.fuse_qkv_projections()
    compiled = od.oneflow_compile(unet)
    assert models.relative_error(compiled(**arguments)[0], unet(**arguments)[0]) < 0.02
    assert "self_attention" in ops_of(compiled)
    assert "attention" not in ops_of(compiled)


@pytest.fixture(autouse=True, scope="module")
def small_layers_count_as_wide():
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(residuals, "CUBLAS_ELEMENTS", 64)
        yield


def geglu(m, x):
    value, gate = m.wide(x.movedim(1, -1)).chunk(2, -1)
    return (value * F.gelu(gate)).movedim(-1, 1)


def attend(m, x):
    tokens = x.flatten(2).transpose(1, 2)
    q, k, v = (layer(tokens).unflatten(-1, (2, 4)).transpose(1, 2) for layer in m.projections)
    y = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(len(x), -1, 8)
    return m.linear(y).transpose(1, 2).reshape(x.shape)


def on_tokens(step):
    def run(m, x, y):
        tokens, others = (z.flatten(2).transpose(1, 2) for z in (x, y))
        return step(m, tokens, others).transpose(1, 2).reshape(x.shape)

    return run


def rotate(x, angles, sign=-1):
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    turned = torch.stack([-imaginary, real][::-sign], -1).flatten(3)
    return (x * angles.cos() + turned * angles.sin()).flatten(2)


STEPS = [
    on_tokens(lambda m, x, y: m.layer_norm(total := m.linear(x) + y) * total),
    on_tokens(lambda m, x, y: F.layer_norm(x, (8,)) * (1 + y[:, :1]) + y[:, 1:2]),
    on_tokens(lambda m, x, y: F.layer_norm(x, (8,)) * y + y[:1, :1]),
    on_tokens(lambda m, x, y: x + y[:, :1] * m.linear(x)),
    on_tokens(lambda m, x, y: m.layer_norm(total := x + y[:, :1] * m.linear(x)) * total),
    on_tokens(lambda m, x, y: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1) * y[0, 0]),
    on_tokens(lambda m, x, y: F.gelu(y[:, :1] * m.linear(x), approximate="tanh")),
    on_tokens(lambda m, x, y: F.gelu(m.linear(n := m.layer_norm(x)), approximate="tanh") + m.projections[0](n)),
    on_tokens(lambda m, x, y: rotate(m.rms_norm(x.unflatten(-1, (2, 4))), y[:1, :, None, :4])),
    on_tokens(lambda m, x, y: rotate(x.unflatten(-1, (2, 4)), y[:1, :, None, :4], sign=1)),
    on_tokens(lambda m, x, y: rotate(x.unflatten(-1, (2, 4)), y[:, :1, None, :4])),
    on_tokens(lambda m, x, y: torch.cat([x[:, :3], x[:, 3:]], 1) + torch.cat([x[:, :3], y[:, 3:]], 1)),
    lambda m, x, y: m.conv(x),
    lambda m, x, y: m.pointwise(x),
    lambda m, x, y: m.dilated(x),
    lambda m, x, y: m.norm(x),
    lambda m, x, y: m.both(m.joint_norm(torch.cat([x, y], 1))),
    lambda m, x, y: m.both(torch.cat([x, y], 1)),
    lambda m, x, y: m.linear(m.layer_norm(x.permute(0, 2, 3, 1))).permute(0, 3, 1, 2),
    lambda m, x, y: m.conv(F.interpolate(x, scale_factor=2.0))[..., ::2, ::2],
    lambda m, x, y: F.silu(x),
    lambda m, x, y: x + y,
    lambda m, x, y: torch.add(x, y, alpha=2),
    lambda m, x, y: x + y.mean((2, 3), keepdim=True),
    lambda m, x, y: x + y[:1],
    lambda m, x, y: x * y[0].tanh() / 1,
    lambda m, x, y: x.transpose(2, 3),
    lambda m, x, y: geglu(m, x),
    lambda m, x, y: attend(m, x),
]


def layers():
    return {
        "conv": nn.Conv2d(8, 8, 3, padding=1),
        "pointwise": nn.Conv2d(8, 8, 1),
        "dilated": nn.Conv2d(8, 8, 3, padding=2, dilation=2),
        "both": nn.Conv2d(16, 8, 3, padding=1, bias=False),
        "norm": nn.GroupNorm(2, 8),
        "joint_norm": nn.GroupNorm(4, 16),
        "layer_norm": nn.LayerNorm(8),
        "rms_norm": nn.RMSNorm(4, 1e-6),
        "linear": nn.Linear(8, 8),
        "wide": nn.Linear(8, 16),
        "projections": nn.ModuleList(nn.Linear(8, 8) for _ in range(3)),
    }


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.lists(st.tuples(st.integers(0, len(STEPS) - 1), st.integers(1, 2), st.integers(1, 4)), min_size=2, max_size=8),
    st.sampled_from([None, "static", "measured"]),
    st.integers(1, 4),
)
def test_any_chain_of_layers_computes_what_it_did(program, ranges, kept):
    def run(m, x):
        values = [x] * 4
        for step, first, second in program:
            values.append(STEPS[step](m, values[-first], values[-second]))
        return values[-1], values[-kept]

    torch.manual_seed(0)
    plain = Function(run, **layers()).requires_grad_(False)
    x = torch.randn(2, 8, 5, 5)
    module = copy.deepcopy(plain)
    if ranges is None:
        agree(od.oneflow_compile(module), plain, x)
        return
    for name, layer in list(module.named_modules()):
        if isinstance(layer, nn.Linear | nn.Conv2d):
            line = [0.08, 0, [1.0] * len(layer.weight)]
            od.replace_sub_module_with_quantizable_module(module, name, line, False, ranges == "static", 8)
    for actual, uncompiled in zip(od.oneflow_compile(module)(x), module(x)):
        assert models.relative_error(actual, uncompiled) < 0.03


@pytest.mark.parametrize("step", range(len(STEPS)))
def test_each_step_alone(step):
    test_any_chain_of_layers_computes_what_it_did.hypothesis.inner_test([(0, 1, 1), (step, 1, 2)], None, 1)


def test_merged_weights_stay_the_modules_own(device):
    module = Function(lambda m, x: [layer(x) for layer in m.projections], projections=layers()["projections"])
    (compiled, plain), x = pair(module, device), torch.randn(3, 8, device=device)
    agree(compiled, plain, x)
    assert ops_of(compiled).count("linear") == 1
    for each in (compiled, plain):
        each.projections[1].weight.data.zero_()
    agree(compiled, plain, x)
    assert compiled.graph_stats().rebinds == 1


@pytest.mark.parametrize(("rows", "outputs", "gemms"), [((1, 3), 1024, 1), ((1, 3), 1536, 2), ((3,), 1536, 1)])
def test_wide_linears_of_tokens_stay_apart_where_pytorch_reads_them(rows, outputs, gemms):
    module = Function(lambda m, x: F.silu(m.a(x)) * m.b(x), a=nn.Linear(1024, outputs), b=nn.Linear(1024, outputs))
    compiled, plain = pair(module)
    agree(compiled, plain, torch.randn(*rows, 1024))
    assert ops_of(compiled).count("linear") == gemms


@torch.no_grad()
def test_a_vae_that_is_upcast_for_range_computes_in_bfloat16(device, monkeypatch):
    monkeypatch.setattr("onediff_sd.compiler.program.has_kernels", lambda _: True)
    plain = models.sd_pipeline().vae.decoder.to(device, torch.float16)
    plain.conv_in.weight *= 100
    compiled = od.oneflow_compile(plain)
    x = torch.randn(1, 4, 5, 6, device=device) * 3000
    assert not plain(x.half()).isfinite().all()
    y = compiled.float()(x)
    assert y.dtype == torch.float32
    assert 1e-3 < models.relative_error(y, plain(x)) < 0.05
