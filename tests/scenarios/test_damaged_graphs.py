"""Whatever has happened to a graph file, loading it gives our error and leaves the module as it was."""

import contextlib
import copy
import functools
import hashlib
import operator
import time
import zlib

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import onediff_sd as od
from onediff_sd.cli.inspection import describe_file
from onediff_sd.compiler import graph_file

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100, phases=[Phase.generate])
X = torch.linspace(-1, 1, 2 * 4 * 6 * 6).view(2, 4, 6, 6)
REMOVED = object()
OTHER_VALUES = [REMOVED, None, True, -1, 0, 7, 0.5, "", "x", [], [[]], ["x", 1], {}, {"node": 999}, {"x": 1}]


class Small(nn.Module):
    """Its graph has weights, a constant, sizes, a float and guards."""

    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(2, 4)
        self.conv = nn.Conv2d(4, 4, 3, padding=1)
        self.linear = nn.Linear(4, 2)

    def forward(self, x, scale):
        y = self.conv(self.norm(x)) * scale + x
        return {"out": self.linear(y.reshape(x.shape[0], 4, -1).mT) + torch.tensor([1.0, 2.0])}


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    path = tmp_path_factory.mktemp("graphs") / "good"
    module = od.oneflow_compile(Small())
    with torch.no_grad():
        module(X, 0.5)
    module.save_graph(path)
    return path


def assert_unused(module, path):
    with pytest.raises(od.GraphFileError, match="has not run yet"):
        module.save_graph(path)


def assert_refused(path, stored, cause=""):
    path.write_bytes(stored)
    module = od.oneflow_compile(Small())
    with pytest.raises(od.GraphFileError, match=f"{path.name}.*{cause}"):
        module.load_graph(path)
    assert_unused(module, path)


def checksummed(packed):
    return f"onediff_sd graph {graph_file.VERSION}\n{hashlib.sha256(packed).hexdigest()}\n".encode() + packed


@seeded
@given(st.data())
def test_a_truncated_or_lengthened_file(good, data):
    stored = good.read_bytes()
    assert_refused(good.with_name("short"), stored[: data.draw(st.integers(0, len(stored) - 1))])
    assert_refused(good.with_name("long"), stored + data.draw(st.binary(min_size=1)))


@seeded
@given(st.data(), st.integers(0, 7))
def test_a_flipped_bit(good, data, bit):
    stored = bytearray(good.read_bytes())
    version = stored.index(b"\n") - 1  # with another digit there, it is a whole file from another release
    stored[data.draw(st.integers(0, len(stored) - 1).filter(lambda index: index != version))] ^= 1 << bit
    assert_refused(good.with_name("flipped"), stored)


@seeded
@given(st.binary() | st.sampled_from([b"null", b"[]", b"{}", b'[["a", 1]]', b"[" * 100_000, b"1" * 10_000]))
def test_a_right_checksum_over_other_bytes(good, payload):
    for packed in (payload, zlib.compress(payload)):
        assert_refused(good.with_name("other"), checksummed(packed), "damaged")


def places(value, path=()):
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, member in members:
        yield (*path, key)
        yield from places(member, (*path, key))


def mutated(contents, place, value):
    contents = copy.deepcopy(contents)
    owner = functools.reduce(operator.getitem, place[:-1], contents)
    if value is REMOVED:
        del owner[place[-1]]
    else:
        owner[place[-1]] = value
    return contents


@pytest.mark.parametrize("run_warmup", [True, False])
@settings(seeded, max_examples=60)
@given(data=st.data(), value=st.sampled_from(OTHER_VALUES))
@torch.no_grad()
def test_a_right_checksum_over_mutated_contents(good, run_warmup, data, value):
    """Some mutations leave a sound file, which must run. Without a warm-up, the first call may be what finds one."""
    contents = graph_file.read(good)
    path = good.with_name("mutated")
    module = od.oneflow_compile(Small())
    everywhere = list(places(contents))
    depth = data.draw(
        st.sampled_from(sorted(set(map(len, everywhere))))
    )  # so that the leaves do not crowd out the rest
    place = data.draw(st.sampled_from([place for place in everywhere if len(place) == depth]))
    graph_file.write(path, mutated(contents, place, value))
    with contextlib.suppress(od.GraphFileError):
        describe_file(path)
    try:
        module.load_graph(path, run_warmup=run_warmup)
    except od.GraphFileError:
        assert_unused(module, path)
        return
    with contextlib.nullcontext() if run_warmup else contextlib.suppress(od.GraphFileError):
        module(X, 0.5)
    torch.testing.assert_close(module(X, 0.5), module(X, 0.5), equal_nan=True)


@pytest.mark.parametrize(
    "op", ["aten.from_file.default", "aten.add_.Tensor", "os.system", "__class__.__init__.__call__"]
)
def test_an_op_that_no_graph_may_hold(good, op):
    contents = graph_file.read(good)
    path = good.with_name("forbidden")
    next(node for node in contents["captures"][0]["nodes"] if node["op"].startswith("aten."))["op"] = op
    graph_file.write(path, contents)
    assert_refused(path, path.read_bytes(), "damaged")


def test_a_huge_file_is_refused_quickly(good):
    path = good.with_name("huge")
    with path.open("wb") as file:
        file.write(good.read_bytes())
        file.truncate(16 << 30)  # a hole, which takes no room
    start = time.process_time()
    with pytest.raises(od.GraphFileError, match="over 256 MB"):
        od.oneflow_compile(Small()).load_graph(path)
    assert time.process_time() - start < 5
    path.unlink()


def test_a_small_file_that_unpacks_past_the_limit(good, monkeypatch):
    path = good.with_name("large")
    contents = graph_file.read(good) | {"padding": " " * (2 << 20)}
    graph_file.write(path, contents)
    monkeypatch.setattr(graph_file, "MAX_BYTES", 1 << 20)
    with pytest.raises(od.GraphFileError, match="would hold over 1 MB"):
        graph_file.write(path, contents)
    assert_refused(path, path.read_bytes(), "damaged")
