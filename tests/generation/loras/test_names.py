"""Each trainer's names for the layers."""

import types

import diffusers
import pytest
import torch
import transformers

import onediff_sd as od
from tests import models
from tests.generation.loras.common import assert_weights, factors, kohya, save, weights_of
from tests.scenarios.twins import pipeline

WIDTH = 16
HEADS = {"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 8, "in_channels": 4}
BLOCK = "transformer_blocks.0"


def check(pipe, file, names):
    """`names` gives, for each layer of the file, the pipeline's layers that share out its rows."""
    expected = weights_of(pipe)
    tensors = {}
    for name, layers in names.items():
        weights = [expected[f"{layer.removesuffix(' swapped')}.weight"] for layer in layers]
        if weights[0].ndim == 1:
            tensors[f"{name}.diff"] = product = torch.randn_like(weights[0])
        else:
            down, up, product = factors(torch.cat(weights))
            tensors |= kohya(name, down, up)
        for layer, weight, rows in zip(layers, weights, product.split([len(weight) for weight in weights])):
            weight += torch.cat(rows.chunk(2)[::-1]) if layer.endswith("swapped") else rows
    od.set_loras(pipe, [(save(file, tensors), 1)])
    assert_weights(pipe, expected, atol=1e-6)


def clip_layer(pipe, part, name):
    return next(f"{part}.{path}" for path, _ in getattr(pipe, part).named_modules() if path.endswith(name))


def flux():
    model = diffusers.FluxTransformer2DModel(
        num_layers=1,
        num_single_layers=2,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
        guidance_embeds=True,
        **HEADS,
    )
    t5 = transformers.T5EncoderModel(transformers.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1))
    return types.SimpleNamespace(transformer=model, text_encoder=None, text_encoder_2=t5)


@pytest.mark.parametrize("prefix", ["lora_unet_", "diffusion_model."])
def test_sdxl_with_the_original_block_names(file, prefix):
    pipe = pipeline(models.sdxl_pipeline, torch.device("cpu"))
    originals = {
        "time_embed.2": "time_embedding.linear_2",
        "label_emb.0.0": "add_embedding.linear_1",
        "input_blocks.0.0": "conv_in",
        "input_blocks.1.0.in_layers.0": "down_blocks.0.resnets.0.norm1",
        "input_blocks.1.0.emb_layers.1": "down_blocks.0.resnets.0.time_emb_proj",
        "input_blocks.2.0.op": "down_blocks.0.downsamplers.0.conv",
        "input_blocks.3.0.skip_connection": "down_blocks.1.resnets.0.conv_shortcut",
        f"input_blocks.3.1.{BLOCK}.attn2.to_out.0": f"down_blocks.1.attentions.0.{BLOCK}.attn2.to_out.0",
        f"middle_block.1.{BLOCK}.ff.net.0.proj": f"mid_block.attentions.0.{BLOCK}.ff.net.0.proj",
        "middle_block.2.out_layers.3": "mid_block.resnets.1.conv2",
        "output_blocks.1.1.proj_in": "up_blocks.0.attentions.1.proj_in",
        "output_blocks.1.2.conv": "up_blocks.0.upsamplers.0.conv",
        "output_blocks.3.0.in_layers.2": "up_blocks.1.resnets.1.conv1",
        "out.0": "conv_norm_out",
        "out.2": "conv_out",
    }
    names = {prefix + name.replace(".", prefix[-1]): [f"unet.{layer}"] for name, layer in originals.items()}
    names["lora_te1_text_model_encoder_layers_0_mlp_fc1"] = [clip_layer(pipe, "text_encoder", "0.mlp.fc1")]
    names["lora_te2_text_model_encoder_layers_0_mlp_fc2"] = [clip_layer(pipe, "text_encoder_2", "0.mlp.fc2")]
    names["lora_te2_text_projection"] = ["text_encoder_2.text_projection"]
    check(pipe, file, names)


def test_diffusers_layouts_from_before_peft(pipe, file):
    attention = f"unet.mid_block.attentions.0.{BLOCK}.attn1"
    encoder = "text_encoder.text_model.encoder.layers.0.self_attn"
    layers = {
        f"{attention}.processor.to_out_lora": f"{attention}.to_out.0",
        f"{attention}.to_q.lora": f"{attention}.to_q",
        f"{encoder}.to_k_lora": clip_layer(pipe, "text_encoder", "0.self_attn.k_proj"),
        f"{encoder}.v_proj.lora_linear_layer": clip_layer(pipe, "text_encoder", "0.self_attn.v_proj"),
    }
    expected = weights_of(pipe)
    tensors = {}
    for name, layer in layers.items():
        tensors[f"{name}.down.weight"], tensors[f"{name}.up.weight"], product = factors(expected[f"{layer}.weight"])
        expected[f"{layer}.weight"] += product
    od.set_loras(pipe, [(save(file, tensors), 1)])
    assert_weights(pipe, expected, atol=1e-6)


