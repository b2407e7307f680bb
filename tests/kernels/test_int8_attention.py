import pytest
import torch

from onediff_sd.kernels import attention
from onediff_sd.kernels import int8_attention as module
from onediff_sd.kernels.int8_attention import int8_attention, reference
from onediff_sd.kernels.jit.gpu import Gpu
from onediff_sd.kernels.quantize_keys import quantize_keys
from tests.kernels.common import DEVICE, ON_HOPPER, randn
from tests.models import relative_error


@pytest.fixture(params=["plain", pytest.param("flash", marks=ON_HOPPER)])
def dtype(request, monkeypatch):
    """Each kernel, with no reference behind it. The interpreter cannot compute in bfloat16."""
    monkeypatch.setattr(module, "reference", None)
    monkeypatch.setattr(module, "FEW_KEYS", 0)
    monkeypatch.setattr(module, "has_gluon", lambda gpu: request.param == "flash")
    return torch.bfloat16 if DEVICE == "cuda" else torch.float16


def tokens(batch, count, heads, dtype):
    """Each head of each has a size of its own, so that no scale can stand in for another."""
    sizes = 0.3 + torch.rand(batch, count, heads, 1, device=DEVICE)
    return (randn(batch, count, heads, 128) * sizes).to(dtype).transpose(1, 2)


def assert_is_attention(q, k, v, scale=None):
    """Each query's result is within two of bfloat16's roundings, unless one of its values sat on an edge of int8's."""
    actual = int8_attention(q, k, v, scale)
    keys, key_scale, gain = quantize_keys(k, q)
    keys = keys.double() * key_scale.repeat_interleave(64, 2)[..., None]
    gained = q.double() * gain
    step = gained.abs().amax(3, keepdim=True) / 127
    steps = gained / step
    on_an_edge = ((steps - steps.floor() - 0.5).abs() < 5e-5).any(3)
    expected = attention.reference(steps.round() * step, keys[:, :, : k.shape[2]], v.double(), scale)
    assert actual.dtype == v.dtype
    assert on_an_edge.float().mean() < 0.1
    assert (((actual - expected).norm(dim=-1) <= 2**-7 * expected.norm(dim=-1)) | on_an_edge).all()


@pytest.mark.parametrize(
    ("batch", "heads", "queries", "keys"),
    [
        (1, 1, 1, 1),
        (2, 2, 131, 67),
        (1, 3, 5, 128),
        pytest.param(3, 17, 988, 1001, marks=pytest.mark.gpu),
        pytest.param(2, 45, 1500, 30, marks=pytest.mark.gpu),
    ],
)
def test_awkward_shapes(dtype, batch, heads, queries, keys):
    assert_is_attention(*(tokens(batch, count, heads, dtype) for count in (queries, keys, keys)))


def test_operands_whose_heads_lie_apart_and_a_negative_scale(dtype):
    assert_is_attention(*(tokens(2, 70, 2, dtype).contiguous() for _ in range(3)), scale=-0.2)


@pytest.mark.parametrize("lead", [-500, 85, 130, 5000])
def test_a_key_far_from_the_other_scores(dtype, lead):
    q, k, v = (tokens(2, 1100, 40, dtype) if DEVICE == "cuda" else tokens(1, 70, 1, dtype) for _ in range(3))
    q[..., 0] = 0
    q[:, :, 7::192, 0] = 128**0.5
    k[:, :, 3, 0] = lead
    assert_is_attention(q, k, v)


@pytest.mark.parametrize("shared", [0, 20])
def test_it_is_within_2_percent_of_float_attention_whatever_the_keys_share(dtype, shared):
    q, k, v = randn(3, 1, 2, 130, 128, dtype=dtype)
    k += shared * randn(1, 2, 1, 128, dtype=dtype)
    exact = attention.reference(q.float(), k.float(), v.float())
    actual = int8_attention(q, k, v)
    assert 0.005 < relative_error(actual, exact) < 0.02
    assert relative_error(actual, reference(q, k, v)) < 0.005


@pytest.mark.parametrize("outlier", [1 / 256, 256])
def test_outlier_channels_on_one_side_do_not_drown_the_others(dtype, outlier):
    q, k, v = randn(3, 1, 2, 130, 128, dtype=dtype)
    q[..., :2] *= outlier
    k[..., :2] /= outlier
    assert relative_error(int8_attention(q, k, v), attention.reference(q.float(), k.float(), v.float())) < 0.03


def test_few_keys_stay_at_16_bits():
    q, k, v = (tokens(1, count, 2, torch.float16) for count in (70, 256, 256))
    assert torch.equal(int8_attention(q, k, v), attention.attention(q, k, v))


def test_a_nan_is_not_rounded_away(dtype):
    q, k, v = (tokens(1, 70, 2, dtype) for _ in range(3))
    q[0, 0, 3, 5] = k[0, 1, 10, 5] = torch.nan
    spoiled = int8_attention(q, k, v).isnan()
    assert spoiled[0, 1].all()
    assert spoiled[0, 0].any(1).nonzero().tolist() == [[3]]


@pytest.mark.gpu
def test_it_repeats_on_a_full_gpu(dtype):
    q, k, v = (tokens(2, 4607, 12, dtype) for _ in range(3))
    first = int8_attention(q, k, v)
    for _ in range(50):
        assert torch.equal(int8_attention(q, k, v), first)


@pytest.mark.parametrize(
    ("capability", "gluon", "suits"), [(86, False, True), (90, True, True), (90, False, False), (100, False, False)]
)
def test_the_gpus_that_take_it(monkeypatch, capability, gluon, suits):
    monkeypatch.setattr(module, "has_kernels", lambda device: True)
    monkeypatch.setattr(module, "has_gluon", lambda gpu: gluon)
    monkeypatch.setattr(module, "gpu_of", lambda device: Gpu(capability, 100))
    assert module.suits(torch.device("cuda"), torch.bfloat16, 128) == suits
