import itertools
import logging
import os
import time
import warnings
from functools import partial

import pytest

from onediff_sd.bench import processes
from onediff_sd.bench.processes import TURN, Job
from onediff_sd.errors import OneDiffError


def clocked(meeting, name, other):
    """It cannot finish preparing unless `other` prepares at the same time."""
    (meeting / name).touch()
    while not (meeting / other).exists():
        time.sleep(0.01)
    yield {"prepared": time.time()}
    yield TURN
    start = time.time()
    time.sleep(0.1)
    yield {"turn": (start, time.time())}


def complain():
    for kept in ([], ["norm"]):
        logging.getLogger("diffusers.models.modeling_utils").warning("These should be kept in float32: %s", kept)
    for name in ("upcast_vae", "other"):
        warnings.warn(f"`{name}` is deprecated", FutureWarning, stacklevel=1)
    yield TURN


def crash():
    yield {"before": 1}
    yield TURN
    os._exit(3)


def fail(after_its_turn):
    if after_its_turn:
        yield TURN
    raise OneDiffError("No room.")


def succeed():
    yield TURN
    yield {"step_ms": 1}


def as_tasks(*functions):
    return {str(index): function() for index, function in enumerate(functions)}


def job(variant, *functions):
    return Job("model", variant, "job", partial(as_tasks, *functions))


def test_jobs_prepare_together_and_take_turns_whatever_happens_to_others(tmp_path, capfd):
    jobs = [
        job("stuck", partial(clocked, tmp_path, "stuck", "nobody")),
        job("a", partial(clocked, tmp_path, "a", "b"), complain),
        job("b", partial(clocked, tmp_path, "b", "a"), crash),
    ]
    results = {job.variant: {} for job in jobs}
    for finished, figures in processes.run(jobs, parallel=3, timeout=2):
        results[finished.variant] |= figures

    a = results["a"]
    b = results["b"]
    moments = [max(a["prepared"], b["prepared"]), *a["turn"], *b["turn"]]
    assert all(earlier < later for earlier, later in itertools.pairwise(moments))
    assert "--prepare_timeout" in results["stuck"]["failed"]["job"]
    assert b["before"] == 1
    assert "status 3" in b["failed"]["job"]
    shown = capfd.readouterr().err
    assert [phrase in shown for phrase in ("[]", "upcast_vae", "['norm']", "`other`")] == [False, False, True, True]


@pytest.mark.parametrize("after_its_turn", [False, True])
def test_a_task_that_fails_stops_no_other(after_its_turn):
    events = list(processes.events(job("a", partial(fail, after_its_turn), succeed)))
    assert {"failed": {"0": "No room."}} in events
    assert events[-1] == {"step_ms": 1}
    assert events.count(TURN) == 1
