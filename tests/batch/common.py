import json
import time
from pathlib import Path

from PIL import Image


def write_rows(*rows, path="prompts.jsonl"):
    Path(path).write_text("".join(json.dumps({"prompt": "a red star on snow"} | row) + "\n" for row in rows))


def manifest(folder="out"):
    return [json.loads(line) for line in Path(folder, "manifest.jsonl").read_text().splitlines()]


def images(folder="out"):
    """Each one's name, and what would change if it were written again."""
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(folder).glob("*.png")}


def assert_complete(count, folder="out"):
    names = [f"{number:06}.png" for number in range(1, count + 1)]
    assert [line["file"] for line in manifest(folder)] == names
    left = sorted(path.name for path in Path(folder).iterdir() if path.name != ".batch.lock")
    assert left == [".batch.json", *names, "manifest.jsonl"]
    for line in manifest(folder):
        with Image.open(Path(folder, line["file"])) as image:
            image.load()
            assert image.size == (line["width"], line["height"])
            assert (image.text["prompt"], json.loads(image.text["settings"])["seed"]) == (
                line["prompt"],
                line["seed"],
            )


def wait_for(condition, process):
    """The first true value of `condition()`, which must come while the process runs."""
    deadline = time.monotonic() + 600
    while not (value := condition()):
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value
