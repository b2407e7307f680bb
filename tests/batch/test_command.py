"""`onediff-sd batch` in this process, on a small model."""

import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import save_file

import onediff_sd as od
from onediff_sd.generation import image_files, sampling
from tests import models
from tests.batch.common import assert_complete, images, manifest, write_rows
from tests.cli.common import assert_red_shape_on_snow, pixels

SMALL = ["--bits", 16, "--compile", "false", "--device", "cpu", "--steps", 2]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    models.sd_pipeline(sample_size=4).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def batch(command, model):
    def run(*flags, status=0):
        done = command("batch", "--model", model, *SMALL, "--prompts", "prompts.jsonl", "--output", "out", *flags)
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture
def calls(monkeypatch):
    """The seeds of each batch that is generated."""
    seen = []
    generate = sampling.generate
    monkeypatch.setattr(
        sampling,
        "generate",
        lambda pipe, seeds, device, **rest: seen.append(seeds) or generate(pipe, seeds, device, **rest),
    )
    return seen


def save_lora(path, seed=0, **config):
    save_file(models.lora(models.unet(**config), ("attn1.to_v",), size=3, seed=seed), path)


def assert_as_generate_generates(command, line, *flags):
    loras = [f"--lora={path}:{weight}" for path, weight in line["lora"]]
    own = [
        f"--{name}={line[name]}"
        for name in ("prompt", "negative_prompt", "seed", "steps", "height", "width")
        if line[name]
    ]
    assert command("generate", *SMALL, *flags, *own, *loras, "--warmup", 0, "--saved_image", "a.bmp").returncode == 0
    assert abs(pixels("a.bmp") - pixels(f"out/{line['file']}")).max() <= 1


def test_the_demo_at_8_bits_generates_each_prompt_and_saves_graphs_for_the_next_job(command, device):
    Path("prompts.txt").write_text("a blue ring on mars\n\na red circle on snow\n")
    job = [
        "batch",
        "--model",
        "demo",
        "--prompts",
        "prompts.txt",
        "--steps",
        6,
        "--guidance_scale",
        2,
        "--device",
        device,
    ]
    saving = command(*job, "--output", "out", "--save_graph")
    loading = command(*job, "--output", "again", "--load_graph")

    assert saving.returncode == loading.returncode == 0
    assert (saving.stderr.count("Captured"), loading.stderr.count("Captured")) == (3, 0)
    assert "\r" not in saving.stderr
    assert_complete(2)
    assert [(line["line"], line["seed"], line["width"]) for line in manifest()] == [(1, 1, 128), (3, 2, 128)]
    assert_red_shape_on_snow(pixels("out/000002.png"))
    assert np.array_equal(pixels("out/000001.png"), pixels("again/000001.png"))


def test_like_rows_are_generated_together_and_each_as_it_would_be_alone(batch, command, model, calls):
    save_lora("all.safetensors", seed=1)
    save_lora("a.safetensors")
    hostile = '../../x"; $(ls)\n雪'
    lora = "a.safetensors:0.5"
    write_rows(
        {"lora": lora}, {"size": "48x32"}, {"prompt": hostile}, {"lora": lora}, {"size": 32, "seed": 70}, {"steps": 3}
    )
    flags = ["--lora", "all.safetensors:0.3", "--scheduler", "euler_a"]
    batch(*flags)

    assert calls == [[3, 70], [6], [2], [1, 4]]
    assert_complete(6)
    assert manifest()[2]["prompt"] == hostile
    for line in manifest()[3:5]:
        assert_as_generate_generates(command, line, "--model", model, *flags)


def test_sdxl_rows_with_and_without_a_negative_prompt(batch, command):
    models.sdxl_pipeline(sample_size=4).save_pretrained("xl")
    write_rows({"negative_prompt": "blue"}, {}, {"negative_prompt": "green sand"})
    batch("--model", "xl")
    for line in manifest()[1:]:
        assert_as_generate_generates(command, line, "--model", "xl")


def test_a_batch_is_written_while_the_next_is_generated(batch, monkeypatch):
    second_began = threading.Event()
    generate = sampling.generate
    encoded = image_files.encoded

    def generating_marked(pipe, seeds, device, **rest):
        if seeds == [2]:
            second_began.set()
        return generate(pipe, seeds, device, **rest)

    def encoded_late(*arguments):
        assert second_began.wait(20)
        return encoded(*arguments)

    monkeypatch.setattr(sampling, "generate", generating_marked)
    monkeypatch.setattr(image_files, "encoded", encoded_late)
    write_rows({}, {})
    batch("--batch_size", 1)
    assert_complete(2)


