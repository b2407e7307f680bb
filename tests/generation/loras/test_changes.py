"""Each kind of adapter against the library that trains it."""

import copy

import peft
import pytest
import torch

import onediff_sd as od
from tests import models
from tests.generation.loras.common import assert_weights, factors, kohya, save, weights_of
from tests.scenarios.twins import step

LINEAR = "mid_block.attentions.0.transformer_blocks.0.ff.net.0.proj"
CONV = "up_blocks.0.resnets.0.conv1"
POINTWISE = "up_blocks.0.resnets.0.conv_shortcut"
TARGETS = ["to_v", "conv1", "proj_in"]


def randomize(parameters):
    for name, parameter in parameters:
        if "dora" in name or "magnitude" in name:
            parameter.data *= 1 + 0.1 * torch.randn_like(parameter)
        else:
            parameter.data.normal_(std=0.2)


@pytest.mark.parametrize(
    "dora", [{}, {"wd_on_out": True}, {"wd_on_out": False}], ids=["plain", "by output", "by input"]
)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LoConModule", {}),
        ("LoConModule", {"use_tucker": True}),
        ("LoConModule", {"rs_lora": True}),
        ("LohaModule", {}),
        ("LohaModule", {"use_tucker": True}),
        ("LokrModule", {}),
        ("LokrModule", {"use_tucker": True, "factor": 2}),
        ("LokrModule", {"decompose_both": True, "lora_dim": 1}),
        ("LokrModule", {"full_matrix": True}),
    ],
)
def test_a_lycoris_file_gives_the_weights_that_lycoris_merges(pipe, file, kind, options, dora):
    modules = pytest.importorskip("lycoris.modules")
    before = weights_of(pipe)
    expected = dict(before)
    tensors = {}
    for name in (LINEAR, CONV, POINTWISE):
        settings = {"lora_dim": 2, "alpha": 3, "weight_decompose": bool(dora)} | options | dora
        layer = copy.deepcopy(pipe.unet.get_submodule(name))
        trained = getattr(modules, kind)(name, layer, **settings).eval()
        randomize(trained.named_parameters())
        tensors |= {f"lora_unet_{name.replace('.', '_')}.{key}": x for key, x in trained.state_dict().items()}
        # What the layer computes in training is what the file stands for.
        trained.apply_to()
        shape = layer.weight.shape
        basis = torch.eye(shape[1:].numel()).view(-1, *shape[1:])
        response = layer(basis) - layer(torch.zeros_like(basis))
        if len(shape) == 4:
            response = response[:, :, shape[2] // 2, shape[3] // 2]
        expected[f"unet.{name}.weight"] = response.T.reshape(shape).detach()
    od.set_loras(pipe, [(save(file, tensors), 1)])
    assert_weights(pipe, expected, atol=1e-5)
    od.set_loras(pipe, [(file, -0.5)])
    assert_weights(pipe, {key: before[key].lerp(expected[key], -0.5) for key in before}, atol=1e-5)


def test_each_layer_has_its_own_rank_and_alpha(pipe, file):
    expected = weights_of(pipe)
    tensors = {}
    layers = [
        (name, layer) for name, layer in pipe.unet.named_modules() if name.endswith(("to_q", "to_out.0", "conv2"))
    ]
    for index, (name, layer) in enumerate(layers):
        rank = 2 + index % 3
        alpha = [None, 0, 1, 2.5, 8][index % 5]
        down, up, product = factors(layer.weight, rank)
        tensors |= kohya(f"lora_unet_{name.replace('.', '_')}", down, up, alpha)
        expected[f"unet.{name}.weight"] += 0.8 * product * (alpha or rank) / rank
    od.set_loras(pipe, [(save(file, tensors), 0.8)])
    assert_weights(pipe, expected, atol=1e-6)


@pytest.mark.parametrize(("weight", "bias"), [("diff", "diff_b"), ("w_norm", "b_norm")])
def test_differences_of_norms_and_biases(pipe, file, weight, bias):
    expected = weights_of(pipe)
    tensors = {}
    for name in ("mid_block.resnets.0.norm1", "conv_in"):
        for role, parameter in ((weight, "weight"), (bias, "bias")):
            difference = torch.randn_like(expected[f"unet.{name}.{parameter}"])
            tensors[f"lora_unet_{name.replace('.', '_')}.{role}"] = difference
            expected[f"unet.{name}.{parameter}"] += 0.5 * difference
    od.set_loras(pipe, [(save(file, tensors), 0.5)])
    assert_weights(pipe, expected, atol=1e-6)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, lora_alpha=6, target_modules=TARGETS, use_dora=True),
        peft.LoraConfig(r=4, lora_alpha=1, target_modules=["conv1"], use_rslora=True, lora_bias=True),
        peft.LoraConfig(r=2, target_modules=TARGETS, rank_pattern={"conv1": 3}, alpha_pattern={r"attn\d.to_v": 1}),
        peft.LoHaConfig(r=2, alpha=3, target_modules=TARGETS, use_effective_conv2d=True),
        peft.LoKrConfig(r=2, alpha=3, target_modules=TARGETS, rank_pattern={"to_v": 16}),
    ],
    ids=["dora", "rslora with a bias", "patterns", "loha", "lokr"],
)
def test_a_file_saved_by_peft_gives_what_peft_computes(pipe, tmp_path, config):
    trained = copy.copy(pipe)
    model = peft.get_peft_model(copy.deepcopy(pipe.unet), config).eval()
    randomize((name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad)
    model.save_pretrained(tmp_path)
    trained.unet = model.get_base_model()
    assert models.relative_error(step(pipe), step(trained)) > 0.01
    od.set_loras(pipe, [(tmp_path / "adapter_model.safetensors", 1)])
    assert models.relative_error(step(pipe), step(trained)) < 1e-4


def test_a_file_saved_by_diffusers_has_its_alphas_in_the_header(pipe, tmp_path):
    expected = weights_of(pipe)
    arguments = {}
    for part, alpha in (("unet", 6), ("text_encoder", 1)):
        tensors = models.lora(getattr(pipe, part), ("to_v", "v_proj"), part=part)
        for key in [key for key in tensors if "lora_A" in key]:
            expected[key.replace("lora_A.", "")] += tensors[key.replace("lora_A", "lora_B")] @ tensors[key] * alpha / 4
        arguments[f"{part}_lora_layers"] = {key.removeprefix(f"{part}."): x for key, x in tensors.items()}
        arguments[f"{part}_lora_adapter_metadata"] = peft.LoraConfig(r=4, lora_alpha=alpha).to_dict()
    pipe.save_lora_weights(tmp_path, **arguments)
    od.set_loras(pipe, [(tmp_path / "pytorch_lora_weights.safetensors", 1)])
    assert_weights(pipe, expected, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_narrow_files_and_a_linear_layer_for_a_1x1_convolution(pipe, file, dtype):
    expected = weights_of(pipe)
    down, up, _ = factors(expected[f"unet.{POINTWISE}.weight"])
    down, up = (factor.flatten(1).to(dtype) for factor in (down, up))
    expected[f"unet.{POINTWISE}.weight"] += (up.float() @ down.float())[..., None, None]
    od.set_loras(pipe, [(save(file, kohya(f"unet.{POINTWISE}", down, up)), 1)])
    assert_weights(pipe, expected, atol=1e-6)
