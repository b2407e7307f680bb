"""Each family's exported files beside its PyTorch models, at two sizes."""

import copy

import diffusers
import onnx_ir as ir
import pytest
import torch
from torch import nn

import onediff_sd as od
from onediff_sd.export.folder import export, write_part
from onediff_sd.export.parts import parts_of
from onediff_sd.quant.calibration.file import LayerCalibration
from tests import models
from tests.export.common import ONE_LEVEL, assert_suits_tensorrt, flux_pipeline, nodes, session, signature, write_module
from tests.models import relative_error


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def halved(pipe):
    """A float16 twin. The pipeline itself keeps the same weights in float32, as the reference."""
    twin = copy.deepcopy(pipe)
    for name, module in twin.components.items():
        if isinstance(module, nn.Module):
            getattr(pipe, name).load_state_dict(nn.Module.half(module).state_dict())
    return twin


def tokens(batch, length):
    ids = torch.randint(3, 500, (batch, length))
    ids[:, -2:] = 573
    return ids


def test_sdxl(tmp_path):
    pipe = models.sdxl_pipeline(down_block_types=("DownBlock2D",) * 2, up_block_types=("UpBlock2D",) * 2)
    pipe.vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2).eval()
    pipe.vae.post_quant_conv.weight *= 1e5  # beyond float16 on the way, as SDXL's own VAE is
    export(twin := halved(pipe), tmp_path)

    assert twin.vae.dtype == torch.float16 and twin.vae.config.force_upcast and twin.unet.num_upsamplers == 1
    assert not diffusers.AutoencoderKL.load_config(tmp_path / "vae_decoder")["force_upcast"]
    assert {"vocab.json", "merges.txt"} <= {path.name for path in (tmp_path / "tokenizer_2").iterdir()}
    assert signature(tmp_path / "unet") == {
        "sample": ("f16", "batch_size", "4", "height", "width"),
        "timestep": ("f32",),
        "encoder_hidden_states": ("f16", "batch_size", "sequence_length", "64"),
        "text_embeds": ("f16", "batch_size", "32"),
        "time_ids": ("f16", "batch_size", "6"),
        "out_sample": ("f16", "batch_size", "4", "height", "width"),
    }
    runs = {name: session(tmp_path / name) for name in ("text_encoder", "text_encoder_2", "unet", "vae_decoder")}
    for name in runs:
        assert_suits_tensorrt(tmp_path / name)
    for batch, height, width, length in ((1, 16, 16, 77), (3, 9, 14, 20)):
        ids = tokens(batch, length)
        for name in ("text_encoder", "text_encoder_2"):
            expected = dict(getattr(pipe, name)(ids, output_hidden_states=True))
            expected |= {f"hidden_states.{i}": state for i, state in enumerate(expected.pop("hidden_states"))}
            actual = runs[name](input_ids=ids)
            assert list(actual) == list(expected)
            assert max(relative_error(actual[output], expected[output]) for output in expected) < 0.01

        x = torch.randn(batch, 4, height, width)
        step = torch.tensor(946.4)
        text = torch.randn(batch, length, 64)
        added = {"text_embeds": torch.randn(batch, 32), "time_ids": torch.randint(1024, (batch, 6)).float()}
        actual = runs["unet"](sample=x, timestep=step, encoder_hidden_states=text, **added)["out_sample"]
        assert relative_error(actual, pipe.unet(x, step, text, added_cond_kwargs=added).sample) < 0.01
        assert relative_error(runs["vae_decoder"](latent_sample=x)["sample"], pipe.vae.decode(x).sample) < 0.01
    assert {node.inputs[0].dtype for node in nodes(tmp_path / "vae_decoder", "Conv")} == {ir.DataType.FLOAT}


