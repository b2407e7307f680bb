"""What we assume of a library's code does not hold for a user's patch of it."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention import FeedForward
from diffusers.models.upsampling import Upsample2D
from torch import nn

import onediff_sd as od
from onediff_sd.bench.transformer_architectures import Size, step_arguments, transformer
from tests import models
from tests.models import relative_error
from tests.scenarios.twins import DTYPES, denoise, unet_inputs


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def triple_where(condition, kind, monkeypatch):
    own = kind.forward

    @functools.wraps(own)
    def forward(self, x, *args):
        return own(self, x, *args) * (3 if condition(x) else 1)

    monkeypatch.setattr(kind, "forward", forward)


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
def test_flux_whose_patch_tells_one_sample_from_many(batches, monkeypatch):
    triple_where(lambda x: x.shape[0] == 1, FeedForward, monkeypatch)
    plain = transformer("flux", depth=2, tiny=True)
    compiled = od.oneflow_compile(copy.deepcopy(plain))
    for batch in batches:
        arguments = step_arguments("flux", plain, Size(64, 64, text=4), batch=batch)
        assert relative_error(compiled(**arguments)[0], plain(**arguments)[0]) < 1e-5, batch


def test_a_patched_upsampler_that_tests_its_size(monkeypatch):
    triple_where(lambda x: x.shape[-1] > 6, Upsample2D, monkeypatch)
    assert_unet_is_right(models.unet(), [(2, 8, 8), (2, 16, 16)])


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


def test_a_patch_of_pytorch_leaves_one_graph_for_every_size(monkeypatch):
    own = F.layer_norm
    monkeypatch.setattr(F, "layer_norm", lambda *args, **kwargs: own(*args, **kwargs) / 2)
    compiled = assert_unet_is_right(models.unet(), [(2, 8, 8), (3, 16, 12)])
    assert compiled.graph_stats().graphs == 1
