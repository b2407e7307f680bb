import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onediff_sd.compiler.step_schedule import MAX_GAP, MIN_FULL_STEPS, full_steps, levels_of, steps_of_the_same_cost

KNEE = 2.0


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(0, math.inf), min_size=1, max_size=60), st.sampled_from([2, 3, 5, 10]))
def test_one_step_in_the_interval_runs_in_full_whatever_the_levels(levels, interval):
    steps = len(levels)
    chosen = full_steps(tuple(levels), interval, KNEE, 1)
    assert len(chosen) == min(steps, max(math.ceil(steps / interval), MIN_FULL_STEPS))
    assert list(chosen) == sorted(set(chosen))
    assert chosen[:2] == (0, 1)[:steps]
    assert chosen[-1] < steps


def test_no_other_choice_leaves_less_error():
    levels = np.sort(np.random.default_rng(0).uniform(0.03, 14, 14))[::-1].tolist()

    def error(full):
        total = 0
        for index, (level, following) in enumerate(itertools.pairwise([*levels, 0])):
            last = max(step for step in full if step <= index)
            total += math.log(levels[last] / level) * math.log((level + KNEE) / (following + KNEE))
        return total

    others = [(0, 1, *rest) for rest in itertools.combinations(range(2, 14), MIN_FULL_STEPS - 2)]
    assert full_steps(tuple(levels), 2, KNEE, 1) == min(others, key=error)


def test_a_very_long_schedule_has_no_gap_past_the_bound():
    levels = (*[15.0] * 2000, *np.geomspace(15, 0.03, 1000))  # caching all of the first 2,000 would cost nothing
    chosen = full_steps(levels, 2, KNEE, 1)
    assert len(chosen) == 1500
    assert np.diff([*chosen, len(levels)]).max() == 2 * MAX_GAP


def test_very_high_levels_do_not_take_full_steps_from_the_end():
    signal = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))[957::-33]  # a DDPM's, from a level of 104
    chosen = full_steps(tuple(np.sqrt(1 / signal - 1)), 2, KNEE, 1)
    assert chosen[4] > 4
    assert chosen[-1] >= 28


def test_a_flow_models_sigmas_become_levels():
    assert levels_of([1.0, 0.75, 0.5, 0.2], is_flow=True) == pytest.approx([1000, 3, 1, 0.25])
    assert levels_of([0.75, 0.5], is_flow=False) == (0.75, 0.5)


def test_plain_steps_of_the_same_cost():
    assert [steps_of_the_same_cost(30, interval) for interval in (1, 2, 3)] == [30, 17, 12]
