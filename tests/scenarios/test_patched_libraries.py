"""What we assume of a library's code does not hold for a user's patch of it."""

import copy
import functools
import math
from collections import namedtuple
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import wrapt
from diffusers.models import attention_dispatch, embeddings
from diffusers.models.attention import FeedForward
from diffusers.models.attention_processor import AttnProcessor2_0
from diffusers.models.unets.unet_2d_blocks import CrossAttnUpBlock2D, UpBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import onediff_sd as od
from onediff_sd.bench.transformer_architectures import Size, step_arguments, transformer
from tests import models
from tests.models import relative_error
from tests.scenarios.twins import DTYPES, denoise, unet_inputs


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def with_wraps(own, call):
    return functools.wraps(own)(lambda *args, **kwargs: call(own, *args, **kwargs))


def under_no_grad(own, call):
    return torch.no_grad()(with_wraps(own, call))


def with_wrapt(own, call):
    return wrapt.FunctionWrapper(own, lambda bound, _, args, kwargs: call(bound, *args, **kwargs))


def from_a_package_named_like_torch(own, call):
    return eval("lambda *args, **kwargs: call(own, *args, **kwargs)", {"__name__": "torch_tricks"} | locals())


def as_autograd_function(own, call):
    class Patch(torch.autograd.Function):
        @staticmethod
        def forward(_, *args):
            return call(own, *args)

    return Patch.apply


WAYS = [with_wraps, under_no_grad, with_wrapt, from_a_package_named_like_torch]


def triple_where(condition, owner, monkeypatch, name="forward", way=with_wraps):
    def call(own, *args, **kwargs):
        x = next(value for value in args if isinstance(value, torch.Tensor))
        return own(*args, **kwargs) * (3 if condition(x) else 1)

    monkeypatch.setattr(owner, name, way(vars(owner)[name], call))


def assert_unet_is_right(plain, shapes):
    compiled = od.oneflow_compile(copy.deepcopy(plain))
    for shape in shapes:
        inputs = unet_inputs(plain, shape)
        assert relative_error(denoise(compiled, *inputs), denoise(plain, *inputs)) < 1e-4, shape
    return compiled


@pytest.mark.parametrize("batches", [(1, 2), (2, 1)])
def test_a_unet_whose_patch_tells_one_sample_from_many(batches, monkeypatch):
    triple_where(lambda x: x.shape[0] == 1, FeedForward, monkeypatch)
    assert_unet_is_right(models.unet(), [(batch, 8, 8) for batch in batches])


@pytest.mark.parametrize("batches", [(1, 2), (2, 1)])
@pytest.mark.parametrize("way", WAYS)
def test_flux_whose_patch_tells_one_sample_from_many(batches, way, monkeypatch):
    triple_where(lambda x: x.shape[0] == 1, FeedForward, monkeypatch, way=way)
    plain = transformer("flux", depth=2, tiny=True)
    compiled = od.oneflow_compile(copy.deepcopy(plain))
    for batch in batches:
        arguments = step_arguments("flux", plain, Size(64, 64, text=4), batch=batch)
        assert relative_error(compiled(**arguments)[0], plain(**arguments)[0]) < 1e-5, batch


@pytest.mark.parametrize(
    ("owner", "name", "way"),
    [(Upsample2D, "forward", under_no_grad), (F, "interpolate", with_wraps), (nn.Conv2d, "_conv_forward", with_wraps)],
)
def test_a_patch_that_tests_a_size_inside_an_upsampler(owner, name, way, monkeypatch):
    triple_where(lambda x: x.shape[-1] in (6, 12), owner, monkeypatch, name, way)
    assert_unet_is_right(models.unet(), [(2, 8, 8), (2, 12, 12), (2, 16, 16)])


