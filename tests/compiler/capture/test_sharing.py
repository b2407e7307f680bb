"""A trace runs on copies. What the code reaches by two names must still be one thing."""

import functools
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onediff_sd as od
from tests.compiler.common import Function

SETTINGS = types.SimpleNamespace(scale=1)
OPTIONS = {"scale": 1}
SCALES = [1]
X = torch.ones(2)


def attribute_then_global(m, x, given):
    m.settings.scale = 2
    y = x * SETTINGS.scale
    m.settings.scale = 1
    return y


def global_then_attribute(m, x, given):
    OPTIONS["scale"] = 2
    y = x * m.options["scale"]
    OPTIONS["scale"] = 1
    return y


def argument_then_attribute(m, x, given):
    given.append(2)
    y = x * m.scales[-1]
    given.pop()
    return y


def argument_then_global(m, x, given):
    given.append(2)
    y = x * SCALES[-1]
    given.pop()
    return y


@pytest.mark.parametrize(
    "function", [attribute_then_global, global_then_attribute, argument_then_attribute, argument_then_global]
)
def test_a_write_that_is_taken_back_reaches_every_name(function):
    scales = [1] if function is argument_then_global else SCALES
    compiled = od.oneflow_compile(Function(function, settings=SETTINGS, options=OPTIONS, scales=scales))
    assert compiled(X, SCALES).tolist() == [2, 2]
    assert "another name" in compiled.graph_stats().obstacle


def sharing_a_variable():
    """A module whose class reads it, and one whose attribute does."""
    scale = 1

    def flip():
        nonlocal scale
        scale = 3 - scale

    def flipped(m, x):
        m.flip()
        y = m.scaled(x)
        m.flip()
        return y

    class Scaling(Function):
        def scaled(self, x):
            return x * scale

    return Scaling(flipped, flip=flip), Function(flipped, flip=flip, scaled=lambda x: x * scale)


@pytest.mark.parametrize("module", sharing_a_variable(), ids=["class", "attribute"])
def test_a_variable_that_one_function_writes_and_another_reads(module):
    assert od.oneflow_compile(module)(X).tolist() == [2, 2]


def test_a_variable_that_two_attributes_write_is_no_obstacle():
    scale = 1

    def enter():
        nonlocal scale
        scale = 2

    def leave(x):
        nonlocal scale
        y = x * scale
        scale = 1
        return y

    compiled = od.oneflow_compile(Function(lambda m, x: m.enter() or m.leave(x), enter=enter, leave=leave))
    assert compiled(X).tolist() == [2, 2]
    assert compiled.graph_stats().obstacle is None


class Plain:
    size = 2


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, options={}):  # noqa: B006
        results = []
        results.append(function(*args, **options))
        return results[0]

    return wrapper


SENTINEL = object()
THING = Plain()
TABLE = {THING: True}
WEAK_TABLE = weakref.WeakKeyDictionary(TABLE)
WEAK_SET = weakref.WeakSet(TABLE)
THING_ID = id(THING)
IDS = {THING_ID: 1}
TANH_GELU = functools.partial(F.gelu, approximate="tanh")
WRAPPED = decorated(F.relu)
# An attribute, a question about it whose answer is yes, and whether that leaves one graph.
QUESTIONS = {
    "function": (F.relu, lambda value: value is F.relu, True),
    "among functions": (F.silu, lambda value: value in (F.relu, F.silu), True),
    "closure": (F.max_pool2d, lambda value: value == F.max_pool2d, True),
    "name": (WRAPPED, lambda value: value.__name__ == "relu" and hasattr(value, "__wrapped__"), True),
    "sentinel": (SENTINEL, lambda value: value is SENTINEL, False),
    "class of an array": (np.ones(1), lambda value: isinstance(value, np.ndarray) and not callable(value), True),
    "parameter": (nn.Parameter(X, requires_grad=False), lambda value: isinstance(value, nn.Parameter), True),
    "field of a shared object": (THING, lambda value: value.size == 2 and THING.size > 1, True),
    "field of a type": (np.dtype("float32"), lambda value: value.kind == "f", False),
    "closure with a dict": (WRAPPED, lambda value: value is WRAPPED, False),
    "partial": (TANH_GELU, lambda value: value is TANH_GELU, False),
    "object": (THING, lambda value: value == THING, False),
    "key": (THING, lambda value: TABLE.get(value), False),
    "weak key": (THING, lambda value: WEAK_TABLE.get(value), False),
    "weak member": (THING, lambda value: value in WEAK_SET, False),
    "id": (THING, lambda value: id(value) in IDS, False),
    "one id": (THING, lambda value: id(value) == THING_ID, False),
    "list": (SCALES, lambda value: value is SCALES, False),
    "tensor": (X, lambda value: value is X, False),
}


