"""Runs a pipeline, watches its denoiser's inputs, and chooses each layer's scales and smoothing."""

import contextlib
import copy
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary
from tqdm.auto import tqdm

from onediff_sd.errors import OneDiffError
from onediff_sd.quant.calibration import Calibration, LayerCalibration
from onediff_sd.quant.prompts import SHIPPED_PROMPTS, read_prompts
from onediff_sd.quant.selection import Layer, denoiser_of, layers_of, require_own_weights, suits_8_bits

STEPS = 20
UNPROMPTED_BATCH = 16
FLOOR = 1e-3  # of a layer's largest channel, so that a channel which stayed silent is not amplified without bound


def calibrate(pipe: Any, **call_kwargs: Any) -> Calibration:
    """Call the pipeline with `call_kwargs` and measure it. The pipeline is left as it was.

    By default it takes 20 steps from seed 0, and a text pipeline gets the shipped prompts. Prompts run one at a time,
    unless another argument is a list too.
    """
    denoiser, twin = denoiser_of(pipe), _twin(pipe)
    calls = _calls(pipe, call_kwargs)
    twin.set_progress_bar_config(leave=False)

    def run() -> None:
        for arguments in tqdm(calls, "Calibrating", unit="run"):
            twin(**arguments)

    return measure(denoiser, run)


def measure(denoiser: nn.Module, run: Callable[[], object]) -> Calibration:
    """The calibration for the inputs that `denoiser` gets during `run()`. Layers that never run stay 16-bit."""
    layers = {name: layer for name, layer in layers_of(denoiser).items() if suits_8_bits(denoiser, name, layer)}
    require_own_weights(layers)
    ranges = InputRanges()
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(functools.partial(ranges.observe, name)))
        run()
    if not ranges.largest:
        raise OneDiffError(f"No layer of this {type(denoiser).__name__} that suits 8 bits ran while calibrating.")
    entries: dict[str, LayerCalibration] = {}
    for names in ranges.sharing_an_input():
        largest = torch.stack([ranges.largest[name] for name in names]).amax(0)
        entries |= _calibrated({name: layers[name] for name in names}, largest)
    return Calibration({name: entries[name] for name in layers if name in entries})


class InputRanges:
    """The largest magnitude so far in each input channel of each layer."""

    def __init__(self) -> None:
        self.largest: dict[str, Tensor] = {}
        self._first_reader = WeakTensorKeyDictionary()  # of each input that is still alive
        self._input_of: dict[str, tuple[str, int]] = {}

    def observe(self, name: str, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        x, axis = args[0], -3 if isinstance(layer, nn.Conv2d) else -1
        if x.numel():
            now = x[None].abs().movedim(axis, -1).amax(list(range(x.ndim))).float()
            self.largest[name] = torch.maximum(self.largest.get(name, now), now)
            self._input_of[name] = self._first_reader.setdefault(x, name), axis

    def sharing_an_input(self) -> list[list[str]]:
        groups = defaultdict(list)
        for name, source in self._input_of.items():
            groups[source].append(name)
        return list(groups.values())


@torch.no_grad()
def _calibrated(layers: dict[str, Layer], inputs: Tensor) -> dict[str, LayerCalibration]:
    """For layers that read one input, whose channels reach `inputs`. They share its scale and smoothing."""
    sizes = {name: layer.weight.abs().reshape(*layer.weight.shape[:2], -1) for name, layer in layers.items()}
    inputs, weights = inputs.cpu(), torch.stack([size.amax((0, 2)) for size in sizes.values()]).amax(0).float().cpu()
    if not (inputs.isfinite().all() and weights.isfinite().all()):
        raise OneDiffError(
            f"{next(iter(layers))} met NaN or infinite values while calibrating. "
            "If the model overflows in float16, calibrate it in bfloat16 or float32."
        )
    smoothing = _smoothing(inputs, weights).numpy() if inputs.any() and weights.any() else None
    scales = {name: (size.amax((1, 2)).float() / 127).cpu().numpy() for name, size in sizes.items()}
    return {name: LayerCalibration(inputs.max().item() / 127, 0, scales[name], smoothing) for name in layers}


def _smoothing(inputs: Tensor, weights: Tensor) -> Tensor:
    """Splits each channel's range evenly between input and weight, and leaves the input's largest value as it was."""
    inputs, weights = ((x / x.max()).clamp_min(FLOOR) for x in (inputs, weights))
    factors = (inputs / weights).sqrt()
    return factors * (inputs / factors).max()


def _twin(pipe: Any) -> Any:
    """A pipeline with the same models, no safety checker, and a scheduler of its own to advance."""
    twin = copy.copy(pipe)
    twin.scheduler = copy.deepcopy(pipe.scheduler)
    if getattr(pipe, "safety_checker", None) is not None:
        twin.safety_checker = None
    return twin


def _calls(pipe: Any, given: dict[str, Any]) -> list[dict[str, Any]]:
    accepted = inspect.signature(pipe.__call__).parameters
    defaults = {
        "generator": torch.Generator().manual_seed(0),
        "num_inference_steps": STEPS,
        "batch_size": UNPROMPTED_BATCH,
        "output_type": "latent",
    }
    arguments = {name: value for name, value in defaults.items() if name in accepted} | given
    prompts = arguments.get("prompt")
    if prompts is None and "prompt" in accepted and arguments.get("prompt_embeds") is None:
        prompts = read_prompts(SHIPPED_PROMPTS)
    elif not isinstance(prompts, list) or sum(isinstance(value, list) for value in arguments.values()) > 1:
        return [arguments]
    return [arguments | {"prompt": prompt} for prompt in prompts]
