"""The manual's Python examples run, its command lines parse, its links resolve, and its references are whole."""

import argparse
import dataclasses
import re
import shlex
import shutil
import sys
import types
from pathlib import Path

import diffusers
import pytest
import torch
from safetensors.torch import save_file

import onediff_sd as od
from onediff_sd import backends, cli
from onediff_sd.batch import plan
from onediff_sd.bench.transformer_architectures import transformer
from onediff_sd.compiler import graph_file
from onediff_sd.errors import notice_once
from onediff_sd.kernels import tile_file
from onediff_sd.pipeline import packing
from onediff_sd.pipeline.models import DEMO
from tests import models

ROOT = Path(__file__).resolve().parents[1]
PATTERNS = ("README.md", "CHANGELOG.md", "calibration/README.md", "graphs/README.md", "docs/*.md")
PAGES = [str(path.relative_to(ROOT)) for pattern in PATTERNS for path in sorted(ROOT.glob(pattern))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
SHARED_FLAGS = ("The model", "The image", "Compiling")  # sections of commands.md


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    """Each block's first line number, and its code."""
    text = read(page)
    return [(text.count("\n", 0, m.start(2)) + 1, m[2]) for m in FENCE.finditer(text) if m[1] == language]


def run_examples(page, names):
    for line, code in blocks(page, "python"):
        exec(compile("\n" * (line - 1) + code, ROOT / page, "exec"), names)  # a traceback shows the page's line


def a_model_folder():
    shutil.copytree(DEMO, "model")


def two_adapters():
    unet = diffusers.UNet2DConditionModel.from_pretrained(DEMO / "unet")
    for seed, name in enumerate("ab"):
        save_file(models.lora(unet, ("attn2.to_q", "conv2"), seed=seed), f"{name}.safetensors")


def a_trainer():
    """A small Flux stands in for a published one."""
    flux = transformer("flux", tiny=True, depth=2)
    parser = argparse.ArgumentParser()
    parser.add_argument("--blocks_to_swap", type=int, default=0)
    return {"pipe": types.SimpleNamespace(transformer=flux), "transformer": flux, "parser": parser}


# What a page leaves to its reader. Each writes files, or returns names.
GIVEN = {
    "docs/generating.md": two_adapters,
    "docs/onediff.md": a_model_folder,
    "docs/transformers.md": a_trainer,
}


@pytest.fixture
def two_steps(monkeypatch):
    """However many an example asks of the demo's scheduler. It is the one change made to them, for speed."""
    scheduler = diffusers.EulerDiscreteScheduler
    set_timesteps = scheduler.set_timesteps
    monkeypatch.setattr(scheduler, "set_timesteps", lambda self, _, device=None: set_timesteps(self, 2, device))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_examples_run_compiled(page, two_steps, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", "--compile"])
    notice_once.cache_clear()
    run_examples(page, GIVEN.get(page, dict)() or {})
    assert "uncompiled" not in caplog.text


def test_the_example_of_a_backend_is_one(monkeypatch):
    plain = types.ModuleType(f"{backends.__name__}.plain")
    run_examples("docs/architecture.md", vars(plain))
    monkeypatch.setitem(sys.modules, plain.__name__, plain)
    monkeypatch.setitem(backends.BACKENDS, "plain", "Plain")
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Flatten())
    x = torch.randn(2, 3, 9, 7)
    with torch.no_grad():
        torch.testing.assert_close(od.oneflow_compile(net, backend="plain")(x), net(x))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")])
def test_the_command_lines_parse(page):
    script = "".join(code for _, code in blocks(page, "sh")).replace("\\\n", " ")
    script = script.replace("scripts/text_to_image_sd_enterprise.py", "onediff-sd generate")
    for line in re.findall(r"\bonediff-sd (\w.*)", script):
        assert cli._parser().parse_args(shlex.split(line, comments=True)).run


def anchor_of(heading):
    """As GitHub names it."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def anchors(path):
    return set(map(anchor_of, re.findall(r"^#+ (.+)", FENCE.sub("", read(path)), re.M)))


@pytest.mark.parametrize("page", PAGES)
def test_the_links_resolve(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", read(page)))
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    table = read("README.md").partition("## Documentation")[2]
    assert [page for page in PAGES if page.startswith("docs/") and f"]({page})" not in table] == []


def flags_in(texts):
    return set(re.findall(r"--\w+", " ".join(texts)))


def commands_section(heading):
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", read("docs/commands.md"), re.M | re.S)[1]


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_a_command_has_the_flags_that_its_section_names(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    options = re.findall(r"^  (--.*?)(?:  |$)", capsys.readouterr().out, re.M)  # with aliases, which the usage omits
    own = commands_section(command)
    linked = [commands_section(heading) for heading in SHARED_FLAGS if f"](#{anchor_of(heading)})" in own]
    assert flags_in([own, *linked]) == flags_in(options)


def test_the_api_page_has_every_name_and_option():
    names = [*od.__all__, *(field.name for field in dataclasses.fields(od.OneflowCompileOptions))]
    assert [name for name in names if not re.search(rf"`{name}\b", read("docs/api.md"))] == []


def test_the_changelog_has_the_formats_versions():
    versions = dict(re.findall(r"^\| \[(.+?)\]\S+ \| (\d+)", read("CHANGELOG.md"), re.M))
    formats = {"Graph file": graph_file, "Packed model": packing, "Batch folder": plan, "Tile table": tile_file}
    assert versions == {name: str(module.VERSION) for name, module in formats.items()}
