import atexit
import gc
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

from onediff_sd.cli import main, starting
from onediff_sd.pipeline import tensor_files
from tests.cli.common import pixels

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


def generate(model, image, *flags):
    settings = ["--steps=1", "--warmup=0", "--height=32", "--width=32", "--compile=false"]
    return main(["generate", f"--model={model}", f"--saved_image={image}", *settings, *flags])


def test_a_packed_model_is_read_once_and_beside_the_imports(readers, tmp_path, device, monkeypatch):
    assert generate(PACKED, tmp_path / "ahead.png", f"--device={device}") == 0
    (reader,) = readers
    assert reader is not threading.current_thread()
    assert not reader.is_alive()
    assert gc.isenabled()
    assert gc.get_freeze_count() == 0

    monkeypatch.setattr(starting, "PACKED_FILES", ())
    assert generate(PACKED, tmp_path / "in_turn.png", f"--device={device}") == 0
    assert readers[1:] == [threading.current_thread()]
    assert (pixels(tmp_path / "ahead.png") == pixels(tmp_path / "in_turn.png")).all()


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


def test_loading_the_libraries_works_and_draws_no_random_numbers(device):
    """Nobody asks its thread for the result, so a fault in it would only make the start slower."""
    generators = torch.cuda if device.type == "cuda" else torch
    before = generators.get_rng_state()
    starting._load_libraries(device)
    assert torch.equal(generators.get_rng_state(), before)


def test_a_path_that_the_system_refuses_is_one_message(tmp_path, capsys):
    name = "a" * 300
    assert generate(name, tmp_path / "a.png") == 1
    assert capsys.readouterr().err == f"error: Cannot use {name}: File name too long.\n"
