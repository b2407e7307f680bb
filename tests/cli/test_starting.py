import atexit
import gc
import json
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import onediff_sd as od
from onediff_sd.cli import main, starting
from onediff_sd.generation.engine import Engine
from onediff_sd.pipeline import tensor_files
from onediff_sd.pipeline.packing import pack
from tests import models
from tests.cli.common import pixels
from tests.quant.common import calibration

PACKED = Path(__file__).parents[1] / "stored" / "files" / "packed"


@pytest.fixture
def readers(monkeypatch):
    """The threads that have read a file."""
    threads = []

    def read_runs(*args, real=tensor_files._read_runs):
        threads.append(threading.current_thread())
        return real(*args)

    monkeypatch.setattr(tensor_files, "_read_runs", read_runs)
    return threads


@pytest.fixture
def read_ahead(monkeypatch):
    """The addresses of the tensors that another thread has read, by their file's folder."""
    addresses = {}

    def read_runs(path, *args, real=tensor_files._read_runs):
        for run in real(path, *args):
            if threading.current_thread() is not threading.main_thread():
                addresses.setdefault(path.parent.name, set()).update(data.data_ptr() for _, data in run)
            yield run

    monkeypatch.setattr(tensor_files, "_read_runs", read_runs)
    return addresses


@pytest.fixture
def engines(monkeypatch):
    made = []

    def from_options(options, real=Engine.from_options):
        made.append(real(options))
        return made[-1]

    monkeypatch.setattr(Engine, "from_options", from_options)
    return made


def rewrite(path, change):
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path, {"format": "pt"})


def generate(model, image, *flags):
    settings = ["--steps=1", "--warmup=0", "--height=32", "--width=32", "--compile=false"]
    return main(["generate", f"--model={model}", f"--saved_image={image}", *settings, *flags])


def test_a_packed_model_is_read_once_and_beside_the_imports(readers, tmp_path, device, monkeypatch):
    assert generate(PACKED, tmp_path / "ahead.png", f"--device={device}") == 0
    (reader,) = set(readers)
    readers.clear()
    assert reader is not threading.current_thread()
    assert not reader.is_alive()
    assert gc.isenabled()
    assert gc.get_freeze_count() == 0

    monkeypatch.setattr(starting, "PACKED_FILES", ())
    assert generate(PACKED, tmp_path / "in_turn.png", f"--device={device}") == 0
    assert readers == [threading.current_thread()]
    assert (pixels(tmp_path / "ahead.png") == pixels(tmp_path / "in_turn.png")).all()


@pytest.mark.parametrize("prefix", ["", "text_model."])
def test_text_encoders_run_on_the_tensors_that_were_read_ahead(
    prefix, read_ahead, engines, tmp_path, device, monkeypatch
):
    model = tmp_path / "model"
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    pack(models.sdxl_pipeline().to(dtype=dtype), calibration(), model)
    rewrite(
        model / "text_encoder" / "model.safetensors",
        lambda stored: {prefix + name.removeprefix("text_model."): tensor for name, tensor in stored.items()},
    )
    assert generate(model, tmp_path / "ahead.png", f"--device={device}") == 0
    for part in ("text_encoder", "text_encoder_2"):
        encoder = getattr(engines[0].pipe, part)
        assert {weight.data_ptr() for weight in encoder.parameters()} == read_ahead[part]

    monkeypatch.setattr(starting, "PACKED_FILES", ())
    assert generate(model, tmp_path / "in_turn.png", f"--device={device}") == 0
    assert (pixels(tmp_path / "ahead.png") == pixels(tmp_path / "in_turn.png")).all()


def test_graphs_that_an_engine_saved_serve_the_command(read_ahead, engines, tmp_path, device):
    """It loads the text encoder in another way."""
    engine = od.Engine(PACKED, device=str(device), dtype="float32", graph_dir=tmp_path, save_graph=True)
    engine.generate("a star", steps=1, height=32, width=32)
    flags = [f"--device={device}", "--dtype=float32", "--compile=true", "--load_graph", f"--graph_dir={tmp_path}"]
    assert generate(PACKED, tmp_path / "a.png", *flags) == 0
    assert "text_encoder" in read_ahead
    assert engines[0].count_captures() == 0


