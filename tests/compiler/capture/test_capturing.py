import collections
import copy
import dataclasses
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import onediff_sd as od
from onediff_sd.errors import notice_once
from tests.compiler.common import Function, agree, captures, pair


def test_one_capture_serves_every_size(device):
    compiled, plain = pair(Function(lambda m, x: m.layer(x).flatten(1)[:, : x.shape[1]], layer=nn.Linear(4, 6)), device)
    for shape in [(2, 3, 4), (5, 9, 4), (3, 2, 4), (2, 3, 4)]:
        agree(compiled, plain, torch.randn(shape, device=device))
    assert captures(compiled) == ["first call"]


@pytest.mark.parametrize("branch", [lambda n: n % 4 == 0, lambda n: n > 5, lambda n: n == 1, lambda n: n**0.5 > 2.2])
def test_a_branch_on_a_size_is_guarded(branch):
    compiled, plain = pair(Function(lambda _, x: x + 1 if branch(x.shape[0]) else x - 1))
    for size in (3, 8, 1, 7, 4, 0, 12, 5):
        agree(compiled, plain, torch.randn(size))


@pytest.mark.parametrize(
    "factor", [lambda n: n if isinstance(n, int) else 1, lambda n: np.sqrt(n), lambda n: {4: 1.5, 9: 2.5}[n]]
)
def test_code_that_needs_a_size_as_a_number_is_captured_for_each(factor):
    compiled, plain = pair(Function(lambda _, x: x * factor(x.shape[0])))
    for size in (4, 9, 4):
        agree(compiled, plain, torch.randn(size))
    assert len(captures(compiled)) == 2


@pytest.mark.parametrize("as_tensor", [torch.tensor, torch.as_tensor])
def test_a_size_made_into_a_tensor_stays_open(as_tensor):
    compiled, plain = pair(Function(lambda _, x: x / as_tensor(x.shape[0])))
    for size in (3, 5):
        agree(compiled, plain, torch.randn(size))
    assert captures(compiled) == ["first call"]


def test_a_size_that_no_tensor_op_reads(device):
    compiled, plain = pair(Function(lambda _, x, y: x * y.shape[0]), device)
    for size in (2, 3):
        agree(compiled, plain, torch.ones(2, device=device), torch.ones(size, device=device))


@pytest.mark.parametrize(
    "read", [lambda y: y.view(torch.uint8), lambda y: torch.view_as_complex(y.unflatten(2, (-1, 2))).abs()]
)
@pytest.mark.parametrize("dense", [torch.Tensor.contiguous, lambda y: torch.cat([y[:, :3], y[:, 3:]], 1)])
def test_bytes_are_read_as_another_type_whatever_the_strides(read, dense):
    agree(*pair(Function(lambda _, x: read(dense(x.transpose(1, 2))))), torch.randn(2, 4, 5))


def test_without_dynamic_each_size_is_captured():
    compiled, plain = pair(nn.Linear(4, 4), dynamic=False)
    for rows in (2, 3, 2):
        agree(compiled, plain, torch.randn(rows, 4))
    assert len(captures(compiled)) == 2


def test_floats_are_inputs(device):
    compiled, plain = pair(Function(lambda _, x, s: x if s == 0 else 1 - x * (2 * s) + x / s), device)
    for scale in (0.5, 0.25, 3.0, 0.0, -1.0):
        agree(compiled, plain, torch.randn(3, device=device), scale)
    assert len(captures(compiled)) == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x, s: x * s if isinstance(s, float) else x.exp(),
        lambda _, x, s: x * (s if isinstance(s, float) else 1.0),
        lambda _, x, s: F.leaky_relu(x, s),
        lambda _, x, s: x * np.sqrt(float(s)),
        lambda _, x, s: x.repeat(int(4 * s)),
    ],
)
def test_floats_that_cannot_be_inputs_are_guarded(function):
    compiled, plain = pair(Function(function))
    for scale in (0.5, 0.75, 0.5):
        agree(compiled, plain, torch.randn(5), scale)


