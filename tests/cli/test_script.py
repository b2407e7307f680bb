"""The main job, in new processes."""

import re
from pathlib import Path

from tests.cli.common import SCRIPT, assert_red_shape_on_snow, pixels, python


def lines(done):
    return re.sub(r"\d+\.\d+ s", "T s", done.stdout).splitlines()


def test_saved_graphs_generate_the_same_image_in_a_new_process_without_tracing(device):
    job = [SCRIPT, "--model", "demo", "--prompt", "a red star on snow", "--steps", 12, "--device", device]
    saving = python(*job, "--saved_image", "a.png", "--save_graph")
    loading = python(*job, "--saved_image", "b.png", "--load_graph", "--warmup", 0)

    assert lines(saving) == [
        "warmup with run elapsed: T s",
        "e2e (12 steps) elapsed: T s",
        "Saving graphs...",
        "save graphs elapsed: T s",
    ]
    assert lines(loading) == [
        "Loading graphs to avoid compilation...",
        "warmup with loading graph elapsed: T s",
        "warmup with run elapsed: T s",
        "e2e (12 steps) elapsed: T s",
    ]
    assert sorted(path.name for path in Path("graphs").iterdir()) == [
        f"base_{part}_compiled" for part in ("text_encoder", "unet", "vae")
    ]
    assert re.findall(r"Captured (\w+)", saving.stderr) == ["CLIPTextModel", "UNet2DConditionModel", "Decoder"]
    assert saving.stderr.count("calibrate_info.txt") == 1
    assert not re.search(r"uncompiled|torchvision|it/s|%\||\r", saving.stderr)
    assert not re.search("Captured|uncompiled|rebuilt", loading.stderr)
    assert loading.stderr.endswith("Saved b.png\n")  # and no library complains as the process ends
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes()
    assert_red_shape_on_snow(pixels("a.png"))