@pytest.mark.parametrize(
    ("flag", "parts"),
    [
        ("--dtype=bfloat16", {"unet"}),
        ("--bits=16", set()),
        pytest.param("--offload", set(), marks=pytest.mark.gpu),
    ],
)
def test_nothing_is_read_ahead_that_would_take_more_memory(flag, parts, read_ahead, tmp_path):
    assert generate(PACKED, tmp_path / "a.png", flag) == 0
    assert read_ahead.keys() == parts


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_a_missing_or_damaged_text_encoder_is_told_as_usual(damage, tmp_path, capsys):
    model = shutil.copytree(PACKED, tmp_path / "model")
    damage(model / "text_encoder" / "model.safetensors")
    assert generate(model, tmp_path / "a.png", "--dtype=float32") == 1
    assert f"error: Cannot load the model {model}" in capsys.readouterr().err


def test_a_text_encoders_setting_of_the_wrong_type_is_named(tmp_path, capsys):
    model = shutil.copytree(PACKED, tmp_path / "model")
    config = model / "text_encoder" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_size": "32"}))
    assert generate(model, tmp_path / "a.png", "--dtype=float32") == 1
    assert "hidden_size" in capsys.readouterr().err


def test_a_text_encoder_with_a_spare_tensor_still_loads(tmp_path):
    model = shutil.copytree(PACKED, tmp_path / "model")
    rewrite(model / "text_encoder" / "model.safetensors", lambda stored: stored | {"spare": torch.ones(2)})
    assert generate(model, tmp_path / "spare.png", "--dtype=float32") == 0
    assert generate(PACKED, tmp_path / "exact.png", "--dtype=float32") == 0
    assert (pixels(tmp_path / "spare.png") == pixels(tmp_path / "exact.png")).all()


def test_a_program_that_calls_main_keeps_its_last_collection(tmp_path, monkeypatch):
    """Which is what flushes the files that it leaves open."""
    monkeypatch.setattr(atexit, "register", mock.Mock(wraps=atexit.register))
    assert generate(PACKED, tmp_path / "a.png") == 0
    assert mock.call(gc.freeze) not in atexit.register.call_args_list
    assert gc.get_freeze_count() == 0


def test_a_fault_that_the_other_thread_meets_is_told_as_usual(tmp_path, capsys):
    model = shutil.copytree(PACKED, tmp_path / "model")
    weights = next(model.glob("unet/*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-9])
    assert generate(model, tmp_path / "a.png") == 1
    assert "error: Cannot load the packed unet" in capsys.readouterr().err
    assert not tensor_files._read_ahead


@pytest.mark.parametrize("load", [starting._load_libraries, starting._load_kernels])
def test_loading_the_libraries_works_and_draws_no_random_numbers(load, device):
    """Nobody asks its thread for the result, so a fault in it would only make the start slower."""
    generators = torch.cuda if device.type == "cuda" else torch
    before = generators.get_rng_state()
    load(device)
    assert torch.equal(generators.get_rng_state(), before)


@pytest.mark.parametrize(("flags", "tries"), [([], 1), (["--device=cpu"], 0)])
def test_the_driver_starts_early_unless_the_cpu_is_chosen_and_may_be_absent(flags, tries, tmp_path, monkeypatch):
    absent = mock.Mock(side_effect=OSError)
    monkeypatch.setattr(starting, "_start_driver", absent)
    assert generate(PACKED, tmp_path / "a.png", *flags) == 0
    assert absent.call_count == tries


@pytest.mark.gpu
def test_starting_the_driver_works():
    starting._start_driver()


def test_a_single_image_is_decoded_without_a_cuda_graph_and_is_the_same(engines, tmp_path, device):
    for warmup in (0, 1):
        flags = [f"--device={device}", "--compile=true", f"--warmup={warmup}"]
        assert generate(PACKED, tmp_path / f"{warmup}.png", *flags) == 0
        pipe = engines[-1].pipe
        assert pipe.vae.decoder._compiled.compiler.options.use_graph == bool(warmup)
        assert pipe.unet._compiled.compiler.options.use_graph
    assert (pixels(tmp_path / "0.png") == pixels(tmp_path / "1.png")).all()


def test_a_path_that_the_system_refuses_is_one_message(tmp_path, capsys):
    name = "a" * 300
    assert generate(name, tmp_path / "a.png") == 1
    assert capsys.readouterr().err == f"error: Cannot use {name}: File name too long.\n"
