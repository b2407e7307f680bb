"""The cut between a denoiser's shallow and deep parts."""

import copy

import diffusers
import pytest
import torch
from torch.utils._pytree import tree_leaves

import onediff_sd as od
from onediff_sd.bench import architectures, transformer_architectures
from onediff_sd.bench.plan import Size
from onediff_sd.compiler.step_caching import Step, caching
from onediff_sd.quant.calibration.statistics import measure
from onediff_sd.quant.layers import quantize_module
from tests import models
from tests.models import relative_error

BLOCKS = ("transformer_blocks", "single_transformer_blocks", "blocks")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def unet(device, dtype, **config):
    model = models.unet(**config).to(device, dtype)
    return model, architectures.step_arguments(model, batch=2, seed=0, side=8, tokens=7)


def sdxl(device, dtype):
    return unet(device, dtype, **models.XL)


def unconditional(device, dtype):
    model = diffusers.UNet2DModel(
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    return model.to(device, dtype).eval(), {"sample": torch.randn(2, 3, 8, 8).to(device, dtype), "timestep": 500}


def sd3(device, dtype):
    widths = {"joint_attention_dim": 32, "caption_projection_dim": 64, "pooled_projection_dim": 32}
    model = diffusers.SD3Transformer2DModel(
        sample_size=8, num_layers=3, attention_head_dim=32, num_attention_heads=2, **widths
    )
    shapes = {"hidden_states": (2, 16, 8, 8), "encoder_hidden_states": (2, 7, 32), "pooled_projections": (2, 32)}
    arguments = {name: torch.randn(shape).to(device, dtype) for name, shape in shapes.items()}
    return model.to(device, dtype).eval(), arguments | {"timestep": torch.full((2,), 500.0, device=device)}


def transformer(name):
    def make(device, dtype):
        model = transformer_architectures.transformer(name, device, dtype, depth=4 if name == "flux" else 2, tiny=True)
        return model, transformer_architectures.step_arguments(name, model, Size(64, 96, text=7, frames=9))

    return make


MODELS = {"sdxl": sdxl, "unconditional": unconditional, "sd3": sd3}
MODELS |= {name: transformer(name) for name in ("flux", "qwen-image-edit", "wan")}


def dtype_for(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def run(module, arguments, **request):
    with caching(module, Step(**request)) as step:
        return module(**arguments)[0], step


def weights_of_a_cached_step(compiled):
    """Layers that read one input run as one GEMM, so their weights come as one tuple."""
    programs = compiled._compiled.runtime.programs.made
    (program,) = (program for (_, cut, _), program in programs.items() if cut.takes_feature)
    return [slot.names for slot in program.slots]


def deep_layers(model):
    """As the prefixes of their weights' names."""
    if hasattr(model, "up_blocks"):
        return ("down_blocks.", "mid_block.", "up_blocks.0.", "up_blocks.1.resnets.0.")
    lists = [(name, child) for name, child in model.named_children() if name.endswith(BLOCKS)]
    return tuple(f"{name}.{index}." for name, blocks in lists for index in range(len(blocks)))[1:]


def is_deep(weights, model):
    return all(name.startswith(deep_layers(model)) for name in weights)


def true_feature(model, arguments):
    """From hooks: what enters a UNet's last resnet beside the skip, or what the later blocks add to the image."""
    seen = []
    if hasattr(model, "up_blocks"):
        with model.up_blocks[-1].resnets[-1].register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            model(**arguments)
        return seen[0][:, : -model.conv_in.out_channels].permute(0, 2, 3, 1)
    first = next(child for name, child in model.named_children() if name.endswith(BLOCKS))[0]
    with (
        first.register_forward_hook(lambda _, args, output: seen.append(tree_leaves(output)[-1])),
        model.norm_out.register_forward_pre_hook(lambda _, args: seen.append(args[0])),
    ):
        model(**arguments)
    return seen[1] - seen[0]


@pytest.mark.parametrize("name", MODELS)
def test_a_cached_step_with_the_true_feature_is_the_full_step_without_the_deep_layers(device, name):
    plain, arguments = MODELS[name](device, dtype_for(device))
    feature = true_feature(plain, arguments)
    calibration = measure(plain, lambda: plain(**arguments))
    compiled = od.oneflow_compile(plain)
    tolerance = 0.02 if device.type == "cuda" else 1e-5
    for bits in (16, 8):
        if bits == 8:
            quantize_module(compiled, calibration)
        full, first = run(compiled, arguments)
        cached, second = run(compiled, arguments, forecast=first.feature)
        assert second.skipped and not first.skipped
        assert relative_error(full, plain(**arguments)[0]) < max(tolerance, 0.03 * (bits == 8))
        assert relative_error(first.feature.values, feature) < (0.1 if bits == 8 else 3 * tolerance)
        assert relative_error(cached, full) < tolerance
        deep = [weights for weights in weights_of_a_cached_step(compiled) if is_deep(weights, plain)]
        assert deep == []

    other = first.feature._replace(values=100 * first.feature.values.flip(1))
    assert relative_error(run(compiled, arguments, forecast=other)[0], full) > 2 * tolerance
    assert len(compiled.graph_stats().captures) == 1


def test_a_model_that_widens_its_tokens_has_the_same_feature_in_its_own_type():
    plain, arguments = MODELS["wan"](torch.device("cpu"), torch.bfloat16)
    feature = run(od.oneflow_compile(plain), arguments)[1].feature.values
    assert feature.dtype == torch.bfloat16
    assert relative_error(feature, true_feature(plain, arguments)) < 0.06


@pytest.mark.parametrize("name", ["unconditional", "wan"])
def test_a_graph_file_holds_both_steps(device, name, tmp_path):
    plain, arguments = MODELS[name](device, dtype_for(device))
    saved, loaded = (od.oneflow_compile(copy.deepcopy(plain)) for _ in range(2))
    expected, _ = run(saved, arguments, forecast=run(saved, arguments)[1].feature)
    saved.save_graph(tmp_path / "graph")
    loaded.load_graph(tmp_path / "graph")
    before = loaded.graph_stats()
    assert before.rebinds == 2

    actual, step = run(loaded, arguments, forecast=run(loaded, arguments)[1].feature)
    assert step.skipped
    assert torch.equal(actual, expected)
    assert loaded.graph_stats() == before
    assert len(before.shapes) == (2 if device.type == "cuda" else 0)


def test_a_controlnet_leaves_out_what_a_cached_step_does_not_read(device):
    plain, arguments = unet(device, dtype_for(device))
    compiled = od.oneflow_compile(plain)
    net = od.oneflow_compile(models.controlnet().to(device, plain.dtype))
    inputs = [arguments[name] for name in ("sample", "timestep", "encoder_hidden_states")]
    inputs.append(torch.rand(2, 3, 64, 64).to(device, plain.dtype))
    down, mid = net(*inputs, return_dict=False)
    arguments |= {"down_block_additional_residuals": down, "mid_block_additional_residual": mid}
    full, step = run(compiled, arguments)
    cached, _ = run(compiled, arguments, forecast=step.feature)
    assert relative_error(cached, full) < 0.02
    unread = {f"down_block_additional_residuals.{index}" for index in (1, 2, 3)}
    assert step.unread == unread | {"mid_block_additional_residual", "encoder_hidden_states"}

    with caching(net, Step(dropped_outputs=(1, 2, 3, 4))):
        (first, *others), last = net(*inputs, return_dict=False)
    assert relative_error(first, down[0]) < 0.02
    assert [*others, last] == [None] * 4


@pytest.mark.parametrize("change", ["weight", "setting", "size"])
def test_a_feature_from_before_a_change_is_not_used(device, change):
    plain, arguments = unet(device, dtype_for(device))
    compiled = od.oneflow_compile(plain)
    _, before = run(compiled, arguments)
    assert run(compiled, arguments, forecast=before.feature)[1].skipped
    if change == "weight":
        plain.up_blocks[0].resnets[0].conv2.weight.mul_(3)
    elif change == "setting":
        plain.up_blocks[0].resnets[0].output_scale_factor = 3.0
    else:
        arguments["sample"] = arguments["sample"][:, :, :4]
    actual, after = run(compiled, arguments, forecast=before.feature)
    assert not after.skipped
    assert relative_error(actual, plain(**arguments)[0]) < 0.03


def test_a_module_with_no_deep_part_gives_no_feature():
    compiled = od.oneflow_compile(torch.nn.Linear(4, 4))
    x = torch.randn(2, 4)
    output, step = run(compiled, {"input": x})
    torch.testing.assert_close(output, (x @ compiled.weight.T + compiled.bias)[0])
    assert step.feature is None
