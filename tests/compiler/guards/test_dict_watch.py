import random
import sys
from unittest import mock

import pytest

from onediff_sd.compiler.guards import dict_watch
from onediff_sd.compiler.guards.dict_watch import DictWatch

WRITES = [
    lambda d: d.__setitem__("a", object()),
    lambda d: d.update({object(): 1}),
    lambda d: d.__setitem__("a", d.pop("a")),
]


@pytest.mark.parametrize("seed", range(10))
def test_each_of_several_watches_tells_of_the_writes_that_it_has_not_accepted(seed):
    rng = random.Random(seed)
    dicts = [{"a": 0} for _ in range(5)]
    watches = [(DictWatch(dicts), set()) for _ in range(3)]
    for _ in range(200):
        if rng.random() < 0.3:
            index = rng.randrange(len(dicts))
            rng.choice(WRITES)(dicts[index])
            for _, written in watches:
                written.add(index)
        watch, written = rng.choice(watches)
        assert watch.written() == sorted(written)
        if rng.random() < 0.3:
            watch.accept()
            written.clear()


def test_a_write_that_was_not_told_of_is_not_accepted():
    watch = DictWatch([{"a": 0}])
    assert watch.written() == []
    watch.dicts[0]["a"] = 1
    watch.accept()
    assert watch.written() == [0]


def test_a_clock_that_stands_still_is_not_trusted(monkeypatch):
    monkeypatch.setattr(dict_watch, "_clock", lambda: 0)
    monkeypatch.setattr(dict_watch, "CLOCK_COUNTS_WRITES", dict_watch._clock_counts_writes())
    test_a_write_that_was_not_told_of_is_not_accepted()


@pytest.mark.skipif(sys.version_info < (3, 12), reason="every dict's writes count there")
def test_no_dict_is_looked_at_while_none_is_written_to():
    with mock.patch.object(dict_watch, "dict_version", wraps=dict_watch.dict_version) as version:
        watch = DictWatch({"a": index} for index in range(100))
        watch.written()
        version.reset_mock()
        watch.written()
    assert version.call_count == 1