@pytest.mark.parametrize(
    ("owner", "name"),
    [(CrossAttnUpBlock2D, "forward"), (UpBlock2D, "forward"), (Upsample2D, "forward"), (F, "interpolate")],
)
def test_a_patch_that_tells_upsampling_to_a_size_from_doubling(owner, name, monkeypatch):
    def call(own, *args, **kwargs):
        to_a_size = any(isinstance(value, torch.Size) for value in (*args, *kwargs.values()))
        return own(*args, **kwargs) * (3 if to_a_size else 1)

    monkeypatch.setattr(owner, name, with_wraps(vars(owner)[name], call))
    assert_unet_is_right(models.unet(), [(2, 8, 8), (2, 9, 9)])


def test_a_patched_unet_sees_its_own_number_of_upsamplers(monkeypatch):
    def call(own, unet, *args, **kwargs):
        return (own(unet, *args, **kwargs)[0] * unet.num_upsamplers,)

    plain = models.unet()
    monkeypatch.setattr(type(plain), "forward", with_wraps(type(plain).forward, call))
    assert_unet_is_right(plain, [(2, 8, 8)])


def test_one_wrapper_whose_first_call_has_no_tensor(monkeypatch):
    def wrapped(own):
        def wrapper(*args, **kwargs):
            result = own(*args, **kwargs)
            return result * 3 if torch.is_tensor(result) and result.shape[0] == 1 else result

        return wrapper

    monkeypatch.setattr(embeddings, "math", SimpleNamespace(log=wrapped(math.log)))
    monkeypatch.setattr(F, "gelu", wrapped(F.gelu))
    assert_unet_is_right(models.unet(), [(2, 8, 8), (1, 8, 8)])


def test_a_users_processor_leaves_one_graph_for_every_size():
    class Options(dict):
        def __init__(self, **given):
            self.given = given

        def values(self):  # it fails before `__init__` has run
            return self.given.values()

    class Processor(AttnProcessor2_0):
        def __call__(self, attention, x, encoder_hidden_states=None, attention_mask=None):
            return super().__call__(attention, x, encoder_hidden_states) * sum(Options(scale=1.5).values())

    plain = models.unet()
    plain.set_attn_processor(Processor())
    compiled = assert_unet_is_right(plain, [(2, 8, 8), (2, 9, 8), (3, 8, 11), (64, 8, 8)])
    assert compiled.graph_stats().captures == ["first call"]


def test_code_that_can_test_no_size_is_no_reason_for_a_second_graph(monkeypatch):
    """As when diffusers asks `packaging` for PyTorch's version, or PyTorch puts tensors in a named tuple."""
    pair = namedtuple("Pair", "number tensor")
    monkeypatch.setattr(embeddings, "math", SimpleNamespace(log=lambda x: pair(math.log(x), torch.zeros(1)).number))
    plain = models.unet()
    compiled = od.oneflow_compile(plain)
    for batch in (2, 1):
        denoise(compiled, *unet_inputs(plain, (batch, 8, 8)))
    assert compiled.graph_stats().captures == ["first call"]


def scaled_attention(module, query, key, value, *args, factor, **kwargs):
    return sdpa_attention_forward(module, query, key, value * factor, *args, **kwargs)


class Controller:
    def __init__(self, factor):
        self.settings = {"factor": factor}

    def __call__(self, *args, **kwargs):
        return scaled_attention(*args, **self.settings, **kwargs)


ATTENTIONS = {
    "a function": lambda factor: lambda *args, **kwargs: scaled_attention(*args, factor=factor, **kwargs),
    "a decorated one": lambda factor: torch.no_grad()(ATTENTIONS["a function"](factor)),
    "a partial": lambda factor: functools.partial(scaled_attention, factor=factor),
    "an object": Controller,
    "a method": lambda factor: Controller(factor).__call__,
}


@pytest.fixture(scope="module")
def encoder():
    return models.sd_pipeline().text_encoder


def assert_encoder_is_right(compiled, plain):
    ids = torch.arange(8)[None]
    assert relative_error(compiled(ids)[0], plain(ids)[0]) < 1e-5