@pytest.mark.parametrize(("value", "question", "is_whole"), QUESTIONS.values(), ids=QUESTIONS)
def test_a_question_about_an_attribute_gets_its_true_answer(value, question, is_whole):
    compiled = od.oneflow_compile(Function(lambda m, x: x * 2 if question(m.value) else x, value=value))
    assert compiled(torch.ones(2)).tolist() == [2, 2]
    assert (compiled.graph_stats().obstacle is None) == is_whole


def counting_by_attribute(m, x):
    m.function.calls += 1
    return x * m.function.calls


def counting_by_name(m, x):
    counting_by_name.calls += 1
    return x * counting_by_name.calls


@pytest.mark.parametrize("count", [counting_by_attribute, counting_by_name])
def test_a_function_that_counts_in_an_attribute_advances_once_a_call(count):
    count.calls = 0
    compiled = od.oneflow_compile(Function(count))
    assert [compiled(X)[0].item() for _ in range(3)] == [1, 2, 3]


def test_a_generator_advances_once_a_call():
    module = Function(lambda m, x: x * torch.rand(2, generator=m.generator), generator=torch.Generator().manual_seed(1))
    compiled = od.oneflow_compile(module)
    expected = torch.Generator().manual_seed(1)
    assert all(torch.equal(compiled(X), torch.rand(2, generator=expected)) for _ in range(2))


def test_a_layer_as_a_key():
    layer = nn.ReLU()
    module = Function(lambda m, x: m.layer(x) * m.scales.get(m.layer, 1), layer=layer, scales={layer: 2})
    assert od.oneflow_compile(module)(X).tolist() == [2, 2]


def test_a_wrapped_forward_is_no_obstacle():
    class Layer(nn.Linear):
        @torch.no_grad()
        def forward(self, x, options={}):  # noqa: B006
            return super().forward(x) * options.get("scale", 1)

    layer = Layer(2, 2).requires_grad_(False)
    layer.forward = decorated(layer.forward)
    compiled = od.oneflow_compile(nn.Sequential(layer))
    torch.testing.assert_close(compiled(X), layer(X))
    assert compiled.graph_stats().obstacle is None


def test_reading_by_two_names_and_a_default_argument_are_no_obstacle():
    class Reading(nn.Module):
        def forward(self, x, scales=[3]):  # noqa: B006
            parts = []
            parts.append(x * scales[0] * self.settings.scale * SETTINGS.scale)
            return sum(parts)

    module = Reading()
    module.settings = SETTINGS
    compiled = od.oneflow_compile(module)
    assert compiled(X).tolist() == [3, 3]
    assert compiled.graph_stats().obstacle is None


def test_a_variable_that_is_set_only_later():
    def scaled(m, x):
        return x * scale if x.ndim == 2 else x + 1

    compiled = od.oneflow_compile(Function(scaled))
    assert compiled(X).tolist() == [2, 2]
    scale = 3
    assert compiled(X[None]).tolist() == [[3, 3]]
    assert compiled.graph_stats().obstacle is None
