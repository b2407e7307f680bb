"""Compares 8-bit with float images, and returns the most harmful layers to 16 bits until they are close enough."""

import itertools
import statistics
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from onediff_sd.compiler.module import CompiledModule
from onediff_sd.errors import OneDiffError
from onediff_sd.quant.calibration.file import Calibration
from onediff_sd.quant.calibration.metrics import Pair, generate
from onediff_sd.quant.calibration.runs import STEPS, twin_of
from onediff_sd.quant.calibration.sensitivity import Comparison, Harm
from onediff_sd.quant.layers import quantized_copy
from onediff_sd.quant.selection import denoiser_of, layers_of

MIN_PSNR = 20.0
FAR_WORSE = 4  # times the harm of every layer that stays


@dataclass(frozen=True)
class Verdict:
    """The first attempt that passed, or else the closest."""

    calibration: Calibration
    format: str
    min_psnr: float
    pairs: list[Pair]
    harms: dict[str, Harm]  # of the layers returned to 16 bits too
    weight_share: float  # of the denoiser's parameters, at 8 bits
    arithmetic_share: float  # of the multiply-adds in its Linear and Conv2d layers

    @property
    def psnr(self) -> float:
        return statistics.fmean(pair.psnr for pair in self.pairs)

    @property
    def ssim(self) -> float:
        return statistics.fmean(pair.ssim for pair in self.pairs)

    @property
    def passed(self) -> bool:
        return self.psnr >= self.min_psnr

    @property
    def returned(self) -> list[str]:
        return [name for name in self.harms if name not in self.calibration.layers]


def gate(
    pipe: Any,
    calibration: Calibration,
    calls: list[dict[str, Any]],
    seed: int,
    format: str = "int8",
    min_psnr: float = MIN_PSNR,
    fixed: Collection[str] = (),
) -> Verdict:
    """Judge by the images of `calls`. The `fixed` layers are never returned. The pipeline is left as it was."""
    denoiser = denoiser_of(pipe)
    if isinstance(denoiser, CompiledModule):  # each copy would be compiled anew, to generate once
        denoiser = denoiser._runtime.module
    middle = (calls[0].get("num_inference_steps") or STEPS) // 2
    comparison = Comparison(denoiser, quantized_copy(denoiser, calibration, format), calibration.layers, middle)
    expected = comparison.watch(lambda: generate(twin_of(pipe, denoiser), calls, seed, "Generating in float"))
    if any(np.isnan(image).any() for _, image in expected):
        raise OneDiffError("The float model generates NaNs. If it overflows in float16, use bfloat16 or float32.")
    harms, products = comparison.harms(), comparison.products
    del comparison  # and its 8-bit weights

    def attempt(returned: list[str]) -> Verdict:
        kept = Calibration({name: entry for name, entry in calibration.layers.items() if name not in returned})
        actual = generate(twin_of(pipe, quantized_copy(denoiser, kept, format)), calls, seed, "Generating at 8 bits")
        pairs = [Pair.of(prompt, before, after) for (prompt, before), (_, after) in zip(expected, actual)]
        weights = sum(layer.weight.numel() for name, layer in layers_of(denoiser).items() if name in kept.layers)
        weight_share = weights / sum(parameter.numel() for parameter in denoiser.parameters())
        arithmetic_share = sum(products[name] for name in kept.layers) / products.total()
        return Verdict(kept, format, min_psnr, pairs, harms, weight_share, arithmetic_share)

    sizes = {name: harm.size for name, harm in harms.items() if name not in fixed}
    attempts = (attempt(_with_siblings(returned, calibration, among=sizes)) for returned in retreats(sizes))
    best = next(attempts)
    while not best.passed and (verdict := next(attempts, None)):
        best = verdict if verdict.psnr > best.psnr else best
    return best


def retreats(harms: dict[str, float]) -> Iterator[list[str]]:
    """Ever more of the worst layers, up to half of all: first those far worse than the rest, then 3 dB at a time."""
    names = sorted(harms, key=harms.__getitem__, reverse=True)
    sizes, most = [harms[name] for name in names], len(names) // 2
    count = max((n for n in range(1, len(names) // 10 + 1) if sizes[n - 1] > FAR_WORSE * sizes[n]), default=0)
    left = list(itertools.accumulate(size**2 for size in reversed(sizes)))[::-1]  # errors add as squares
    yield names[:count]
    while count < most:
        count = next((n for n in range(count + 1, most) if left[n] <= left[count] / 2), most)
        yield names[:count]


def _with_siblings(names: list[str], calibration: Calibration, among: Collection[str]) -> list[str]:
    """Layers that share an input run as one product, so they stay or go together."""
    entries = calibration.layers
    inputs = {
        name: (c.input_scale, name if c.smoothing is None else c.smoothing.tobytes()) for name, c in entries.items()
    }
    chosen = {inputs[name] for name in names}
    return [name for name in among if inputs[name] in chosen]