def test_failing_rows_stop_no_other_and_can_be_mended(batch, monkeypatch):
    save_lora("a.safetensors")
    save_lora("misfit.safetensors", block_out_channels=(16, 48))
    generate = sampling.generate

    def generate_but_seed_2(pipe, seeds, device, **rest):
        if 2 in seeds:
            raise od.OneDiffError("The image came out as NaNs.")
        return generate(pipe, seeds, device, **rest)

    monkeypatch.setattr(sampling, "generate", generate_but_seed_2)
    shutil.copy("a.safetensors", "z.safetensors")
    rows = [
        {},
        {},
        {"lora": "a.safetensors", "seed": 9},
        {"lora": "misfit.safetensors"},
        {"lora": "z.safetensors", "seed": 9},
    ]
    write_rows(*rows)
    done = batch(status=1)

    assert "prompts.jsonl, line 2: The image came out as NaNs" in done.stderr
    assert "2 of 5 rows failed" in done.stderr
    assert [line["file"] for line in manifest()] == ["000001.png", None, "000003.png", None, "000005.png"]
    assert "does not fit" in manifest()[3]["error"]
    assert np.array_equal(pixels("out/000003.png"), pixels("out/000005.png"))

    before = images()
    write_rows(rows[0], {"seed": 20}, rows[2], {}, rows[4], {})
    assert "3 generated" in batch().stdout
    assert images().items() > before.items()
    assert_complete(6)


def test_changed_settings_are_refused_and_the_rest_may_change(batch, model, calls):
    shutil.copytree(model, "copy")
    models.sd_pipeline(sample_size=4, act_fn="gelu").save_pretrained("other")
    save_lora("a.safetensors")
    write_rows({"lora": "a.safetensors"})
    batch()
    before = images(), manifest()

    assert "1 already there" in batch("--model", "copy", "--batch_size", 2, "--height", 32).stdout
    assert "another model" in batch("--model", "other", status=1).stderr
    assert "guidance_scale 7.5, not 3.0" in batch("--guidance_scale", 3, status=1).stderr
    assert "000001.png, for line 1, was generated with seed 1, not 5" in batch("--seed", 5, status=1).stderr
    save_lora("a.safetensors", seed=1)
    assert "another lora" in batch(status=1).stderr
    assert (images(), manifest()) == before
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("row", "cause"),
    [({"lora": "nowhere"}, "There is no LoRA file nowhere"), ({"steps": 1000}, "The model knows 1000")],
)
def test_a_bad_row_is_found_before_any_is_generated(batch, calls, row, cause):
    write_rows({}, row)
    assert f"prompts.jsonl, line 2: {cause}" in batch(status=1).stderr
    assert not calls


def test_a_full_disk_stops_the_job(batch, monkeypatch, calls):
    def write(path, contents):
        if path.suffix == ".png":
            raise OSError(28, "No space left on device")
        path.write_bytes(contents)

    monkeypatch.setattr("onediff_sd.batch.folder.write_atomically", write)
    write_rows(*[{}] * 5)
    assert "No space left" in batch("--batch_size", 1, status=1).stderr
    assert (len(calls), manifest()) == (2, [])


def test_workers_without_ray_say_what_to_install(batch, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    write_rows({})
    assert 'pip install "ray[data]' in batch("--workers", 2, status=1).stderr


def test_rows_of_every_job_in_one_file_and_no_folder_in_what_is_written(batch, command, model, calls, tmp_path):
    Path("private").mkdir()
    for name in ("a", "b", "mask"):
        Image.effect_noise((48, 32), 90).save(f"private/{name}.png")
    save_lora("private/misfit.safetensors", block_out_channels=(16, 48))
    first, second, mask = (str(tmp_path / "private" / f"{name}.png") for name in ("a", "b", "mask"))
    write_rows(
        {"num_images": 2, "guidance_scale": 2, "scheduler": "ddim", "clip_skip": 1},
        {"image": first, "strength": 0.5},
        {"image": second, "strength": 0.5},
        {"image": first, "mask": mask},
        {"lora": str(tmp_path / "private/misfit.safetensors")},
    )
    batch(status=1)

    assert calls == [[1, 2], [3, 4], [5]]
    assert [(line["line"], line.get("image"), line["width"]) for line in manifest()[1:4]] == [
        (1, None, 32),
        (2, "a.png", 48),
        (3, "b.png", 48),
    ]
    assert_as_generate_generates(command, manifest()[3], "--model", model, "--image", second, "--strength", 0.5)
    assert not [path.name for path in Path("out").iterdir() if b"private" in path.read_bytes()]
    shutil.copy(second, first)
    assert "000003.png, for line 2, was generated with another image" in batch(status=1).stderr


def test_a_redirected_log_gets_lines_of_progress(batch, monkeypatch):
    monkeypatch.setattr("onediff_sd.batch.job.REPORT_SECONDS", 0)
    write_rows({}, {})
    assert "2 of 2 images are done." in batch().stderr
