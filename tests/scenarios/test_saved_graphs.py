"""Saving and loading graphs when things go wrong, and taking them elsewhere."""

import shutil
import signal
import subprocess
import sys

import peft
import pytest
import torch

import onediff_sd as od
from onediff_sd.compiler import graph_file
from onediff_sd.kernels.jit import launch
from tests import models
from tests.cli.common import ROOT
from tests.compiler.common import backend_of
from tests.scenarios.twins import DTYPES, Twins, captures_of, generate, graphs, notices, pipeline, step

CPU = torch.device("cpu")
GPU = torch.device("cuda")


def saved(device):
    return graphs(models.sd_pipeline, device, DTYPES[device.type])


def uncaptured(device, bits, build=models.sd_pipeline):
    twins = Twins(device, bits, build)
    od.compile_pipe(twins.tested)
    return twins


def test_saving_before_any_run(tmp_path):
    pipe = od.compile_pipe(pipeline(models.sd_pipeline, CPU))
    with pytest.raises(od.OneDiffError, match="has run yet"):
        od.save_pipe(pipe, tmp_path)
    with pytest.raises(od.GraphFileError, match="has not run yet"):
        pipe.unet.save_graph(tmp_path / "unet")
    assert not list(tmp_path.iterdir())


def test_a_missing_truncated_or_foreign_file_does_no_harm(twins, tmp_path):
    folder = saved(twins.device)
    (tmp_path / "truncated").write_bytes((folder / "unet").read_bytes()[:-100])
    torch.save({}, tmp_path / "pickled")
    causes = {
        tmp_path / "missing": "No such file",
        tmp_path / "truncated": "is damaged",
        tmp_path / "pickled": "not a graph file",
        folder / "vae.decoder": "another model: the class changed",
        graphs(models.sdxl_pipeline, twins.device, twins.dtype) / "unet": "another model",
    }
    for path, cause in causes.items():
        with pytest.raises(od.GraphFileError, match=cause):
            twins.tested.unet.load_graph(path)
    twins.check()


def test_what_users_add_leaves_it_the_same_model(tmp_path):
    pipe = Twins(CPU, 16).compile().tested
    pipe.load_textual_inversion({"<new>": torch.ones(32)})
    pipe.load_ip_adapter(models.ip_adapter(pipe.unet), "", "", image_encoder_folder=None)
    pipe.unet.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q"], use_dora=True))
    od.load_pipe(pipe, saved(CPU))
    od.save_pipe(pipe, tmp_path)
    bare = uncaptured(CPU, 16)
    od.load_pipe(bare.tested, tmp_path)
    bare.check()


@pytest.mark.gpu
def test_loading_into_an_offloaded_pipeline():
    twins = uncaptured(GPU, 16)
    twins.tested.enable_model_cpu_offload()
    with notices() as given:
        od.load_pipe(twins.tested, saved(GPU))
    assert not given
    assert backend_of(twins.tested.unet).built
    twins.check()


def test_a_fine_tune_generates_with_its_own_weights(device, bits):
    twins = Twins(device, bits)
    twins.check(fresh=False)
    state = models.fine_tuned(twins.plain.unet)
    twins.change(lambda pipe: pipe.unet.load_state_dict(state))
    twins.compile().follow()


def test_sdxl_whose_vae_is_upcast_on_the_fly(device, bits, tmp_path):
    first, second = (Twins(device, bits, models.sdxl_pipeline, torch.float16) for _ in range(2))
    image = first.compile().check()
    assert first.tested.vae.dtype == torch.float16
    od.save_pipe(first.tested, tmp_path)
    od.load_pipe(od.compile_pipe(second.tested), tmp_path)
    for _ in range(2):
        assert torch.equal(second.check(fresh=False), image)


def test_loading_from_a_read_only_folder(device, bits, tmp_path):
    folder = shutil.copytree(saved(device), tmp_path / "graphs")
    twins = uncaptured(device, bits)
    paths = [folder, *folder.iterdir()]
    for path in paths:
        path.chmod(0o555)
    times = [path.stat().st_mtime_ns for path in paths]  # root may write there all the same
    od.load_pipe(twins.tested, folder)
    twins.check()
    assert [path.stat().st_mtime_ns for path in paths] == times
    folder.chmod(0o755)


