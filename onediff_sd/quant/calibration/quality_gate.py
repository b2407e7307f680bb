"""Compares 8-bit with float images, and returns the most sensitive layers to 16 bits until they are close enough."""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from diffusers import DiffusionPipeline
from torch import nn

from onediff_sd.compiler.module import uncompiled
from onediff_sd.errors import OneDiffError
from onediff_sd.quant.calibration.attention_rounding import rounding_attention
from onediff_sd.quant.calibration.file import Calibration
from onediff_sd.quant.calibration.metrics import Pair, Pixels, generate
from onediff_sd.quant.calibration.runs import STEPS, Arguments, twin_of
from onediff_sd.quant.calibration.sensitivity import Comparison, Ranking
from onediff_sd.quant.calibration.verdict import Target, Verdict
from onediff_sd.quant.layers import quantized_copy
from onediff_sd.quant.parts import controlnets_of, float_parts
from onediff_sd.quant.selection import denoiser_name, denoiser_of

MIN_PSNR = 20.0
WORST_BELOW_MEAN = 3.0  # dB: no image may have more than twice the squared error that the mean may
FAR_WORSE = 4  # times the sensitivity of every layer that stays


class QualityGate:
    """Judges the modules that denoise by the images of `calls`. The pipeline is left as it was.

    The denoiser goes first. Each of the calibration's parts then joins those that have passed.
    """

    def __init__(
        self,
        pipe: DiffusionPipeline,
        calibration: Calibration,
        calls: Sequence[Arguments],
        seed: int,
        format: str = "int8",
    ) -> None:
        self._pipe = pipe
        self._calls = calls
        self._seed = seed
        self._format = format
        self._calibrations = {denoiser_name(pipe): replace(calibration, parts={}), **calibration.parts}
        # A copy of a compiled module would be compiled anew, for a single run.
        modules = {denoiser_name(pipe): uncompiled(denoiser_of(pipe)), **float_parts(pipe)}
        self._floats = {name: modules[name] for name in self._calibrations}
        self.float_images, self._rankings = self._generate_in_float()

    def judge(self, min_psnr: float = MIN_PSNR, fixed: Collection[str] = ()) -> Verdict:
        """The denoiser's `fixed` layers are never returned."""
        target = Target(mean=min_psnr, worst=min_psnr - WORST_BELOW_MEAN)
        denoiser, *others = self._floats
        verdict = last = self._best_attempt(denoiser, self._floats, target, fixed)
        if not verdict.passed:
            return verdict
        modules = dict(self._floats)
        for previous, name in zip(self._floats, others):
            modules[previous] = quantized_copy(self._floats[previous], last.calibration, self._format)
            last = self._best_attempt(name, modules, target)
            if not last.passed:  # it stays wholly at 16 bits, and so the images stay as they were
                last = self._verdict(name, Calibration({}), target, verdict.pairs)
            verdict = replace(verdict.with_part(name, last), pairs=last.pairs)
        return verdict

    def _generate_in_float(self) -> tuple[list[tuple[str, Pixels]], dict[str, Ranking]]:
        middle = (self._calls[0].get("num_inference_steps") or STEPS) // 2
        comparisons = {
            name: Comparison(module, self._calibrations[name], self._format, ranked_call=middle)
            for name, module in self._floats.items()
        }
        with contextlib.ExitStack() as stack:
            for comparison in comparisons.values():
                stack.enter_context(comparison.watching())
            images = self._generate(self._floats, "Generating in float")
        if any(np.isnan(image).any() for _, image in images):
            raise OneDiffError("The float model generates NaNs. If it overflows in float16, use bfloat16 or float32.")
        return images, {name: comparison.ranking() for name, comparison in comparisons.items()}

    def _best_attempt(
        self, name: str, modules: Mapping[str, nn.Module], target: Target, fixed: Collection[str] = ()
    ) -> Verdict:
        """The first that passes with no outlier among its images, else the first that passes, else the closest."""
        calibration = self._calibrations[name]
        errors = self._rankings[name].errors
        sensitivities = {layer: error.sensitivity for layer, error in errors.items() if layer not in fixed}
        best = None
        for returned in retreats(sensitivities):
            kept = calibration.without(with_siblings(returned, calibration) - set(fixed))
            verdict = self._verdict(name, kept, target, self._pairs(name, kept, modules))
            if verdict.passed and not verdict.has_outlier:
                return verdict
            if best is None or (not best.passed and verdict.margin > best.margin):
                best = verdict
        assert best is not None
        return best

    def _pairs(self, name: str, kept: Calibration, modules: Mapping[str, nn.Module]) -> list[Pair]:
        rounded = quantized_copy(self._floats[name], kept, self._format)
        images = self._generate({**modules, name: rounded}, f"Generating with the {name} at 8 bits")
        return [Pair.of(prompt, before, after) for (prompt, before), (_, after) in zip(self.float_images, images)]

    def _verdict(self, name: str, kept: Calibration, target: Target, pairs: list[Pair]) -> Verdict:
        return Verdict.of(self._floats[name], kept, self._format, target, pairs, self._rankings[name])

    def _generate(self, modules: Mapping[str, nn.Module], title: str) -> list[tuple[str, Pixels]]:
        with contextlib.ExitStack() as stack:
            for name, module in modules.items():
                if module is not self._floats[name]:
                    stack.enter_context(rounding_attention(module))
            return generate(_twin_with(self._pipe, modules), self._calls, self._seed, title)


def retreats(sensitivities: Mapping[str, float]) -> Iterator[list[str]]:
    """Ever more of the worst layers, up to half of all: first those far worse than the rest, then 3 dB at a time."""
    names = sorted(sensitivities, key=sensitivities.__getitem__, reverse=True)
    sizes = [sensitivities[name] for name in names]
    gaps = (count for count in range(1, len(names) // 10 + 1) if sizes[count - 1] > FAR_WORSE * sizes[count])
    count = max(gaps, default=0)
    yield names[:count]

    most = len(names) // 2
    # The squared error that is left when so many layers have returned.
    left = list(itertools.accumulate(size**2 for size in reversed(sizes)))[::-1]
    while count < most:
        count = next((more for more in range(count + 1, most) if left[more] <= left[count] / 2), most)
        yield names[:count]


def with_siblings(names: Collection[str], calibration: Calibration) -> set[str]:
    """Layers that share an input run as one GEMM, so they stay or go together."""
    inputs = {
        name: (line.input_scale, name if line.smoothing is None else line.smoothing.tobytes())
        for name, line in calibration.layers.items()
    }
    chosen = {inputs[name] for name in names}
    return {name for name, source in inputs.items() if source in chosen}


def _twin_with(pipe: DiffusionPipeline, modules: Mapping[str, nn.Module]) -> DiffusionPipeline:
    """A twin in which these stand in for the denoisers and the ControlNets of the same names."""
    twin = twin_of(pipe)
    nets = controlnets_of(pipe) if hasattr(getattr(pipe, "controlnet", None), "nets") else {}
    for name in modules.keys() - nets.keys():
        setattr(twin, name, modules[name])
    if nets:
        twin.controlnet = type(pipe.controlnet)([modules.get(name, net) for name, net in nets.items()])
    return twin
