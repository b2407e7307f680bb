import subprocess
import sys
from pathlib import Path

import pytest

from onediff_sd.utils.files import write_atomically
from onediff_sd.utils.partials import partial_path, publish, remove_leftovers, staged_folder
from tests.cli.common import ROOT

WRITER = """
import os, shutil, sys
from pathlib import Path
from onediff_sd.utils.files import write_atomically
from onediff_sd.utils.partials import publish, staged_folder

def stop(*args):
    print(flush=True)
    sys.stdin.readline()

def stopping(function, when=lambda *args: True):
    return lambda *args: (when(*args) and stop(), function(*args))[1]

folder, moment = Path(sys.argv[1]), sys.argv[2]
if moment == "file":
    os.fsync = stopping(os.fsync)
    write_atomically(folder / "file", b"new")
    sys.exit()
if moment == "between renames":
    Path.rename = stopping(Path.rename, lambda source, target: source.name == "new")
if moment == "after renames":
    shutil.rmtree = stopping(shutil.rmtree)
with staged_folder(folder) as staged:
    (staged / "weights").write_text("new")
    if moment == "writing":
        stop()
    publish(staged, folder / "model", replace=True)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/weights").write_text("old")
    return tmp_path


def stopped_writer(folder, moment):
    """Another process, which goes on when its input is closed."""
    command = [sys.executable, "-c", WRITER, folder, moment]
    writer = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert writer.stdout.readline()
    return writer


def kill_a_writer(folder, moment):
    with stopped_writer(folder, moment) as writer:
        writer.kill()
    assert list(folder.glob(".*.partial"))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("moment", "weights"),
    [("file", "old"), ("writing", "old"), ("between renames", "old"), ("after renames", "new")],
)
def test_a_later_write_removes_what_a_killed_one_left_and_loses_no_model(folder, moment, weights):
    kill_a_writer(folder, moment)
    write_atomically(folder / "later", b"")
    assert names(folder) == ["later", "model"]
    assert (folder / "model/weights").read_text() == weights


@pytest.mark.parametrize(
    ("moment", "written"), [("file", "file"), ("writing", "model/weights"), ("between renames", "model/weights")]
)
def test_a_live_writer_is_left_alone(folder, moment, written):
    with stopped_writer(folder, moment) as writer:
        remove_leftovers(folder)
    assert writer.returncode == 0
    assert (folder / written).read_text() == "new"
    assert not list(folder.glob(".*"))


def test_a_writer_in_this_process_is_left_alone(tmp_path):
    with partial_path(tmp_path) as partial:
        partial.touch()
        remove_leftovers(tmp_path)
        assert partial.exists()


def test_the_old_model_is_kept_if_its_place_was_taken(folder):
    kill_a_writer(folder, "between renames")
    (folder / "model").mkdir()
    (folder / "model/notes").write_text("mine")
    remove_leftovers(folder)
    assert names(folder / "model") == ["notes"]
    assert [path.read_text() for path in folder.glob(".*/old/model/weights")] == ["old"]


def test_an_interruption_between_the_renames_puts_the_old_model_back(folder, monkeypatch):
    rename = Path.rename

    def interrupted(source, target):
        if source.name == "new":
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt), staged_folder(folder) as staged:
        publish(staged, folder / "model", replace=True)
    assert names(folder) == ["model"]
    assert (folder / "model/weights").read_text() == "old"


def test_only_our_own_leftovers_are_removed(tmp_path):
    kept = [".mine.partial", "download.partial"]
    for name in (*kept, f".{'a' * 32}.partial.lock", f".{'b' * 32}.partial"):
        (tmp_path / name).touch()
    remove_leftovers(tmp_path)
    assert names(tmp_path) == sorted(kept)