def test_a_projection_that_the_pipeline_never_runs_is_passed_over(pipe, file):
    expected = weights_of(pipe)
    down, up, product = factors(expected["unet.conv_in.weight"])
    expected["unet.conv_in.weight"] += product
    tensors = kohya("lora_unet_conv_in", down, up) | kohya("lora_te_text_projection", down, up)
    od.set_loras(pipe, [(save(file, tensors), 1)])
    assert_weights(pipe, expected, atol=1e-6)


def test_flux(file):
    double = f"transformer.{BLOCK}"
    single = "transformer.single_transformer_blocks.1"
    names = {
        "lora_unet_double_blocks_0_img_attn_qkv": [f"{double}.attn.to_{x}" for x in "qkv"],
        "diffusion_model.double_blocks.0.txt_attn.qkv": [f"{double}.attn.add_{x}_proj" for x in "qkv"],
        "lora_unet_single_blocks_1_linear1": [*(f"{single}.attn.to_{x}" for x in "qkv"), f"{single}.proj_mlp"],
        "lora_unet_single_blocks_1_norm_key_norm": [f"{single}.attn.norm_k"],
        "lora_unet_final_layer_adaLN_modulation_1": ["transformer.norm_out.linear swapped"],
        "lora_unet_guidance_in_in_layer": ["transformer.time_text_embed.guidance_embedder.linear_1"],
        f"{double}.ff.net.2": [f"{double}.ff.net.2"],
        "lora_transformer_single_transformer_blocks_1_proj_out": [f"{single}.proj_out"],
        "lycoris_transformer_blocks_0_attn_to_add_out": [f"{double}.attn.to_add_out"],
        "lora_te3_encoder_block_0_layer_0_SelfAttention_q": ["text_encoder_2.encoder.block.0.layer.0.SelfAttention.q"],
    }
    check(flux(), file, names)


def test_a_lokr_with_dora_on_layers_that_diffusers_splits(file):
    pipe = flux()
    expected = weights_of(pipe)
    keys = [f"transformer.{BLOCK}.attn.to_{x}.weight" for x in "qkv"]
    tensors = {"lokr_w1": torch.randn(4, 2), "lokr_w2": torch.randn(12, 8), "dora_scale": torch.rand(3 * WIDTH, 1)}
    direction = torch.cat([expected[key] for key in keys]) + torch.kron(tensors["lokr_w1"], tensors["lokr_w2"])
    expected |= zip(keys, (tensors["dora_scale"] * direction / direction.norm(dim=1, keepdim=True)).chunk(3))
    save(file, {f"lora_unet_double_blocks_0_img_attn_qkv.{role}": x for role, x in tensors.items()})
    od.set_loras(pipe, [(file, 1)])
    assert_weights(pipe, expected, atol=1e-6)


def test_xlabs_layout_and_a_text_encoder_that_was_not_loaded(file):
    pipe = flux()
    expected = weights_of(pipe)
    down, up, product = factors(torch.empty(3 * WIDTH, WIDTH))
    for name, rows in zip("qkv", product.chunk(3)):
        expected[f"transformer.{BLOCK}.attn.to_{name}.weight"] += rows
    layer = "double_blocks.0.processor.qkv_lora1"
    od.set_loras(pipe, [(save(file, {f"{layer}.down.weight": down, f"{layer}.up.weight": up}), 1)])
    assert_weights(pipe, expected, atol=1e-6)
    tensors = kohya("lora_unet_double_blocks_0_img_attn_qkv", down, up)
    tensors |= kohya("lora_te1_text_model_encoder_layers_0_mlp_fc1", down, up)
    od.set_loras(pipe, [(save(file, tensors), 1)])
    assert_weights(pipe, expected, atol=1e-6)


def test_sd3(file):
    sizes = {"caption_projection_dim": WIDTH, "pooled_projection_dim": 8, "pos_embed_max_size": 4}
    model = diffusers.SD3Transformer2DModel(num_layers=2, dual_attention_layers=(0,), **sizes, **HEADS)
    names = {
        "lora_unet_joint_blocks_0_x_block_attn2_qkv": [f"transformer.{BLOCK}.attn2.to_{x}" for x in "qkv"],
        "lora_unet_joint_blocks_0_context_block_adaLN_modulation_1": [f"transformer.{BLOCK}.norm1_context.linear"],
        "lora_unet_joint_blocks_1_context_block_adaLN_modulation_1": [
            "transformer.transformer_blocks.1.norm1_context.linear swapped"
        ],
        "lora_unet_x_embedder_proj": ["transformer.pos_embed.proj"],
    }
    check(types.SimpleNamespace(transformer=model), file, names)


@pytest.mark.parametrize("prefix", ["", "transformer.", "diffusion_model.", "lora_unet_"])
def test_qwen_image(file, prefix):
    model = diffusers.QwenImageTransformer2DModel(num_layers=1, axes_dims_rope=(2, 2, 4), **HEADS)
    layers = (f"{BLOCK}.attn.add_q_proj", f"{BLOCK}.img_mod.1", "img_in")
    joint = "_" if prefix == "lora_unet_" else "."
    names = {prefix + layer.replace(".", joint): [f"transformer.{layer}"] for layer in layers}
    check(types.SimpleNamespace(transformer=model), file, names)
