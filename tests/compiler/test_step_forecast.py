"""The schedule, and the forecast, with a stand-in for the compiled module."""

import math

import pytest
import torch

from onediff_sd.compiler.step_caching import Feature, step_for
from onediff_sd.compiler.step_forecast import DAMPING, MIN_FULL_STEPS, Policy, StepCache, full_steps
from tests.models import relative_error

MODULE = torch.nn.Identity()
STEPS = 30
EXACT = Policy(ridge=1e-6)  # a ridge pulls the forecast towards the trend


def call(cache, index, latents, feature, branch=None, origin="graph"):
    """Returns the forecast that the step took, or None for a full step, which gives `feature`."""
    with cache.step(MODULE, index, branch, latents):
        step = step_for(MODULE)
        step.skipped = step.forecast is not None and step.forecast.origin == origin
        if step.skipped:
            return step.forecast.values
        step.feature = Feature(feature, origin)
        return None


def swinging(index, batch=2):
    """Latents that drift, and swing from side to side as under strong guidance."""
    start, drift, swing = torch.randn(3, batch, 4, 8, generator=torch.Generator().manual_seed(0))
    return start + 0.1 * index * drift + 0.1 * math.sin(2.5 * index) * swing


@pytest.mark.parametrize("interval", [2, 3, 5, 10])
def test_one_step_in_the_interval_runs_in_full(interval):
    for steps in range(1, 200):
        chosen = full_steps(steps, interval)
        assert len(chosen) == min(steps, max(math.ceil(steps / interval), MIN_FULL_STEPS))
        assert chosen == sorted(set(chosen))
        assert chosen[:2] == [0, 1][:steps]
        assert chosen[-1] < steps


def test_a_feature_that_is_linear_in_the_latents_is_forecast_in_each_branch(device):
    cache = StepCache(STEPS, 2, EXACT)
    layers = {branch: torch.randn(8, 5, device=device) for branch in ("prompt", "negative")}
    for index in range(STEPS):
        latents = swinging(index).to(device)
        for branch, weight in layers.items():
            forecast = call(cache, index, latents, latents @ weight, branch)
            assert (forecast is None) == (index in cache.full_steps)
            assert forecast is None or relative_error(forecast, latents @ weight) < 1e-3
    assert cache.skipped_calls == 30


def test_a_sample_gets_the_forecast_that_it_would_get_alone():
    together = StepCache(STEPS, 2)
    alone = StepCache(STEPS, 2)
    for index in range(STEPS):
        latents = torch.cat([swinging(index, batch=1), torch.randn(1, 4, 8)])
        forecast = call(together, index, latents, latents.sin())
        own = call(alone, index, latents[:1], latents[:1].sin())
        assert own is None or relative_error(forecast[:1], own) < 1e-3
    assert alone.skipped_calls == 15


def test_where_the_latents_stand_still_the_forecast_follows_the_trend():
    cache = StepCache(STEPS, 2)
    for index in range(STEPS):
        forecast = call(cache, index, torch.zeros(1, 4), torch.full((1, 1), float(index)))
        last = max(step for step in cache.full_steps if step <= index)
        assert forecast is None or forecast.item() == pytest.approx(last + DAMPING * (index - last))
    assert cache.skipped_calls == 15


@pytest.mark.gpu
def test_a_forecast_does_not_wait_for_the_gpu():
    latents = [swinging(index).cuda() for index in range(STEPS)]
    cache = StepCache(STEPS, 2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for index in range(STEPS):
            call(cache, index, latents[index], latents[index].sin())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cache.skipped_calls == 15


def test_no_forecast_spans_a_change():
    cache = StepCache(STEPS, 3)
    features = [torch.full((2, 1), 100.0 * (index >= 12)) for index in range(STEPS)]
    forecasts = [call(cache, index, swinging(index), features[index], origin=index >= 12) for index in range(STEPS)]
    assert forecasts[12:14] == [None, None]
    assert all(forecast is None or torch.equal(forecast, true) for forecast, true in zip(forecasts, features))
    assert cache.skipped_calls >= 18


def test_a_branch_that_missed_a_full_step_makes_up_for_it():
    cache = StepCache(STEPS, 3)
    for index in (0, 1, STEPS - 1):
        assert call(cache, index, swinging(index), swinging(index)) is None
    assert STEPS - 1 not in cache.full_steps


def test_a_repeated_index_is_no_move():
    cache = StepCache(STEPS, 2, EXACT)
    for index in (half // 2 for half in range(2 * STEPS)):
        forecast = call(cache, index, swinging(index), swinging(index))
        assert forecast is None or relative_error(forecast, swinging(index)) < 1e-3
    assert cache.skipped_calls == 30
