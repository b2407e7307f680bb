import gc

import pytest

from onediff_sd.utils.gc import collector_paused


@pytest.mark.parametrize("collecting", [True, False])
def test_the_last_pause_to_end_leaves_the_collector_as_it_was(collecting, request):
    request.addfinalizer(gc.enable)
    if not collecting:
        gc.disable()
    first = collector_paused()
    second = collector_paused()
    first.__enter__()
    with pytest.raises(ZeroDivisionError), second:
        first.__exit__(None, None, None)  # as another thread's may
        assert not gc.isenabled()
        raise ZeroDivisionError
    assert gc.isenabled() == collecting
