"""The requests that a worker runs before it takes any."""

import contextlib
import dataclasses

from PIL import Image

from onediff_sd.compiler.step_schedule import MIN_FULL_STEPS
from onediff_sd.errors import OneDiffError
from onediff_sd.generation.engine import Engine
from onediff_sd.generation.request import Request
from onediff_sd.generation.sampling import native_size
from onediff_sd.serve.body import check_size
from onediff_sd.serve.config import Config
from onediff_sd.utils.types import Kwargs

STEPS = MIN_FULL_STEPS + 1  # enough for every path through the model, also where some steps skip a part of it


def warmup_requests(engine: Engine, config: Config) -> list[Request]:
    """At the default size: every batch size of the usual job, and one image of each other job that the model does.

    Each batch size has its own CUDA graph. The largest comes first, so that the others share its memory.
    """
    given = {name: value for name, value in config.defaults.items() if value is not None}
    fields: Kwargs = native_size(engine.pipe) | given
    plain = Request("a photo", **fields)
    assert plain.width and plain.height
    check_size(plain.width, plain.height, config.limits)
    blank = Image.new("RGB", (plain.width, plain.height), "white")
    jobs: list[Kwargs] = [{}, {"image": blank, "strength": 1}, {"image": blank, "mask": blank}]
    if engine.options.controlnet:
        jobs.append({"control_image": [blank] * len(engine.options.controlnet)})
    if engine.options.ip_adapter:
        jobs.append({"ip_adapter_image": blank})

    possible = []
    for job in jobs:
        with contextlib.suppress(OneDiffError):  # Flux does not edit, and an inpainting model does nothing else
            possible.append(engine.resolve(dataclasses.replace(plain, **job)))
    usual, *others = possible or [engine.resolve(plain)]  # which raises what is wrong with the defaults
    batches = [dataclasses.replace(usual, num_images=size) for size in range(config.batch_size, 0, -1)]
    return [_shortened(request) for request in batches + others]


def _shortened(request: Request) -> Request:
    return dataclasses.replace(request, steps=min(request.steps, STEPS))
