"""From a model's name to its calibration, as `onediff-sd quantize` makes it."""

import inspect
from dataclasses import replace
from typing import Any

from onediff_sd.errors import OneDiffError
from onediff_sd.pipeline import drawing
from onediff_sd.pipeline.loading import integer_scales, load_as_stored
from onediff_sd.pipeline.schedulers import check_steps
from onediff_sd.quant.calibrating import calibrate
from onediff_sd.quant.calibration import Calibration
from onediff_sd.quant.layers import integer_layers, restore_floats
from onediff_sd.quant.selection import denoiser_of


def calibrate_model(model: str, device: Any, dtype: Any, steps: int, **call_kwargs: Any) -> Calibration:
    """A call argument of None is left to the default. Layers stored as integers keep their lines and weight scales."""
    pipe = load_as_stored(model, device=device, dtype=dtype, safety_checker=None)
    denoiser, arguments = denoiser_of(pipe), _arguments(pipe, call_kwargs)
    check_steps(pipe.scheduler, steps)
    stored = {}
    if integers := integer_layers(denoiser):
        own = integer_scales(model)
        restore_floats(denoiser, own)
        stored = {name: own.layers[name] for name in integers}
    measured = calibrate(pipe, num_inference_steps=steps, **arguments).layers
    rescaled = {n: replace(measured[n], weight_scales=stored[n].weight_scales) for n in stored if n in measured}
    return Calibration(stored | measured | rescaled)


def _arguments(pipe: Any, call_kwargs: dict[str, Any]) -> dict[str, Any]:
    kind, accepted = type(pipe).__name__, inspect.signature(pipe.__call__).parameters
    given = {name: value for name, value in call_kwargs.items() if value is not None}
    required = [name for name, p in accepted.items() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    if needs := [name for name in (*required, "image") if name in accepted and name not in (*given, "prompt")]:
        raise OneDiffError(f"A {kind} needs `{needs[0]}`. Calibrate it in Python: `calibrate(pipe, {needs[0]}=...)`.")
    if unknown := [name for name in given if name not in accepted]:
        raise OneDiffError(f"A {kind} takes no {unknown[0]}. Leave that flag out.")
    if ("height" in given) != ("width" in given) and hasattr(pipe, "unet"):
        return given | drawing.request(pipe, height=given.get("height"), width=given.get("width"))
    return given