def saver(path, code):
    """A process that runs `code`, in which `save()` writes the graph file again."""
    start = "import os, sys; from onediff_sd.compiler.graph_file import read, write; contents = read(sys.argv[1])"
    script = f"{start}\nsave = lambda: write(sys.argv[1], contents | {{'writer': os.getpid()}})\n{code}"
    return subprocess.Popen([sys.executable, "-c", script, path], cwd=ROOT)


def test_a_process_killed_while_saving_leaves_the_good_file(tmp_path):
    good = (saved(CPU) / "unet").read_bytes()
    (tmp_path / "unet").write_bytes(good)
    limit = "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    code = f"import resource, signal; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); {limit}; save()"
    assert saver(tmp_path / "unet", code).wait() == -signal.SIGXFSZ
    assert (tmp_path / "unet").read_bytes() == good


def test_a_file_that_two_processes_save_is_always_whole(tmp_path):
    path = shutil.copy(saved(CPU) / "unet", tmp_path)
    captures = graph_file.read(path)["captures"]
    savers = [saver(path, "for _ in range(30): save()") for _ in range(2)]
    while any(process.poll() is None for process in savers):
        assert graph_file.read(path)["captures"] == captures
    assert [process.returncode for process in savers] == [0, 0]
    assert graph_file.read(path)["writer"] in [process.pid for process in savers]
    assert [file.name for file in tmp_path.iterdir()] == ["unet"]


def test_a_seed_repeats_and_the_users_generator_is_left_alone(device, bits, tmp_path):
    first, second = (pipeline(models.sd_pipeline, device, bits) for _ in range(2))
    for pipe in (first, second):
        pipe.load_lora_weights(models.lora(pipe.unet, ("to_q", "conv1")))
    torch.manual_seed(1)
    expected = torch.rand(8, device=device), torch.rand(8)
    torch.manual_seed(1)
    image = generate(od.compile_pipe(first))
    assert not torch.equal(generate(first, seed=1), image)
    assert torch.equal(generate(first), image)
    od.save_pipe(first, tmp_path)
    od.load_pipe(od.compile_pipe(second), tmp_path)
    assert torch.equal(generate(second), image)
    assert captures_of(second) == []
    assert all(map(torch.equal, (torch.rand(8, device=device), torch.rand(8)), expected))


def load_edited(twins, path, edit):
    """The notices of loading the UNet's graph file after `edit(contents)`."""
    contents = graph_file.read(saved(twins.device) / "unet")
    edit(contents)
    graph_file.write(path, contents)
    with notices() as given:
        twins.tested.unet.load_graph(path)
    return "\n".join(given)


def test_a_file_from_another_pytorch_is_rebuilt(device, bits, tmp_path):
    twins = uncaptured(device, bits)
    given = load_edited(twins, tmp_path / "unet", lambda contents: contents.update(torch="2.1.0"))
    assert "PyTorch 2.1.0" in given
    assert "rebuilt" in given
    twins.check(step, captures=1)
    assert captures_of(twins.tested) == ["first call"]


def for_another_gpu(contents):
    for variant, binary in contents["built"]["kernels"]:
        variant[1], binary["cubin"] = 75, "AAAA"


def from_another_toolchain(contents):
    contents["built"]["toolchain"] = "Triton 1.0"
    for _, binary in contents["built"]["kernels"]:
        binary["cubin"] = "AAAA"


@pytest.mark.gpu
@pytest.mark.parametrize(("edit", "named"), [(for_another_gpu, "sm_75"), (from_another_toolchain, "Triton 1.0")])
def test_foreign_kernels_are_rebuilt_and_the_graphs_kept(bits, edit, named, tmp_path, monkeypatch):
    saved(GPU)
    monkeypatch.setattr(launch, "binaries", {})  # as in a new process
    twins = uncaptured(GPU, bits)
    given = load_edited(twins, tmp_path / "unet", edit)
    assert named in given
    assert "rebuilt" in given
    twins.check(step)


@pytest.mark.gpu
def test_a_file_from_a_cpu_is_rebuilt(bits):
    twins = uncaptured(GPU, bits)
    path = saved(CPU) / "unet"
    with notices() as given:
        twins.tested.unet.load_graph(path)
    assert "rebuilt" in "\n".join(given)
    twins.check(step, captures=1)
