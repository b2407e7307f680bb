from unittest import mock

import pytest
import torch

from onediff_sd.kernels import merge_lora as module
from onediff_sd.kernels.int8 import Int8Weight, along
from onediff_sd.kernels.merge_lora import Factors, Merge, merge_loras
from tests.kernels.common import DEVICE, DTYPES, assert_matches, randn
from tests.models import projection

SHAPES = [(35, 300), (20, 24, 3, 3), (7, 5, 1, 1)]


@pytest.fixture(autouse=True)
def without_the_reference(monkeypatch):
    monkeypatch.setattr(module, "reference", None)


def merge_lora(out, weight, up, down):
    merge_loras([Merge(out, weight, [Factors(up, down)])])


def weight_and_factors(shape, rank, size, dtype=torch.float16):
    weight = randn(*shape, dtype=dtype).movedim(1, -1).contiguous().movedim(-1, 1)
    up = randn(shape[0], rank, dtype=torch.float32) * size / rank**0.5
    down = randn(rank, *shape[1:])
    return weight, up, down, (up.double() @ down.flatten(1).double()).view(shape)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rank", [1, 40])
@pytest.mark.parametrize("shape", SHAPES)
def test_floats(shape, rank, dtype):
    weight, up, down, delta = weight_and_factors(shape, rank, 0.3, dtype)
    out = torch.empty_like(weight)
    merge_lora(out, weight, up, down)
    assert_matches(out, (weight + delta).to(dtype))


def merged(shape, size):
    floats, up, down, delta = weight_and_factors(shape, 4, size)
    weight = Int8Weight.from_float(floats, torch.rand(shape[1], device=DEVICE) + 0.5, static=False)
    out = weight.clone()
    merge_lora(out, weight, up, down)
    return weight, out, delta


@pytest.mark.parametrize("shape", SHAPES)
def test_a_strong_change_widens_the_scales_and_is_within_a_step(shape):
    weight, out, delta = merged(shape, 2.0)
    step = along(out.scale, 0, delta) * along(out.gain, 1, delta)
    assert ((out.dequantize() - weight.dequantize() - delta).abs() <= 1.2 * step).all()
    assert out.sums is None or torch.equal(out.sums, out.values.sum((1, 2, 3), dtype=torch.int32))


def test_a_change_far_below_a_step_keeps_its_effect():
    weight, out, delta = merged((128, 512), 0.002)
    assert projection(out.dequantize() - weight.dequantize(), delta) == pytest.approx(1, abs=0.06)


def test_several_loras_add_up_at_their_strengths():
    weight, up, down, first = weight_and_factors((35, 304), 40, 0.3)
    _, other_up, other_down, second = weight_and_factors((35, 304), 3, 0.3)
    out = torch.empty_like(weight)
    merge_loras([Merge(out, weight, [Factors(up, down, 0.7), Factors(other_up, other_down, -2)])])
    assert_matches(out, (weight + 0.7 * first - 2 * second).half())


def test_weights_merged_together_are_as_each_alone(monkeypatch):
    def new_merge(shape, rank):
        floats, up, down, _ = weight_and_factors(shape, rank, 0.5)
        weight = Int8Weight.from_float(floats, torch.rand(shape[1], device=DEVICE) + 0.5, static=False)
        return Merge(weight.clone(), weight, [Factors(up.half(), down, rank / 3)])

    merges = [new_merge((70, 32), 2), new_merge((8, 16, 3, 3), 33), new_merge((33, 144), 4)]
    alone = [merge._replace(out=merge.out.clone()) for merge in merges]
    for merge in alone:
        merge_loras([merge])
    monkeypatch.setattr(module, "launch", launch := mock.Mock(wraps=module.launch))
    merge_loras(merges)
    assert launch.call_count == 1
    for merge, expected in zip(merges, alone):
        assert not torch.equal(merge.out.values, merge.weight.values)
        assert all(map(torch.equal, merge.out.tensors(), expected.out.tensors()))


def test_factors_of_another_size_are_refused():
    weight, up, down, _ = weight_and_factors((35, 300), 4, 0.3)
    for factors in ((up[1:], down), (up, down[:, 1:]), (up[:, 1:], down)):
        with pytest.raises(ValueError, match="do not make"):
            merge_lora(torch.empty_like(weight), weight, *factors)
