"""A mode or a patched operator gets the plain module's result, and the graph returns when it goes."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests import models
from tests.compiler.common import Function, agree, captures, pair
from tests.models import relative_error
from tests.scenarios.twins import DTYPES, denoise, notices, unet_inputs

TOLERANCES = {"cpu": 1e-4, "cuda": 0.01}


class HalfAttention(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result / 2 if function is F.scaled_dot_product_attention else result


class HalfGelu(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        return result / 2 if op is torch.ops.aten.gelu.default else result


def halving(owner, name, way=lambda patch: patch):
    own = getattr(owner, name)

    def patch(*args, **kwargs):
        result = own(*args, **kwargs)
        return result / 2 if result.is_floating_point() else result

    return mock.patch.object(owner, name, way(patch))


INTERCEPTIONS = {
    "HalfAttention": HalfAttention,
    "HalfGelu": HalfGelu,
    "torch.cat": lambda: halving(torch, "cat"),
    "Tensor.contiguous": lambda: halving(Tensor, "contiguous"),
    "Tensor.clone": lambda: halving(Tensor, "clone", functools.partialmethod),
    "Tensor.__add__": lambda: halving(Tensor, "__add__"),
    "Tensor.__rsub__": lambda: halving(Tensor, "__rsub__"),
}


def unets(device):
    return pair(models.unet().to(dtype=DTYPES[device.type]), device)


def assert_agree(compiled, plain):
    inputs = unet_inputs(plain)
    assert relative_error(denoise(compiled, *inputs), denoise(plain, *inputs)) < TOLERANCES[plain.device.type]


@pytest.mark.parametrize("order", [(False, True), (True, False)], ids=["after a call", "before any"])
@pytest.mark.parametrize("name", INTERCEPTIONS)
def test_it_applies_once_and_only_while_it_lasts(device, name, order):
    compiled, plain = unets(device)
    for intercepts in order:
        with notices() as given, INTERCEPTIONS[name]() if intercepts else contextlib.nullcontext():
            assert_agree(compiled, plain)
        assert [name in notice for notice in given] == [True] * intercepts
    assert captures(compiled) == ["first call"]


@pytest.mark.parametrize("name", ["Tensor.clone", "HalfGelu"])
def test_a_graph_that_is_loaded_meanwhile_binds_no_weights(name, tmp_path):
    first, plain = unets(torch.device("cpu"))
    assert_agree(first, plain)
    first.save_graph(tmp_path / "graph")
    compiled, _ = pair(plain)
    with INTERCEPTIONS[name]():
        compiled.load_graph(tmp_path / "graph")
    assert compiled.graph_stats().rebinds == 0
    assert_agree(compiled, plain)
    assert captures(compiled) == []


def test_a_default_device_and_patches_of_what_we_never_run_leave_it_compiled(device, monkeypatch):
    compiled, plain = unets(device)
    inputs = unet_inputs(plain)
    for name in ("randn", "randn_like", "linspace"):
        monkeypatch.setattr(torch, name, lambda *_, **__: pytest.fail("it ran"))
    monkeypatch.setattr(Tensor, "__repr__", lambda _: "a tensor")
    with notices() as given, torch.device(device):
        assert relative_error(denoise(compiled, *inputs), denoise(plain, *inputs)) < TOLERANCES[device.type]
    assert (given, captures(compiled)) == ([], ["first call"])


def test_a_mode_that_asks_to_see_no_compiled_ops_leaves_it_compiled():
    class Onlooker(TorchDispatchMode):
        @classmethod
        def ignore_compile_internals(cls):
            return True

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **kwargs or {})

    compiled, plain = pair(Function(lambda _, x: x.sin()))
    with Onlooker():
        agree(compiled, plain, torch.randn(3))
    assert captures(compiled) == ["first call"]


INNER, _ = pair(Function(lambda _, x: x.sin()))


def test_our_own_tracer_is_no_cause_for_a_notice():
    compiled, plain = pair(Function(lambda _, x: INNER(x) + 1))
    with notices() as given:
        agree(compiled, plain, torch.randn(3))
    assert not any("PyTorch mode" in notice for notice in given)
