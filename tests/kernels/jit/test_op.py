"""On a GPU or a Triton that we have not verified, a kernel that is wrong on purpose never reaches the caller."""

import contextlib
import weakref
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
import triton

from onediff_sd.errors import notice_once
from onediff_sd.kernels.jit import build, driver, gpu, launch
from onediff_sd.kernels.jit.language import Value, tl
from onediff_sd.kernels.jit.op import op
from tests.cli.common import python

HAS_KERNELS = gpu.has_kernels  # as it is before the fixtures patch it


@triton.JITFunction
def add_rows(x: Value, y: Value, out: Value) -> None:
    i = tl.arange(0, 128)
    tl.store(out + i, tl.load(x + i) + tl.load(y + i))


@op(torch.add)
def add(x, y):
    out = launch.empty(x.shape, x.dtype, x.device)
    launch.launch(add_rows, (1,), x=x, y=y, out=out)
    return out


@pytest.fixture
def broken(device, monkeypatch, tmp_path):
    """Makes the kernel subtract, where `rewritten` or `plain` says so. A CPU's driver and compiler are stand-ins."""
    faults = SimpleNamespace(rewritten=False, plain=False, launches=0)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(gpu, "is_verified", lambda device: False)
    monkeypatch.setattr(launch, "binaries", {})
    notice_once.cache_clear()
    real_lower = build.lower
    real_launch = driver.Launch

    def is_wrong(rewrite):
        return faults.rewritten if rewrite else faults.plain

    def lower(kernel, variant, rewrite):
        subtracting = SimpleNamespace(
            sub=lambda _, ptx: ptx.replace("add.f32", "sub.f32") if is_wrong(rewrite) else ptx
        )
        monkeypatch.setattr(build, "DEBUG_INFO", subtracting)
        return real_lower(kernel, variant, rewrite)

    def pretend_to_build(kernel, variant, rewrite):
        future = Future()
        future.set_result(driver.Binary("sub" if is_wrong(rewrite) else "add", b"", 4, 0, {}, {}))
        return future

    def counted(binary, grid, arguments, on):
        faults.launches += 1
        if on.type == "cuda":
            return real_launch(binary, grid, arguments, on)
        x, y, out = arguments.values()
        return SimpleNamespace(start=lambda: getattr(torch, binary.name)(x, y, out=out))

    monkeypatch.setattr(driver, "Launch", counted)
    if device.type == "cuda":
        monkeypatch.setattr(build, "lower", lower)
    else:
        monkeypatch.setattr(launch, "INTERPRETED", False)
        monkeypatch.setattr(build, "build", pretend_to_build)
        monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    return faults


@pytest.mark.parametrize(
    ("rewritten", "plain", "notice", "launches"),
    [(False, False, None, 1), (True, False, "without our rewrites", 1), (True, True, "slower ops", 0)],
)
def test_a_new_kernel_is_checked_once(broken, device, caplog, rewritten, plain, notice, launches):
    broken.rewritten, broken.plain = rewritten, plain
    x, y = torch.randn(2, 128, device=device)
    assert torch.equal(add(x, y), x + y)
    assert (notice in caplog.text) if notice else not caplog.text
    broken.launches = 0
    assert torch.equal(add(y, y), y + y)
    assert broken.launches == launches


def test_zeros_prove_nothing(broken, device):
    broken.rewritten = broken.plain = True
    x, y = torch.randn(2, 128, device=device)
    add(0 * x, 0 * y)
    assert torch.equal(add(x, y), x + y)


def test_a_kernel_that_cannot_be_built_gives_way_to_its_reference(broken, device, monkeypatch, caplog):
    monkeypatch.setattr(build, "build", None)
    x, y = torch.randn(2, 128, device=device)
    assert torch.equal(add(x, y), x + y)
    assert "add_rows cannot be built" in caplog.text


def test_rocm_gets_the_references_and_a_notice(monkeypatch, caplog):
    notice_once.cache_clear()
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert not HAS_KERNELS(torch.device("cuda"))
    assert "AMD GPU" in caplog.text


def test_without_triton_the_demo_runs_on_the_references(tmp_path):
    script = "import sys; sys.modules['triton'] = None; from onediff_sd import cli; sys.exit(cli.main(sys.argv[1:]))"
    flags = ["--model", "demo", "--device", "cpu", "--steps", 1, "--warmup", 0, "--save_graph", "--graph_dir", tmp_path]
    python("-c", script, "generate", *flags, "--saved_image", tmp_path / "a.png")
    assert (tmp_path / "a.png").exists()
    assert (tmp_path / "base_unet_compiled").exists()


def test_a_checked_op_frees_its_scratch_memory_as_it_goes():
    with launch.recording():
        scratch = weakref.ref(launch.empty((4,), torch.float32, torch.device("cpu")))
        assert scratch() is None
