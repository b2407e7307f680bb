import copy
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import oneflow
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import onediff_sd as od
from tests.backends.oneflow.installed.common import graphs_of, pair
from tests.compiler.common import Function, agree, captures


def small():
    def forward(m, x):
        return m.norm(m.conv(x)) * m.keep * (m.strength + 1), m.conv.bias

    module = Function(forward, conv=nn.Conv2d(2, 4, 3), norm=nn.GroupNorm(2, 4))
    module.register_buffer("keep", torch.ones(4, 1, 1, dtype=torch.bool))
    module.register_buffer("strength", torch.tensor(0.5))
    return module


def image(side=6):
    return torch.randn(2, 2, side, side)


def negated(module):
    return {name: -x if x.is_floating_point() else x for name, x in module.state_dict().items()}


WRITES = {
    "in place": lambda m: m.conv.weight[0].neg_(),
    "through data": lambda m: m.conv.weight.data[1].add_(1),
    "a bias that is returned": lambda m: m.conv.bias.data.add_(1),
    "a boolean": lambda m: m.keep[0].logical_not_(),
    "a scalar": lambda m: m.strength.add_(1),
    "a state": lambda m: m.load_state_dict(negated(m)),
}
REPLACEMENTS = {
    "data": lambda m: setattr(m.conv.weight, "data", m.conv.weight.flip(0)),
    "a state assigned": lambda m: m.load_state_dict(negated(m), assign=True),
    "another layout": lambda m: m.to(memory_format=torch.channels_last),
    "another view": lambda m: setattr(m.conv.weight, "data", m.conv.weight.transpose(2, 3)),
    "off alignment": lambda m: setattr(m.conv.weight, "data", torch.arange(73.0).sin()[1:].view(4, 2, 3, 3)),
}


@pytest.mark.parametrize("use_graph", [True, False], ids=["graph", "eager"])
def test_no_change_of_a_weight_leaves_it_stale(use_graph):
    compiled, plain = pair(small(), use_graph=use_graph)
    agree(compiled, plain, image())
    for replace in REPLACEMENTS.values():
        replace(compiled), replace(plain)
        agree(compiled, plain, image())
        built = graphs_of(compiled)
        for write in WRITES.values():
            write(compiled), write(plain)
            agree(compiled, plain, image())
        assert graphs_of(compiled) == built
        assert [isinstance(graph, oneflow.nn.Graph) and graph.is_compiled for graph in built] == [use_graph]


def test_a_graph_without_inputs_follows_its_weight():
    compiled, plain = pair(Function(lambda m: m.table.exp(), table=nn.Parameter(torch.randn(3))))
    for _ in range(4):
        compiled.table.add_(1), plain.table.add_(1)
        agree(compiled, plain)


def test_replaced_weights_are_let_go():
    compiled, _ = pair(small())
    compiled(image(5)), compiled(image(6))
    old = StorageWeakRef(compiled.conv.weight.untyped_storage())
    compiled.load_state_dict(negated(compiled), assign=True)
    compiled(image(6)), compiled(image(6))
    assert old.expired()


def test_one_capture_serves_all_sizes_and_the_least_recently_used_graph_goes():
    compiled, plain = pair(small(), max_cached_graph_size=2)
    agree(compiled, plain, image(6))
    (first,) = graphs_of(compiled)
    for side in (7, 6, 8):
        agree(compiled, plain, image(side))
    assert len(graphs_of(compiled)) == 2
    assert graphs_of(compiled)[0] is first
    assert len(captures(compiled)) == 1


def test_a_float_is_an_input_of_the_graph():
    compiled, plain = pair(Function(lambda _, x, scale: x * scale))
    for scale in (0.3, 0.7, 1.9):
        agree(compiled, plain, image(), scale)
    assert len(graphs_of(compiled)) == 1


def test_a_built_graph_reports_an_index_out_of_range_and_goes_on():
    compiled, plain = pair(nn.Embedding(4, 3))
    agree(compiled, plain, torch.tensor([0, 3]))
    with pytest.raises(od.OneDiffError, match="out of range"):
        compiled(torch.tensor([0, 4]))
    agree(compiled, plain, torch.tensor([2, 1]))


def test_the_caller_owns_the_outputs():
    compiled, _ = pair(small())
    first = compiled(image())
    kept = copy.deepcopy(first)
    for _ in range(3):
        compiled(image())[1].zero_()
    torch.testing.assert_close((first, compiled.conv.bias), (kept, kept[1]))


def test_threads_build_and_run_side_by_side():
    pairs = [pair(small()) for _ in range(2)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda i: agree(*pairs[i % 2], image(5 + i % 3)), range(18)))


def test_a_graphs_threads_cannot_preempt_the_one_that_starts_a_run():
    compiled, _ = pair(small())
    compiled(image(5))
    before = set(Path("/proc/self/task").iterdir())
    policy = os.sched_getscheduler(0)
    compiled(image(6))
    started = set(Path("/proc/self/task").iterdir()) - before
    assert {os.sched_getscheduler(int(thread.name)) for thread in started} == {os.SCHED_BATCH}
    assert os.sched_getscheduler(0) == policy
