import logging
import warnings

from onediff_sd.bench.processes import fresh_processes


def complain():
    for kept in ([], ["norm"]):
        logging.getLogger("diffusers.models.modeling_utils").warning("These should be kept in float32: %s", kept)
    for name in ("upcast_vae", "other"):
        warnings.warn(f"`{name}` is deprecated", FutureWarning, stacklevel=1)


def test_a_worker_hides_false_alarms_and_shows_the_rest(capfd):
    with fresh_processes(1) as run_alone:
        run_alone(complain).result()
    shown = capfd.readouterr().err
    assert [phrase in shown for phrase in ("[]", "upcast_vae", "['norm']", "`other`")] == [False, False, True, True]
