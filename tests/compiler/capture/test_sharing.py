"""A trace runs on copies. What the code reaches by two names must still be one thing."""

import types

import pytest
import torch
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


def test_a_variable_that_a_class_shares():
    assert od.oneflow_compile(sharing_a_variable()[0])(X).tolist() == [2, 2]


def test_a_variable_that_two_attributes_share_is_no_obstacle():
    compiled = od.oneflow_compile(sharing_a_variable()[1])
    assert compiled(X).tolist() == [2, 2]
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
