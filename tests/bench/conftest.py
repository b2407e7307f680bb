import json

import pytest
import torch

from onediff_sd.bench import images, processes
from onediff_sd.cli import main


@pytest.fixture
def jobs(monkeypatch, tmp_path):
    """Those that were run: in this process, and with Dynamo alone in place of Inductor."""
    seen = []

    def run_here(jobs, *_):
        seen.extend(jobs)
        for job in jobs:
            torch.compiler.reset()
            with torch.no_grad():
                events = list(processes.events(job))
            yield from ((job, event) for event in events if event is not processes.TURN)

    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda *args, **kwargs: compile(*args, **kwargs | {"backend": "eager", "mode": None})
    )
    monkeypatch.setattr(processes, "run", run_here)
    # So that these are put back:
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    for cache in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.setenv(cache, str(tmp_path))
    return seen


@pytest.fixture
def bench(jobs, tmp_path):
    """Runs the command, and gives the model's figures by variant."""

    def command(model, flags, status=0):
        output = tmp_path / "out.json"
        assert main(["bench", "--model", str(model), "--output", str(output), *flags.split()]) == status
        return json.loads(output.read_text())["results"][str(model)]

    return command


@pytest.fixture
def short_images(monkeypatch):
    """Each timed image is one image of two steps."""
    monkeypatch.setattr(images, "_warm_up", lambda generate: None)
    monkeypatch.setattr(
        images, "_image_ms", lambda generate, _: 1e3 * images.seconds(images.device(), lambda: generate(2))
    )
