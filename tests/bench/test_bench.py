import json

import pytest
import torch

import onediff_sd as od
from onediff_sd.bench import architectures, contenders, layers, workloads
from onediff_sd.bench.plan import NEED_A_GPU, PEER, Plan
from onediff_sd.bench.tables import tables
from onediff_sd.cli import main
from tests import models


def test_figures_of_the_demo(tmp_path, monkeypatch):
    for cache in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.setenv(cache, str(tmp_path))  # so that they are put back
    plan = Plan(("demo",), ("eager", "8-bit", "8-bit, loaded"), extras=("picture",), steps=1)
    results = {name: contenders.figures(name, "demo", plan, tmp_path) for name in plan.contenders}
    assert results["eager"]["error"] == 0
    assert 0.001 < results["8-bit"]["error"] == results["8-bit, loaded"]["error"] < 0.05
    assert results["8-bit, loaded"]["load_s"] < results["8-bit"]["start_s"]
    assert json.loads(json.dumps(results))["8-bit"]["picture_ms"] > results["8-bit"]["step_ms"]


@pytest.mark.gpu
def test_the_extras_that_need_a_gpu(tmp_path, monkeypatch):
    for cache in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.setenv(cache, str(tmp_path))
    plan = Plan(("demo",), ("eager", "8-bit"), extras=NEED_A_GPU, steps=1)
    results = {name: contenders.figures(name, "demo", plan, tmp_path) for name in plan.contenders}
    figures = results["8-bit"]
    assert "failed" not in figures
    assert all(milliseconds > 0 for milliseconds in figures["kernels"].values())
    assert {op["int8"] for op in figures["ops"]} == {True, False}
    assert all(0 < op["of_peak"] < 1 for op in figures["ops"])
    assert figures["workloads"]["captures"] == 1
    assert len(list(tables("demo", results))) == 4


def test_an_extra_that_fails_leaves_the_other_figures(tmp_path, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setitem(contenders.EXTRAS, "picture", (("eager",), too_large))
    plan = Plan(("demo",), ("eager",), extras=("picture", "batch"), steps=1)
    with torch.no_grad():
        figures = contenders._measure("eager", models.sd_pipeline(), plan, contenders.Shared(tmp_path))
    assert figures["failed"] == "picture: no room"
    assert figures["batch_ms"] > 0


def test_a_peer_that_cannot_compile_leaves_the_other_figures(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    output, skipped = tmp_path / "figures.json", ["16-bit", "run-time", "loaded", "fp8"]
    assert main(["bench", "--model", "demo", "--steps", "1", "--skip", *skipped, "--output", str(output)]) == 1
    out, err = capsys.readouterr()
    results = json.loads(output.read_bytes())["results"]["demo"]
    assert f"{results['8-bit']['step_ms']:.2f} ms" in out
    assert "No working C++ compiler" in results[PEER]["failed"]
    assert "Traceback" not in err


def test_the_peer_is_prepared_as_its_users_would(monkeypatch, tmp_path):
    modes, pipe = [], models.sdxl_pipeline().to(torch.float16)
    monkeypatch.setattr(torch, "compile", lambda module, mode, **_: modes.append(mode) or module)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # so that it is put back
    contenders._prepare(PEER, pipe, contenders.Shared(tmp_path))
    assert modes == ["reduce-overhead"] * 2
    assert pipe.unet.mid_block.attentions[0].transformer_blocks[0].attn1.fused_projections
    assert pipe.unet.conv_in.weight.is_contiguous(memory_format=torch.channels_last)
    assert pipe("a star", height=32, width=32, num_inference_steps=1, output_type="pt").images.dtype == torch.bfloat16


def test_times_are_shown_as_ratios_to_the_peer():
    (table,) = tables("sd15", {PEER: {"step_ms": 6.0, "error": 0.002}, "8-bit": {"step_ms": 4.0, "error": 0.03}})
    assert table.splitlines()[-1].split() == ["|", "8-bit", "|", "4.00", "ms", "(1.50\u00d7)", "|", "0.0300", "|"]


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
