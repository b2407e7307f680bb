"""The route of docs/deploying.md, with what `make dist` built, in a new environment outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from tests.batch.common import assert_complete
from tests.cli.common import ROOT, assert_red_shape_on_snow, pixels

ENV = {name: value for name, value in os.environ.items() if not re.match("PYTHON|TRITON_|HF_HUB_OFFLINE", name)}
IMAGE = "--prompt 'a red circle on snow' --steps 8 --guidance_scale 2 --warmup 0"


def built(suffix):
    (path,) = (ROOT / "dist").glob(f"onediff_sd-*{suffix}")
    return path


def run(folder, script, status=0, network=False):
    """Without `network`, the environment in `folder` comes first on the path, and there is no home folder."""
    command = ["sh", "-ec", script]
    env = ENV
    if not network:
        command = ["unshare", "--map-root-user", "--net", "--mount", *command]
        env = ENV | {"PATH": f"{folder}/env/bin:{ENV['PATH']}", "HOME": f"{folder}/home"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, encoding="utf-8")
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with an environment that was installed, with no network, from the wheel and those it needs."""
    folder = tmp_path_factory.mktemp("site")
    python = shlex.quote(sys.executable)
    wheel = shlex.quote(str(built(".whl")))
    torch = metadata.version("torch").partition("+")[0]
    run(folder, f"{python} -m pip download -d wheels {wheel} torch=={torch}", network=True)
    run(folder, f"{python} -m venv env; env/bin/pip install --no-compile --no-index --find-links wheels onediff-sd")
    shutil.rmtree(folder / "wheels")
    yield folder
    shutil.rmtree(folder / "env")  # several GB, and pytest keeps the folders of its last runs


def test_the_wheel_has_the_whole_package_and_the_sdist_can_run_its_tests():
    package = {path for path in (ROOT / "onediff_sd").rglob("*") if path.is_file() and path.suffix != ".pyc"}
    with zipfile.ZipFile(built(".whl")) as wheel:
        assert {ROOT / name for name in wheel.namelist() if ".dist-info/" not in name} == package
    with tarfile.open(built(".tar.gz")) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert names >= {"Makefile", "LICENSE", "tests/conftest.py", "scripts/text_to_image_sd_enterprise.py"}
    assert names >= {"requirements-newest.txt", "requirements-oldest.txt"}


def test_help_answers_in_under_a_second(site):
    def seconds():
        start = time.perf_counter()
        assert "batch" in run(site, "onediff-sd --help").stdout
        return time.perf_counter() - start

    assert min(seconds() for _ in range(5)) < 1


def test_a_packed_model_generates_from_read_only_folders_with_no_network_and_no_compiling(site):
    (site / "prompts.txt").write_text("a red circle on snow\na blue star on grass\n")
    (site / "checks.txt").write_text("a green ring on sand\n")
    quickly = "--prompts prompts.txt --check_prompts checks.txt --steps 8"
    run(site, f"onediff-sd quantize --model demo {quickly} --quantized_model made")
    saving = run(site, f"onediff-sd generate --model made {IMAGE} --saved_image made.png --save_graph")
    run(site, "mkdir copied; mv made copied/model; mv graphs copied; rm -r calibration")

    read_only = "mount --bind -o ro copied copied; test ! -w copied/model;"
    flags = "--model copied/model --load_graph --graph_dir copied/graphs"
    first = run(site, f"{read_only} onediff-sd generate {flags} {IMAGE} --saved_image first.png")
    batch = run(site, f"{read_only} onediff-sd batch {flags} --prompts prompts.txt --steps 2 --output out")

    assert "Captured" in saving.stderr
    assert not re.search("Captured|rebuilt|uncompiled", first.stderr + batch.stderr)
    assert (pixels(site / "first.png") == pixels(site / "made.png")).all()
    assert_red_shape_on_snow(pixels(site / "first.png"))
    assert_complete(2, site / "out")


def test_the_extras_are_absent_and_say_how_to_install_them(site):
    Path(site, "one.txt").write_text("a star")
    job = "onediff-sd batch --model demo --prompts one.txt --output extras"
    assert 'pip install "ray[data]' in run(site, f"{job} --workers 2", status=1).stderr
    assert "pip install" in run(site, "onediff-sd export --model demo --output onnx", status=1).stderr
    shown = run(site, "onediff-sd inspect").stdout
    extras = ["lora", "onnx", "gguf", "torchao", "serve"]
    assert re.findall(r'no: run `pip install "onediff-sd\[(\w+)]"`', shown) == extras
