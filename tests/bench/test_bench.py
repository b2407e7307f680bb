import argparse

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import onediff_sd as od
from onediff_sd.bench import architectures, image_rows, images, layers, subjects, variants, workloads
from onediff_sd.bench.plan import PEER, Plan, shape_name
from onediff_sd.bench.tables import tables
from onediff_sd.cli import bench as command
from onediff_sd.cli import main
from onediff_sd.quant.weights.tensor import QuantizedWeight
from tests import models


def test_figures_of_a_unet(bench, short_images):
    flags = "--steps 1 --skip 16-bit run-time fp8 peer --also picture --resolutions 72x40 --batches 1"
    results = bench("demo", flags)
    ours = results["int8"]
    assert list(results) == ["eager", "int8"]
    assert results["eager"]["error"] == 0
    assert 0.001 < ours["error"] < 0.05
    assert ours["warm_error"] == ours["error"]
    assert ours["warm_compilations"] == 0
    assert ours["image_ms"] > 0
    assert list(ours["shapes"]) == ["72x40", "batch 1"]
    assert len({ours["error"], *(shape["error"] for shape in ours["shapes"].values())}) == 3


@pytest.mark.gpu
def test_the_extras_that_need_a_gpu(bench):
    results = bench("demo", "--steps 1 --variants int8 --skip warm --also kernels ops workloads")
    figures = results["int8"]
    assert all(milliseconds > 0 for milliseconds in figures["kernels"].values())
    assert {op["int8"] for op in figures["ops"]} == {True, False}
    assert all(0 < op["of_peak"] < 1 for op in figures["ops"])
    assert figures["workloads"]["captures"] == 1
    assert len(list(tables("demo", results))) == 5


def test_the_rows_of_one_pipeline(bench, short_images):
    results = bench("sd15", "--tiny --steps 1 --variants eager --also images --skip engine")
    expected = [row.name for row in image_rows.ROWS if row.group in ("pipeline", "schedulers")]
    assert list(results["int8"]["images"]) == expected


def test_images_are_timed_with_every_part_that_is_8_bit_by_default():
    subject = subjects.UnetPipeline("sd15", Plan(tiny=True))
    pipe = images._sibling(subject.pipe, "ControlNet", controlnet=architectures.controlnet(subject.denoiser))
    images._make_ours(pipe, subject.size, image=subjects.gradient(subject.size))
    for part in (pipe.unet, pipe.controlnet, pipe.vae.decoder):
        assert isinstance(part.mid_block.resnets[0].conv1.weight, QuantizedWeight)


def test_flux_is_timed_with_step_caching_against_our_own_uncached_image(bench, short_images, capsys):
    times = bench("flux", "--tiny --depth 2 --variants eager --also images --skip warm")["int8"]["images"]
    uncached = times[image_rows.FLUX_UNCACHED]
    cached = times[image_rows.cached_name(image_rows.FLUX_UNCACHED, 2)]
    (row,) = (line for line in capsys.readouterr().out.splitlines() if "interval 2 (lossy)" in line)
    assert f"{uncached:.1f} ms, {image_rows.FLUX_UNCACHED}" in row
    assert f"{uncached / cached:.2f}" in row


@torch.no_grad()
def test_the_peer_is_prepared_as_its_users_would(monkeypatch, tmp_path):
    modes = []
    monkeypatch.setattr(torch, "compile", lambda module, mode, **_: modes.append(mode) or module)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # so that it is put back
    subject = subjects.UnetPipeline("sdxl", Plan(tiny=True))
    pipe = subject.pipe.to(torch.float16)
    variants.prepare_weights(PEER, subject, tmp_path / "unused")
    variants.compile_subject(PEER, subject, Plan())
    assert modes == ["reduce-overhead"] * 4  # the UNet, the decoder and two text encoders
    assert torch.backends.cudnn.benchmark
    assert pipe.unet.mid_block.attentions[0].transformer_blocks[0].attn1.fused_projections
    assert pipe.unet.conv_in.weight.is_contiguous(memory_format=torch.channels_last)
    assert pipe("a star", height=32, width=32, num_inference_steps=1, output_type="pt").images.dtype == torch.bfloat16


def test_the_adapters_that_are_timed_change_the_image(tmp_path):
    pipe = subjects.UnetPipeline("sd15", Plan(tiny=True)).pipe

    def latents():
        return pipe("a star", num_inference_steps=1, generator=torch.manual_seed(0), output_type="latent").images

    plain = latents()
    for names in (".attentions.", ".resnets."):
        images._save_lora(pipe.unet, names, tmp_path / f"{names}safetensors")
        od.set_loras(pipe, [(tmp_path / f"{names}safetensors", 1.0)])
        assert 1e-4 < models.relative_error(latents(), plain) < 0.5


@settings(derandomize=True, max_examples=50)
@given(st.from_regex(r"[0-9]{1,3}x[0-9]{1,3}", fullmatch=True) | st.text(max_size=8))
def test_a_resolution_is_read_as_written_or_refused(text):
    try:
        shape = command._resolution(text)
    except argparse.ArgumentTypeError:
        return
    assert shape_name(shape) == "x".join(str(int(side)) for side in text.lower().split("x"))
    assert shape["width"] % 8 == shape["height"] % 8 == 0


def test_weights_are_built_in_their_dtype():
    pipe = architectures.pipeline("sdxl", torch.device("cpu"), torch.bfloat16, tiny=True)
    parts = [pipe.unet, pipe.vae, pipe.text_encoder, pipe.text_encoder_2, architectures.controlnet(pipe.unet)]
    assert {weight.dtype for part in parts for weight in part.parameters()} == {torch.bfloat16}
    assert torch.get_default_dtype() == torch.float32


def test_layers_add_up_to_the_arithmetic_that_pytorch_counts():
    from torch.utils.flop_counter import FlopCounterMode

    unet = models.unet().requires_grad_(False)
    arguments = architectures.step_arguments(unet, 2, seed=0)
    with FlopCounterMode(display=False) as counter:
        unet(**arguments)
    counted = counter.get_flop_counts()["Global"]
    expected = sum(counted[op] for op in (torch.ops.aten.convolution, torch.ops.aten.mm, torch.ops.aten.addmm))
    upsampler = 2 * (2 * 16 * 16) * 32 * (9 * 32)  # an op of its own
    found = layers.layers_of(unet, arguments)
    assert sum(layer.operations * count for layer, count in found.items()) == expected - upsampler


@pytest.mark.parametrize(("name", "millions"), [("sd15", 860), ("sdxl", 2567)])
def test_architectures_have_the_published_sizes(name, millions):
    unet = architectures.unet(name, torch.device("meta"), torch.float16)
    assert round(sum(parameter.numel() for parameter in unet.parameters()) / 1e6) == millions


@torch.no_grad()
def test_switching_adapters_leaves_the_unet_as_it_was():
    unet = od.oneflow_compile(models.unet())
    arguments = architectures.step_arguments(unet, 2, seed=0)
    before = unet(**arguments)[0]
    assert workloads._loras(unet, steps=1)["lora_switch_s"] > 0
    assert torch.equal(unet(**arguments)[0], before)
    assert unet.graph_stats().captures == ["first call"]


def test_a_missing_model_is_refused(tmp_path, capsys):
    assert main(["bench", "--model", str(tmp_path / "absent")]) == 1
    assert "absent" in capsys.readouterr().err
