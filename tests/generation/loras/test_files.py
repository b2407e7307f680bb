"""What cannot be applied is a short error, and leaves the active adapters as they are."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import onediff_sd as od
from onediff_sd.generation.loras import check_lora
from onediff_sd.generation.loras.files import ROLES, parse_key
from tests import models
from tests.generation.loras.common import assert_weights, factors, kohya, save, weights_of
from tests.scenarios.twins import notices
from tests.single_files import renamed, unet_names

LAYER = "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn1_to_q"
DOWN = torch.ones(2, 32)
UP = torch.ones(32, 2)
GOOD = kohya(LAYER, DOWN, UP)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({f"{LAYER}.oft_blocks": UP}, f"an OFT adapter.*{LAYER}.oft_blocks"),
        ({f"{LAYER}.a1.weight": UP}, "a GLoRA"),
        ({"conv_in.weight": UP}, "holds no LoRA weights"),
        (GOOD | {f"{LAYER}.novel": UP}, f"unknown kind.*{LAYER}.novel"),
        (kohya(f"base_model.model.{LAYER}", DOWN, UP), "adapter_config.json"),
    ],
)
def test_the_header_is_enough_to_refuse(file, tensors, message):
    with pytest.raises(od.OneDiffError, match=message):
        check_lora(save(file, tensors))


def test_files_that_are_missing_or_cut_short(file):
    with pytest.raises(od.OneDiffError, match="no LoRA file"):
        check_lora(file)
    file.write_bytes(save(file, GOOD).read_bytes()[:-1])
    with pytest.raises(od.OneDiffError, match="Cannot read"):
        check_lora(file)


def test_a_file_that_does_not_fit_changes_nothing(pipe, file, tmp_path):
    od.set_loras(pipe, [(save(file, models.lora(pipe.unet, ("to_q",))), 1)])
    before = weights_of(pipe)
    faults = {
        "mid_block_7 is not a layer": GOOD | kohya("lora_unet_mid_block_7", DOWN, UP),
        "lora_te2_text_projection is not a layer": GOOD | kohya("lora_te2_text_projection", DOWN, UP),
        r"for a 32 x 16 weight, and the model's is \[32, 32\]": kohya(LAYER, DOWN[:, :16], UP),
        "for a 64 x 64 weight": {f"{LAYER}.lokr_w1": UP, f"{LAYER}.lokr_w2": DOWN},
        "ranks 1 and 2": kohya(LAYER, DOWN, UP[:, :1]),
        "lacks its 'up'": {f"{LAYER}.lora_down.weight": DOWN},
        "lora_up.weight holds NaN": kohya(LAYER, DOWN, UP * torch.nan),
        "is empty": kohya(LAYER, DOWN[:0], UP[:, :0]),
        "its alpha is inf": kohya(LAYER, DOWN, UP, torch.inf),
        "2 DoRA magnitudes": GOOD | {f"{LAYER}.dora_scale": DOWN[:, :1]},
        "changes a bias": {f"{LAYER}.diff_b": DOWN[0]},
        "embedding ink has the shape": GOOD | {"bundle_emb.ink.emb_params": UP},
    }
    for message, tensors in faults.items():
        with pytest.raises(od.OneDiffError, match=message):
            od.set_loras(pipe, [(file, 0.5), (save(tmp_path / "bad", tensors), 1)])
        assert_weights(pipe, before)


@pytest.mark.parametrize("loras", ["a.safetensors", ["ab"], [("a", float("nan"))], [("a", "1")], [(1, "a")]])
def test_arguments_of_the_wrong_form(pipe, loras):
    with pytest.raises(od.OneDiffError, match=r"list of pairs|finite number"):
        od.set_loras(pipe, loras)


@settings(derandomize=True, max_examples=100, database=None)
@given(
    path=st.lists(st.sampled_from(["unet", "0", "attn1", "to_out", "alpha", "diff", "lora_up_blocks"]), min_size=1),
    role=st.sampled_from(sorted(ROLES.keys() - {"lora_B.bias"})),
    ending=st.sampled_from(["", ".weight", ".default.weight"]),
)
def test_a_key_splits_into_its_layer_and_role(path, role, ending):
    layer = ".".join(path)
    assert parse_key(f"{layer}.{role}{ending}") == (layer, ROLES[role])


@pytest.mark.parametrize("original_names", [False, True])
def test_a_pruned_unet_takes_the_layers_that_it_has_of_the_full_ones_lora(file, original_names):
    full = models.unet(**models.XL, transformer_layers_per_block=2)
    pruned = models.sdxl_pipeline(mid_block_type="UNetMidBlock2D")
    expected = weights_of(pruned)
    tensors = {}
    for name, layer in full.named_modules():
        if name.endswith(("to_k", "proj_in", "conv1")):
            down, up, product = factors(layer.weight)
            stored = renamed(name, unet_names(full)) if original_names else name
            tensors |= kohya(f"lora_unet_{stored.replace('.', '_')}", down, up)
            expected.get(f"unet.{name}.weight", product.clone()).add_(product)
    with notices() as given:
        od.set_loras(pruned, [(save(file, tensors), 1)])
    assert "made for a deeper UNet: 12 of its layers" in given[0]
    assert_weights(pruned, expected, atol=1e-6)


def test_diffusers_own_name_for_the_text_projection_is_known():
    assert parse_key("text_encoder_2.text_projection.lora.down.weight") == ("text_encoder_2.text_projection", "down")
