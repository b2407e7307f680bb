"""Resuming, with a stand-in for the model."""

import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from onediff_sd import OneDiffError, Request
from onediff_sd.batch.folder import claimed
from onediff_sd.batch.rows import Outcome, Row
from onediff_sd.generation import fingerprints
from onediff_sd.pipeline.models import DEMO
from tests.batch.common import images, manifest
from tests.cli.common import ROOT

ROWS = [Row(number, number, Request(f"prompt {number}", seed=number, width=8)) for number in (1, 2, 3)]
# Killed at its Nth call into the operating system's files. One process forks for each N.
KILLED = """
import itertools, os, signal, sys
from pathlib import Path
from onediff_sd import Request
from onediff_sd.batch.folder import claimed
from onediff_sd.batch.rows import Outcome, Row

for moment in itertools.count():
    if (child := os.fork()) == 0:
        calls = itertools.count()
        def kill(frame, event, function):
            if event == "c_return" and function.__name__ in ("open", "fsync", "replace") and next(calls) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.setprofile(kill)
        with claimed(Path(f"killed/{moment}")) as folder:
            folder.begin({}, ROWS)
            for row in ROWS:
                folder.add(Outcome(row.number, row.request.prompt.encode()))
            folder.write_manifest()
        os._exit(0)
    if (status := os.waitpid(child, 0)[1]) != signal.SIGKILL:
        sys.exit(os.waitstatus_to_exitcode(status))
"""


def changed(row, **fields):
    return row._replace(request=dataclasses.replace(row.request, **fields))


def finish(rows=ROWS, settings=None, path=Path("out")):
    with claimed(path) as folder:
        folder.begin(settings or {}, rows)
        for row in rows:
            if row.number not in folder.finished:
                folder.add(Outcome(row.number, row.request.prompt.encode()))
        folder.write_manifest()


def test_killed_at_any_moment_it_finishes_the_rest():
    script = KILLED.replace("ROWS", repr(ROWS))
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    finish()
    whole = {path.name: path.read_bytes() for path in Path("out").iterdir()}
    counts = set()
    for folder in Path("killed").iterdir():
        before = images(folder)
        counts.add(len(before))
        finish(path=folder)
        assert images(folder).items() >= before.items()
        assert {path.name: path.read_bytes() for path in folder.iterdir()} == whole
    assert counts == {0, 1, 2, 3}


def test_a_deleted_image_and_a_torn_manifest_are_made_again():
    finish()
    lines = manifest()
    Path("out/000002.png").unlink()
    Path("out/manifest.jsonl").write_text('{"row": 1, "li')
    finish()
    assert (manifest(), Path("out/000002.png").read_text()) == (lines, "prompt 2")


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (ROWS[:2], "no longer a prompt for out/000003.png"),
        ([ROWS[0], changed(ROWS[1], prompt="new"), ROWS[2]], "line 2, was generated with prompt 'prompt 2', not 'new'"),
        ([changed(row, width=16) for row in ROWS], "width 8, not 16"),
    ],
)
def test_the_row_of_a_finished_image_cannot_change(rows, cause):
    finish()
    with pytest.raises(OneDiffError, match=cause):
        finish(rows)
    finish()


def test_settings_may_change_until_there_is_an_image():
    finish([], {"bits": 8})
    finish(ROWS, {"bits": 16})
    with pytest.raises(OneDiffError, match="bits 16, not 8"):
        finish(ROWS, {"bits": 8})


@pytest.mark.parametrize("name", ["manifest.jsonl", "000001.png"])
def test_someone_elses_files_are_neither_replaced_nor_counted(name):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    with pytest.raises(OneDiffError, match=f"{name} that no batch wrote"):
        finish()
    assert [(path.name, path.read_text()) for path in Path("out").iterdir()] == [(name, "mine")]


@pytest.mark.parametrize("contents", ["", "[]", '{"settings": {}, "rows": []}'])
def test_a_damaged_record_is_refused(contents):
    finish()
    Path("out/.batch.json").write_text(contents)
    with pytest.raises(OneDiffError, match="damaged"):
        finish()


def test_a_record_of_a_later_release_is_refused():
    finish()
    Path("out/.batch.json").write_text('{"version": 3}')
    with pytest.raises(OneDiffError, match="later release"):
        finish()


def test_two_jobs_cannot_share_a_folder():
    with claimed(Path("out")), pytest.raises(OneDiffError, match="Another batch"):
        finish()


def test_a_fingerprint_follows_every_byte_of_a_long_file_and_not_its_name():
    contents = bytearray(2 * fingerprints.BLOCK + 5)
    Path("a").write_bytes(contents)
    seen = {fingerprints.of_files([Path("a")]), fingerprints.of_files([Path(shutil.copy("a", "b"))])}
    assert len(seen) == 1
    for place in (0, 1_234_567, fingerprints.BLOCK, -1):
        contents[place] = 1
        Path("b").write_bytes(contents)
        seen.add(fingerprints.of_files([Path("b")]))
    assert len(seen) == 5


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("unet/diffusion_pytorch_model.fp16.safetensors", True),
        ("unet/diffusion_pytorch_model.fp16.bin", True),
        ("tokenizer/merges.txt", True),
        ("unet/diffusion_pytorch_model.bin", False),
        ("unet/model.onnx_data", False),
        ("README.md", False),
    ],
)
def test_a_models_fingerprint_covers_the_files_that_diffusers_may_load(name, counts):
    shutil.copytree(DEMO, "model")
    Path("model", name).write_text("new")
    assert (fingerprints.of_model("model") != fingerprints.of_model("demo")) == counts
