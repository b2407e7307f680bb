"""What we assume of a library's code does not hold for a user's patch of it."""

import copy
import functools

import pytest
import torch
from diffusers.models.attention import FeedForward
from diffusers.models.upsampling import Upsample2D
from torch import nn

import onediff_sd as od
from onediff_sd.bench.transformer_architectures import Size, step_arguments, transformer
from tests import models
from tests.models import relative_error
from tests.scenarios.twins import denoise, unet_inputs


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
