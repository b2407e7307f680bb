"""The forecast and the correction, with a stand-in for the compiled module."""

import itertools
import math

import pytest
import torch

from onediff_sd.compiler.step_caching import Feature, step_for
from onediff_sd.compiler.step_forecast import DAMPING, FADING_STEPS, Policy, StepCache
from tests.models import relative_error

MODULE = torch.nn.Identity()
STEPS = 30
EXACT = Policy(ridge=1e-6)  # a ridge pulls the forecast towards the trend


def levels():
    return tuple(12 * 0.85**index for index in range(STEPS))


def call(cache, index, latents, feature, branch=None, origin="graph"):
    """Returns the forecast that the step took, or None for a full step, which gives `feature`."""
    with cache.step(MODULE, index, branch, latents):
        step = step_for(MODULE)
        step.skipped = step.forecast is not None and step.forecast.origin == origin
        if step.skipped:
            return step.forecast.values
        step.feature = Feature(feature, origin)
        return None


def sampled(cache, path, output_at, off_by, branch=None):
    """The outputs that a sampler gets, where each cached step's is off by so much."""
    outputs = []
    for index, latents in enumerate(path):
        was_cached = call(cache, index, latents, latents, branch) is not None
        outputs.append(cache.corrected(index, branch, latents, output_at(latents) + was_cached * off_by))
    return torch.stack(outputs)


def straight(device="cpu"):
    """A path of uneven steps, as [steps, batch, channels, width]."""
    start, drift = torch.randn(2, 2, 4, 8, device=device)
    return torch.stack([start + 0.1 * index**1.5 * drift for index in range(STEPS)])


def swinging(index, batch=2):
    """Latents that drift, and swing from side to side as under strong guidance."""
    start, drift, swing = torch.randn(3, batch, 4, 8, generator=torch.Generator().manual_seed(0))
    return start + 0.1 * index * drift + 0.1 * math.sin(2.5 * index) * swing


def test_a_feature_that_is_linear_in_the_latents_is_forecast_in_each_branch(device):
    cache = StepCache(STEPS, levels, 2, EXACT)
    layers = {branch: torch.randn(8, 5, device=device) for branch in ("prompt", "negative")}
    for index in range(STEPS):
        latents = swinging(index).to(device)
        for branch, weight in layers.items():
            forecast = call(cache, index, latents, latents @ weight, branch)
            assert (forecast is None) == (index in cache.full_steps)
            assert forecast is None or relative_error(forecast, latents @ weight) < 1e-3
    assert cache.skipped_calls == 30


def test_a_sample_gets_the_forecast_that_it_would_get_alone():
    together = StepCache(STEPS, levels, 2)
    alone = StepCache(STEPS, levels, 2)
    for index in range(STEPS):
        latents = torch.cat([swinging(index, batch=1), torch.randn(1, 4, 8)])
        forecast = call(together, index, latents, latents.sin())
        own = call(alone, index, latents[:1], latents[:1].sin())
        assert own is None or relative_error(forecast[:1], own) < 1e-3
    assert alone.skipped_calls == 15


def test_where_the_latents_stand_still_the_forecast_follows_the_trend():
    cache = StepCache(STEPS, levels, 2)
    for index in range(STEPS):
        forecast = call(cache, index, torch.zeros(1, 4), torch.full((1, 1), float(index)))
        last = max(step for step in cache.full_steps if step <= index)
        assert forecast is None or forecast.item() == pytest.approx(last + DAMPING * (index - last))
    assert cache.skipped_calls == 15


@pytest.mark.gpu
def test_neither_a_forecast_nor_a_correction_waits_for_the_gpu():
    latents = [swinging(index).cuda() for index in range(STEPS)]
    cache = StepCache(STEPS, levels, 2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        sampled(cache, latents, torch.sin, off_by=1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cache.skipped_calls == 15


def test_no_forecast_spans_a_change():
    cache = StepCache(STEPS, levels, 3)
    features = [torch.full((2, 1), 100.0 * (index >= 12)) for index in range(STEPS)]
    forecasts = [call(cache, index, swinging(index), features[index], origin=index >= 12) for index in range(STEPS)]
    assert forecasts[12:14] == [None, None]
    assert all(forecast is None or torch.equal(forecast, true) for forecast, true in zip(forecasts, features))
    assert cache.skipped_calls >= 18


def test_a_branch_that_missed_a_full_step_makes_up_for_it():
    cache = StepCache(STEPS, levels, 3)
    late = max(set(range(STEPS)) - set(cache.full_steps))
    for index in (0, 1, late):
        assert call(cache, index, swinging(index), swinging(index)) is None


def test_a_repeated_index_is_no_move():
    cache = StepCache(STEPS, levels, 2, EXACT)
    for index in (half // 2 for half in range(2 * STEPS)):
        forecast = call(cache, index, swinging(index), swinging(index))
        assert forecast is None or relative_error(forecast, swinging(index)) < 1e-3
    assert cache.skipped_calls == 30


@pytest.mark.parametrize("interval", [2, 3])
def test_a_full_step_makes_up_for_the_cached_ones_before_it(device, interval):
    cache = StepCache(STEPS, levels, interval)
    path = straight(device)
    errors = sampled(cache, path, torch.neg, off_by=1) + path
    for last, index in itertools.pairwise(cache.full_steps):
        remaining = STEPS - 1 - index
        cached = index - last - 1
        owed = (cached if cached <= Policy().corrected else 0) * remaining / (remaining + FADING_STEPS)
        torch.testing.assert_close(errors[index], torch.full_like(errors[index], -owed), rtol=0, atol=1e-3)
        torch.testing.assert_close(errors[last + 1 : index], torch.ones_like(errors[last + 1 : index]))


def test_a_sample_that_gets_fresh_noise_in_each_step_is_not_corrected():
    cache = StepCache(STEPS, levels, 2)
    line = torch.arange(STEPS)[:, None] * torch.randn(4096)
    path = torch.stack([line, torch.randn(STEPS, 4096).cumsum(0)], dim=1)
    errors = (sampled(cache, path, torch.neg, off_by=1) + path)[list(cache.full_steps)]
    assert errors[:, 0].min() < -0.5
    assert not errors[:, 1].any()


def test_latents_that_stand_still_are_not_corrected():
    cache = StepCache(STEPS, levels, 2)
    outputs = sampled(cache, torch.zeros(STEPS, 1, 4, dtype=torch.float16), torch.cos, off_by=1)
    assert outputs.dtype == torch.float16
    assert (outputs[list(cache.full_steps)] == 1).all()


@pytest.mark.parametrize("change", ["forget", "origin"])
def test_no_correction_spans_a_change(change):
    cache = StepCache(STEPS, levels, 2)
    when = next(index for last, index in itertools.pairwise(cache.full_steps) if index == last + 2)
    for index, latents in enumerate(straight()[: when + 1]):
        if index == when and change == "forget":
            cache.forget()
        was_cached = call(cache, index, latents, latents, origin=index == when and change == "origin") is not None
        output = cache.corrected(index, None, latents, latents + was_cached)
    assert torch.equal(output, latents)
