import re
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils import cpp_extension

import onediff_sd as od
from onediff_sd.backends.oneflow import OneFlow
from onediff_sd.cli import inspection
from onediff_sd.compiler import graph_file
from onediff_sd.kernels.jit import gpu
from tests.cli.common import ROOT, python


@pytest.fixture
def inspect(command):
    """What the command prints, by label."""

    def run(*path):
        done = command("inspect", *path)
        assert done.returncode == 0, done.stderr
        rows = re.findall(r"^(\S.*?)  +(.*(?:\n .*)*)", done.stdout, re.MULTILINE)
        return {label: re.sub(r"\n +", "\n", text) for label, text in rows}

    return run


@torch.no_grad()
def save_graph(device="cpu"):
    layer = od.oneflow_compile(torch.nn.Linear(64, 32).to(device, torch.float16))
    for rows in (3, 5):
        layer(torch.ones(rows, 64, device=device, dtype=torch.float16))
    layer.save_graph("graph")


def test_a_graph_file(inspect, device):
    save_graph(device)
    shown = inspect("graph")
    assert shown["module"] == "torch.nn.modules.linear.Linear"
    assert "2,080 values in 2 tensors" in shown["weights"]
    assert shown["torch"] == torch.__version__
    assert f"input: torch.float16[2 axes] on {device.type}" in shown["graph 1"]
    assert shown["graph 1 ran at"] == "input [3, 64]\ninput [5, 64]"
    assert (f"for sm_{gpu.gpu_of(device).capability}" if device.type == "cuda" else "none") in shown["kernels"]


def test_a_graph_file_from_elsewhere(inspect):
    save_graph()
    kernels = [[["linear", 86, warps, 1, None, []], {}] for warps in (4, 8)]
    graph_file.write(
        "graph", graph_file.read("graph") | {"torch": "2.1.0", "built": {"kernels": kernels, "toolchain": "Triton 1"}}
    )
    shown = inspect("graph")
    assert re.fullmatch(r"2\.1\.0; here it is .* rebuilds its graphs", shown["torch"])
    assert shown["kernels"] == "2 for sm_86 (Triton 1)"
    Path("graph").write_bytes(re.sub(rb"\d+", b"999", Path("graph").read_bytes(), count=1))
    assert "another release's format" in inspect("graph")["kind"]


def test_a_calibration_file(inspect):
    Path("file").write_text("a.conv 0.25 0 0.5,0.125 1,2,4\na.fc 0.5 0 1\nb 0.5 -3 1,2 1,1\n")
    assert inspect("file") == {
        "kind": "calibration file",
        "8-bit layers": "3, with 5 output channels",
        "SmoothQuant": "in 2 of 3 layers",
        "by part": "2 in a, 1 in b",
    }


def test_describing_a_file_does_not_import_torch():
    save_graph()
    done = python("-X", "importtime", "-m", "onediff_sd", "inspect", "graph")
    assert "Linear" in done.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file"),
        (Path.mkdir, "Is a directory"),
        (Path.touch, "is empty"),
        (lambda path: path.write_bytes(b"\x89PNG\r\n"), "neither a graph file nor"),
        (lambda path: path.write_text("a 0 0 1\nb 0 0 nan\n"), "line 2"),
        (lambda path: path.write_text(f"onediff_sd graph 1\n{'0' * 64}\ncut short"), "checksum"),
        (lambda path: graph_file.write(path, {"captures": 1}), "is damaged"),
    ],
)
def test_any_other_file_is_one_error(command, make, cause):
    make(Path("file"))
    done = command("inspect", "file")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("error: ")
    assert cause in done.stderr


def test_this_machine(inspect):
    shown = inspect()
    assert shown["diffusers"] == metadata.version("diffusers")
    assert shown["extra lora"] == f"yes (peft {metadata.version('peft')})"
    assert shown["backend fused"] == shown["format int8"] == "yes"
    assert (shown["CUDA graphs"] == "yes") == torch.cuda.is_available()


@pytest.mark.parametrize(("cuda", "why"), [(None, "built without CUDA"), ("13.0", "no NVIDIA GPU or driver")])
def test_a_machine_without_a_gpu_is_told_why(inspect, monkeypatch, cuda, why):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    shown = inspect()
    assert why in shown["GPU"]
    assert shown["fused kernels"].startswith("no: ")


def test_each_gpu_is_judged_on_its_own(inspect, monkeypatch):
    gpus = [
        SimpleNamespace(name=name, major=major, minor=minor, total_memory=size << 30, multi_processor_count=1)
        for name, major, minor, size in [("H100", 9, 0, 80), ("T4", 7, 5, 16)]
    ]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpus[device.index])
    monkeypatch.setattr(gpu, "gpu_of", gpu.gpu_of.__wrapped__)  # its cache is for real GPUs
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (gpus[device.index].major, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: gpus[device.index].name)
    monkeypatch.setattr(OneFlow, "__init__", lambda *_: None)  # as if it were installed
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)
    monkeypatch.setattr(inspection, "DRIVER", Path("version"))
    Path("version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.65.06  Sun Jul 27\ngcc 12.2.0 \n")
    shown = inspect()
    assert shown["NVIDIA driver"] == "580.65.06"
    assert "no code for the H100" in shown["backend oneflow"]
    assert shown["backend inductor"].startswith("no: ")
    assert (shown["cuda:0"], shown["cuda:1"]) == ("H100, sm_90, 80 GiB", "T4, sm_75, 16 GiB")
    assert shown["fused kernels on cuda:0"].startswith("yes")
    assert "Ampere" in shown["fused kernels on cuda:1"]


def test_a_missing_package_says_what_to_install(inspect, monkeypatch):
    def version(package):
        raise metadata.PackageNotFoundError(package)

    monkeypatch.setattr(inspection, "metadata", SimpleNamespace(**vars(metadata) | {"version": version}))
    shown = inspect()
    assert shown["triton"] == "not installed"
    extras = re.findall(r"^(\w+) = \[", (ROOT / "pyproject.toml").read_text().split("optional-dependencies]")[1], re.M)
    for name in inspection.EXTRAS:
        assert name in extras
        assert f'pip install ".[{name}]"' in shown[f"extra {name}"]


def test_inductor_without_a_compiler_is_told_why(inspect):
    with torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")}):
        assert re.match(r"no: .*C\+\+ compiler", inspect()["backend inductor"])