STEPS = [
    lambda x: x + 1,
    lambda x: x.clone(),
    lambda x: x.contiguous(),
    lambda x: x.transpose(0, -1),
    lambda x: x[1:],
    lambda x: x[..., ::2],
    lambda x: x.chunk(2, -1)[0],
    lambda x: x.reshape(-1, 1),
    lambda x: x.mul_(2),
    lambda x: x.relu_(),
    lambda x: x[:1].zero_(),
    lambda x: x.copy_(x.flip(0)),
]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(0, len(STEPS) - 1), st.integers(0, 7)), max_size=7))
def test_views_and_writes_in_any_order(program):
    def run(_, x):
        values = [x * 1.5]
        for step, operand in program:
            values.append(STEPS[step](values[operand % len(values)]))
        return values

    agree(*pair(Function(run)), torch.randn(9, 6))


def test_constants_and_random_numbers(device):
    def run(_, x):
        return x * torch.tensor([1.0, -torch.inf], device=x.device) + torch.rand_like(x) - torch.rand_like(x)

    compiled, plain = pair(Function(run), device)
    for seed in range(3):
        x = torch.ones(2, device=device)
        results = []
        for module in (compiled, plain):
            torch.manual_seed(seed)
            results.append(module(x))
        torch.testing.assert_close(*results)


def test_autocast_is_part_of_the_call(device):
    compiled, plain = pair(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), device)
    x = torch.randn(3, 8, device=device)
    agree(compiled, plain, x)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(compiled(x), plain(x), rtol=0.03, atol=0.03)
    agree(compiled, plain, x)


@dataclasses.dataclass
class Result:
    doubled: torch.Tensor
    pair: tuple

    def __post_init__(self):
        self.doubled = 2 * self.doubled


Pair = collections.namedtuple("Pair", "first rest")


def test_results_keep_their_classes_through_a_file(tmp_path):
    module = Function(lambda m, x: Result(x[: m.n], Pair(x + 1, {0: [None, x.shape[0]]})), n=np.int64(1))
    x = torch.ones(3)
    first = od.oneflow_compile(module)
    second = od.oneflow_compile(module)
    first(x)
    first.save_graph(tmp_path / "graph")
    second.load_graph(tmp_path / "graph")
    result = second(x)
    assert (type(result), result.doubled.tolist(), result.pair.rest) == (Result, [2], {0: [None, 3]})
    assert captures(second) == []


OUTSIDE = torch.ones(3)


def count_calls(module, x):
    module.calls += 1
    return x


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (
            Function(lambda _, x: x if x.sum() > 0 else -x),
            r"(?s)at aten\.\w+.*tensor's values.*test_capturing.py, line \d+",
        ),
        (Function(lambda _, x: x.nonzero()), "at aten.nonzero.*tensor's values"),
        (Function(lambda _, x: x.add_(1)), r"writes into \*0"),
        (Function(lambda _, x: x + OUTSIDE), "no argument, parameter, buffer or attribute"),
        (Function(lambda m, x: x * m.table[0], table=np.ones(3)), "table is a ndarray"),
        (Function(count_calls, calls=0), "changes calls in a call"),
        (Function(lambda m, x: m.seen.append(x) or x, seen=[]), "changes seen.0 in a call"),
        (nn.BatchNorm1d(3), r"num_batches_tracked|\.eval\(\)"),
    ],
)
@torch.no_grad()
def test_what_cannot_be_captured_is_an_error_with_fullgraph_and_runs_in_python_without(module, message, caplog):
    with pytest.raises(od.CaptureError, match=message):
        od.oneflow_compile(module, options=od.OneflowCompileOptions(fullgraph=True))(torch.ones(2, 3))
    notice_once.cache_clear()
    compiled = od.oneflow_compile(copy.deepcopy(module))
    plain = copy.deepcopy(module)
    for x in torch.randn(4, 2, 3):
        torch.testing.assert_close(compiled(x.clone()), plain(x.clone()))
    assert re.search(message, caplog.text)
    assert len(caplog.records) == 1