def test_fp8_with_widened_attention_a_guidance_embedding_and_8_bit_keys(tmp_path):
    pipe = models.sd_pipeline(**ONE_LEVEL, upcast_attention=True, time_cond_proj_dim=32)
    calibration = od.calibrate(pipe, prompt=["a red star"], num_inference_steps=2)
    for name, layer in pipe.unet.named_modules():
        if name.endswith(("attn2.to_k", "attn2.to_v")):  # as OneDiff's files list them
            scales = (layer.weight.abs().amax(1) / 127).numpy()
            calibration.layers[name] = LayerCalibration(0.0, 0, scales)
    twin = od.quantize(halved(pipe), calibration, "fp8")
    od.quantize(pipe, calibration, "fp8")
    write_part("unet", parts_of(twin)["unet"], folder := tmp_path / "unet")

    assert_suits_tensorrt(folder)
    assert {name for name, (kind, *_) in signature(folder).items() if kind != "f16"} == {"timestep"}
    pairs = nodes(folder, "QuantizeLinear")
    assert {node.inputs[2].dtype for node in pairs} == {ir.DataType.FLOAT8E4M3FN}
    readers = sorted(len(node.successors()[0].successors()) for node in pairs)
    assert readers == [1] * (len(calibration.layers) - 5) + [2, 3]
    assert [node.inputs[0].dtype for node in nodes(folder, "Softmax")] == [ir.DataType.FLOAT] * 2
    write_part("unet", parts_of(pipe)["unet"], tmp_path / "float32")
    run = session(folder)
    run_in_float32 = session(tmp_path / "float32")
    errors = []
    halves = []
    for batch, height, width in ((1, 16, 16), (2, 9, 14)) * 5:
        inputs = {
            "sample": torch.randn(batch, 4, height, width),
            "timestep": torch.tensor(500.0),
            "encoder_hidden_states": torch.randn(batch, 77, 32),
            "timestep_cond": torch.randn(batch, 32),
        }
        expected = pipe.unet(**inputs).sample
        # Random weights amplify each flipped rounding, so our own float16 model is 0.04 from the float32 one.
        floor = relative_error(twin.unet(**{name: x.half() for name, x in inputs.items()}).sample, expected)
        halves.append((relative_error(run(**inputs)["out_sample"], expected), floor))
        errors.append(relative_error(run_in_float32(**inputs)["out_sample"], expected))
    assert all(error < 1.5 * floor < 0.1 for error, floor in halves)
    assert all(error < min(1.2 * floor, 0.06) for error, floor in halves[:2])  # one input of each size
    # A file that rounded otherwise, or not at all, would pass the above. Where no rounding flips, float32 is exact.
    assert min(errors) < 1e-3


@pytest.mark.parametrize(("bits", "limit"), [(16, 0.01), (8, 0.03)])
def test_flux(tmp_path, bits, limit):
    twin = halved(pipe := flux_pipeline())
    if bits == 8:
        calibration = od.calibrate(pipe, prompt=["a red star"], num_inference_steps=2, height=64, width=64)
        od.quantize(pipe, calibration), od.quantize(twin, calibration)
    parts = parts_of(twin)
    assert list(parts) == ["text_encoder", "text_encoder_2", "transformer", "vae_decoder"]
    for name in ("transformer", "text_encoder_2"):
        write_part(name, parts[name], tmp_path / name)
        assert_suits_tensorrt(tmp_path / name)
    assert bool(nodes(tmp_path / "transformer", "QuantizeLinear")) == (bits == 8)

    transformer = session(tmp_path / "transformer")
    t5 = session(tmp_path / "text_encoder_2")
    for batch, side, length in ((1, 8, 200), (3, 5, 9)):
        ids = tokens(batch, length)
        text = pipe.text_encoder_2(ids).last_hidden_state
        assert relative_error(t5(input_ids=ids)["last_hidden_state"], text) < 0.01
        inputs = {
            "hidden_states": torch.randn(batch, side * side, 16),
            "encoder_hidden_states": text,
            "pooled_projections": torch.randn(batch, 32),
            "timestep": torch.full((batch,), 0.75),
            "guidance": torch.full((batch,), 3.5),
            "txt_ids": torch.zeros(length, 3),
            "img_ids": torch.cartesian_prod(torch.zeros(1), *[torch.arange(side) * 16.0] * 2),
        }
        assert relative_error(transformer(**inputs)["out_hidden_states"], pipe.transformer(**inputs).sample) < limit


def test_a_transposed_convolution_in_float16(tmp_path):
    up = diffusers.models.upsampling.Upsample2D(
        8, use_conv_transpose=True, norm_type="ln_norm", eps=1e-5, elementwise_affine=True
    )
    axes = ("batch_size", 8, "height", "width"), ("batch_size", 8, "height*2", "width*2")
    write_module(copy.deepcopy(up).half(), tmp_path / "m", *axes, torch.float16)
    assert_suits_tensorrt(tmp_path / "m")
    assert len(nodes(tmp_path / "m", "ConvTranspose")) == 1
    x = torch.randn(1, 8, 4, 6)
    assert relative_error(session(tmp_path / "m")(x=x)["y"], up(x)) < 0.01


def test_other_models_are_refused():
    with pytest.raises(od.OneDiffError, match="takes class labels"):
        parts_of(models.sd_pipeline(num_class_embeds=10))
    unet = diffusers.UNet2DModel(
        block_out_channels=(32,), down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"]
    )
    with pytest.raises(od.OneDiffError, match="unet is a UNet2DModel"):
        parts_of(diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()))


def test_the_refiner_has_one_text_encoder_and_five_time_ids():
    parts = parts_of(models.refiner_pipeline())
    assert list(parts) == ["text_encoder_2", "unet", "vae_decoder"]
    assert parts["unet"].inputs["time_ids"] == ("batch_size", 5)
