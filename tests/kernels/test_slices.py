"""In a batch, a transformer's modulation and streams are slices of wider tensors. Kernels read them where they lie."""

import functools

import pytest
import torch

from onediff_sd.kernels.jit.launch import dense_slices
from onediff_sd.kernels.layer_norm import layer_norm
from onediff_sd.kernels.linear import linear
from onediff_sd.kernels.quantize import quantize
from tests.kernels.common import DEVICE, assert_matches, consumer, operands, randn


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


@pytest.mark.parametrize("call", [modulated_norm, gated_gemm, one_stream])
def test_samples_that_lie_past_what_32_bits_reach(call):
    room = torch.empty(2**31 + 1024, dtype=torch.float16, device=DEVICE)  # of which a CPU touches a few pages
    starts = iter(range(0, 1024, 64))

    def far_apart(view):
        return room.as_strided(view.shape, (2**30, *view.stride()[1:]), next(starts)).copy_(view)

    torch.manual_seed(0)
    expected = call(torch.Tensor.contiguous)()
    torch.manual_seed(0)
    assert_matches(call(far_apart)(), expected)


def test_a_slice_that_tma_could_not_read_is_copied():
    for view in (randn(3, 24)[:, 1:17], randn(3, 20)[:, :16], randn(3, 32)[:, ::2]):
        copy = dense_slices(view)
        assert copy.is_contiguous()
        assert torch.equal(copy, view)
