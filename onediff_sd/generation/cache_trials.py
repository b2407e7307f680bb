"""Tries step caching on the user's own model, for the report of `quantize`."""

import contextlib
import copy
from collections.abc import Iterator

import torch
from diffusers import DiffusionPipeline
from torch import nn

from onediff_sd.compiler.module import uncompiled
from onediff_sd.compiler.step_schedule import full_step_count, steps_of_the_same_cost
from onediff_sd.errors import log
from onediff_sd.pipeline.compiling import oneflow_compile
from onediff_sd.pipeline.step_cache import enable_step_cache
from onediff_sd.quant.calibration.metrics import Pair, Pixels, generate
from onediff_sd.quant.calibration.report import CacheTrial, Shortcut
from onediff_sd.quant.calibration.runs import Arguments, twin_of
from onediff_sd.quant.calibration.verdict import Verdict
from onediff_sd.quant.layers import quantize_module
from onediff_sd.quant.selection import denoiser_of
from onediff_sd.utils.profiling import Timing, timed

INTERVALS = (2, 3)

Run = tuple[list[tuple[str, Pixels]], float]  # each image with its prompt, and the denoiser's seconds for one


def try_step_caching(pipe: DiffusionPipeline, verdict: Verdict, call: Arguments, seed: int) -> list[CacheTrial]:
    """At 8 bits and compiled, as it would be used. There is no trial where the call has too few steps to gain."""
    steps = call.get("num_inference_steps")
    if not steps or call.keys() & {"timesteps", "sigmas"}:  # those would leave no way to ask for fewer steps
        return []
    intervals = [interval for interval in INTERVALS if full_step_count(steps, interval) < steps]
    if not intervals:
        return []
    try:
        return _trials(pipe, _compiled_copy(denoiser_of(pipe), verdict), call, seed, intervals)
    except torch.OutOfMemoryError:
        log.warning("The report leaves out step caching, because trying it ran out of GPU memory.")
        return []


def _trials(
    pipe: DiffusionPipeline, denoiser: nn.Module, call: Arguments, seed: int, intervals: list[int]
) -> list[CacheTrial]:
    def run(steps: int, interval: int = 1) -> Run:
        twin = twin_of(pipe, denoiser)
        enable_step_cache(twin, interval)
        with _timing(denoiser, twin._execution_device) as timings:
            images = generate(twin, [call | {"num_inference_steps": steps}], seed, "step caching")
        return images, sum(timing.seconds for timing in timings) / len(images)

    def shortcut(steps: int, interval: int = 1) -> Shortcut:
        images, seconds = run(steps, interval)
        pairs = [Pair.of(prompt, before, after) for (prompt, before), (_, after) in zip(expected, images)]
        return Shortcut(steps, pairs, seconds)

    steps = call["num_inference_steps"]
    run(steps, intervals[-1])  # these two build the graphs, which is no part of the times
    run(steps_of_the_same_cost(steps, intervals[-1]))
    expected, uncached_seconds = run(steps)
    trials = []
    for interval in intervals:
        cached = shortcut(steps, interval)
        plain = shortcut(steps_of_the_same_cost(steps, interval))
        trials.append(CacheTrial(interval, uncached_seconds, cached, plain))
    return trials


def _compiled_copy(denoiser: nn.Module, verdict: Verdict) -> nn.Module:
    """Compiling moves parameters, so the copy has its own, which start on the same memory."""
    aliases = {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in denoiser.parameters()}
    twin = copy.deepcopy(uncompiled(denoiser), memo=aliases)
    quantize_module(twin, verdict.calibration, verdict.format)
    return oneflow_compile(twin)


@contextlib.contextmanager
def _timing(module: nn.Module, device: torch.device) -> Iterator[list[Timing]]:
    """One for each call."""
    timings: list[Timing] = []
    call = contextlib.ExitStack()

    def start(*_: object) -> None:
        timings.append(call.enter_context(timed(device)))

    with module.register_forward_pre_hook(start), module.register_forward_hook(lambda *_: call.close()):
        yield timings
