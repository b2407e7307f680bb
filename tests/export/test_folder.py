import errno
import shutil
import sys

import onnx_ir as ir
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import onediff_sd as od
from onediff_sd import OneDiffError
from onediff_sd.cli import main
from onediff_sd.export import folder
from tests import models
from tests.export.common import session, write_module
from tests.models import relative_error
from tests.single_files import original_layout


def test_large_weights_go_beside_the_graph_and_move_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "INLINE_BYTES", 10_000)
    write_module(layer := nn.Linear(100, 100), tmp_path / "a", ("batch_size", 100), ("batch_size", 100))
    moved = shutil.move(tmp_path / "a", tmp_path / "b")
    assert (moved / "model.onnx").stat().st_size < 10_000 < (moved / "model.onnx_data").stat().st_size
    x = torch.randn(3, 100)
    assert relative_error(session(moved)(x=x)["y"], layer(x)) < 1e-5


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), OneDiffError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_export_leaves_nothing(tmp_path, monkeypatch, failure, raised):
    def save(model, path, **options):
        path.write_bytes(b"half")
        raise failure

    monkeypatch.setattr(ir, "save", save)
    with pytest.raises(raised):
        folder.export(models.sd_pipeline(), tmp_path / "new" / "out", ["hidden_states.0"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--output", "full"], "full is not empty"),
        (["--output", "full/mine.txt"], "Cannot write"),
        (["--output", "full/mine.txt/out"], "Cannot write"),
        (["--output", "out", "--bits", "16", "--format", "fp8"], "cannot go with 16 bits"),
        (["--output", "out", "--calibration", "none.txt"], "Cannot read the calibration file"),
        (["--output", "out", "--model", "./none"], "There is no model"),
        (["--output", "out", "--config", "demo"], "demo has its own configs"),
        (["--output", "out", "--text_outputs", "logits"], "No text encoder has"),
    ],
)
def test_bad_flags_are_refused_and_change_nothing(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "full").mkdir()
    (tmp_path / "full/mine.txt").write_text("mine")
    assert main(["export", "--model", "demo", *flags]) == 1
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["full", "mine.txt"]
    assert (tmp_path / "full/mine.txt").read_text() == "mine"


def test_a_checkpoint_is_exported_offline_with_a_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(folder, "write_part", lambda *_: None)  # test_demo.py traces these models
    save_file(original_layout(od.load_pipeline("demo", bits=16, device="cpu")), "one.safetensors")
    assert main(["export", "--model", "one.safetensors", "--config", "demo", "--bits", "16", "--output", "out"]) == 0
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert tmp_path / "out/unet/config.json" in files
    assert [path for path in files if bytes(models.DEMO) in path.read_bytes()] == []


def test_the_working_directory_is_not_replaced(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["export", "--model", "demo", "--output", "."]) == 1
    assert "is the working directory" in capsys.readouterr().err


def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert main(["export", "--model", "demo", "--output", str(tmp_path / "out")]) == 1
    assert 'pip install ".[onnx]"' in capsys.readouterr().err
