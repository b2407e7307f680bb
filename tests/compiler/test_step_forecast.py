"""The schedule, and the forecast, with a stand-in for the compiled module."""

import math

import pytest
import torch

from onediff_sd.compiler.step_caching import Feature, step_for
from onediff_sd.compiler.step_forecast import MIN_FULL_STEPS, Policy, StepCache, full_steps

MODULE = torch.nn.Identity()
LINEAR = Policy(damping=1.0)


def call(cache, index, value, branch=None, origin="graph"):
    """Returns the forecast that the step took, or None for a full step, whose feature is `value`."""
    with cache.step(MODULE, index, branch):
        step = step_for(MODULE)
        step.skipped = step.forecast is not None and step.forecast.origin == origin
        if step.skipped:
            return step.forecast.values.item()
        step.feature = Feature(torch.tensor(float(value)), origin)
        return None


@pytest.mark.parametrize("interval", [2, 3, 5, 10])
def test_one_step_in_the_interval_runs_in_full(interval):
    for steps in range(1, 200):
        chosen = full_steps(steps, interval)
        assert len(chosen) == min(steps, max(math.ceil(steps / interval), MIN_FULL_STEPS))
        assert chosen == sorted(set(chosen))
        assert chosen[:2] == [0, 1][:steps]
        assert chosen[-1] < steps


def test_each_branch_follows_its_own_line():
    cache = StepCache(30, 3, LINEAR)
    for index in range(30):
        for branch, value in (("prompt", 2 * index), ("negative", 100 - index)):
            expected = None if index in cache.full_steps else pytest.approx(value)
            assert call(cache, index, value, branch) == expected
    assert cache.skipped_calls == 40


def test_no_forecast_spans_a_change():
    cache = StepCache(30, 3, LINEAR)
    forecasts = [call(cache, index, 100 * (index >= 12), origin=index >= 12) for index in range(30)]
    assert set(forecasts[:12]) == {None, 0}
    assert forecasts[12:14] == [None, None]
    assert set(forecasts[14:]) == {None, 100}


def test_a_branch_that_missed_a_full_step_makes_up_for_it():
    cache = StepCache(30, 3, LINEAR)
    call(cache, 0, 0)
    call(cache, 1, 1)
    late = max(set(range(30)) - set(cache.full_steps))
    assert call(cache, late, late) is None


def test_a_repeated_index_is_no_slope():
    cache = StepCache(30, 3, LINEAR)
    forecasts = [call(cache, index // 2, index // 2) for index in range(60)]
    assert all(forecast in (None, pytest.approx(index // 2)) for index, forecast in enumerate(forecasts))
    assert cache.skipped_calls == 40
