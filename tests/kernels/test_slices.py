"""In a batch, a transformer's modulation and streams are slices of wider tensors. Kernels read them where they lie."""

import functools

import pytest
import torch

from onediff_sd.kernels.layer_norm import layer_norm
from onediff_sd.kernels.linear import linear
from onediff_sd.kernels.quantize import quantize
from tests.kernels.common import assert_matches, consumer, operands, randn


def modulated_norm(adjust):
    weight, bias, gate = map(adjust, randn(3, 1, 3 * 48).chunk(3, -1))
    x, skip = randn(2, 3, 5, 48)
    return lambda: layer_norm(x, weight, bias, 1e-6, skip=skip, gate=gate)[0]


def gated_gemm(adjust):
    x, weight = operands((3, 45, 80), (176, 80), "measured", runs=135)
    return functools.partial(linear, x, weight, None, gate=adjust(randn(3, 1, 352)[..., 176:]))


def one_stream(adjust):
    return functools.partial(quantize, adjust(randn(3, 12, 48)[:, 5:]), consumer(48, "measured"))


@pytest.mark.parametrize("call", [modulated_norm, gated_gemm, one_stream])
def test_a_slice_is_not_copied(call, monkeypatch):
    torch.manual_seed(0)
    expected = call(torch.Tensor.contiguous)()
    torch.manual_seed(0)
    run = call(lambda view: view)
    run()  # a kernel's first run may be checked against its reference
    with monkeypatch.context() as patches:
        patches.setattr(torch.Tensor, "clone", lambda *_, **__: pytest.fail("copied"))
        actual = run()
    assert_matches(actual, expected)