@pytest.mark.parametrize("attention", ATTENTIONS.values(), ids=ATTENTIONS)
@pytest.mark.parametrize("mapping", ["_local_mapping", "_global_mapping"])
def test_an_attention_that_is_registered_with_transformers_after_a_call(encoder, mapping, attention):
    compiled = od.oneflow_compile(copy.deepcopy(encoder))
    for entries in ({}, {"sdpa": attention(2)}, {"sdpa": attention(3)}, {}):
        with mock.patch.dict(getattr(ALL_ATTENTION_FUNCTIONS, mapping), entries):
            assert_encoder_is_right(compiled, encoder)
    assert len(compiled.graph_stats().captures) == 3


def test_a_registered_attention_that_changes_and_then_goes(encoder):
    compiled = od.oneflow_compile(copy.deepcopy(encoder))
    controller = Controller(2)
    with mock.patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping, sdpa=controller):
        assert_encoder_is_right(compiled, encoder)
        controller.settings["factor"] = 3
        assert_encoder_is_right(compiled, encoder)
    assert_encoder_is_right(compiled, encoder)


def test_a_registered_attention_that_is_not_used_is_no_reason_for_a_capture(encoder):
    compiled = od.oneflow_compile(copy.deepcopy(encoder))
    for entries in ({}, {"unused": Controller(2)}):
        with mock.patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping, entries):
            assert_encoder_is_right(compiled, encoder)
    assert compiled.graph_stats().captures == ["first call"]


def test_an_attention_that_is_registered_with_diffusers_after_a_call():
    backends = attention_dispatch._AttentionBackendRegistry._backends
    native = attention_dispatch.AttentionBackendName.NATIVE
    plain = transformer("flux", depth=2, tiny=True)
    compiled = od.oneflow_compile(copy.deepcopy(plain))
    arguments = step_arguments("flux", plain, Size(64, 64, text=4))
    for entries in ({}, {native: with_wraps(backends[native], lambda own, **kwargs: own(**kwargs) * 3)}):
        with mock.patch.dict(backends, entries):
            assert relative_error(compiled(**arguments)[0], plain(**arguments)[0]) < 1e-5


def test_an_upsampler_whose_new_layer_tests_its_size():
    class TripleIfWide(nn.Module):
        def forward(self, x):
            return x * (3 if x.shape[-1] > 12 else 1)

    plain = models.unet()
    upsampler = plain.up_blocks[0].upsamplers[0]
    upsampler.conv = nn.Sequential(upsampler.conv, TripleIfWide())
    assert_unet_is_right(plain, [(2, 8, 8), (2, 16, 16)])


@pytest.mark.parametrize(
    "name",
    ["conv2d", "gelu", "group_norm", "interpolate", "layer_norm", "linear", "scaled_dot_product_attention", "silu"],
)
def test_a_patch_of_pytorch_is_not_applied_again_by_our_ops(device, name, monkeypatch):
    own = getattr(F, name)
    monkeypatch.setattr(F, name, lambda *args, **kwargs: own(*args, **kwargs) / 2)
    plain = models.unet().to(device, DTYPES[device.type])
    compiled = od.oneflow_compile(copy.deepcopy(plain))
    inputs = unet_inputs(plain)
    tolerance = 1e-4 if device.type == "cpu" else 0.01
    assert relative_error(denoise(compiled, *inputs), denoise(plain, *inputs)) < tolerance
    assert compiled.graph_stats().obstacle is None


@pytest.mark.parametrize("way", [*WAYS, as_autograd_function])
def test_a_patch_of_pytorch_applies_once_in_one_graph_for_every_size(way, monkeypatch):
    triple_where(lambda x: True, F, monkeypatch, "layer_norm", way)
    compiled = assert_unet_is_right(models.unet(), [(2, 8, 8), (3, 16, 12)])
    assert compiled.graph_stats().graphs == 1
