import pytest
import torch

from onediff_sd.kernels import linear as module
from onediff_sd.kernels.linear import linear, reference
from tests.kernels.common import DTYPES, ON_HOPPER, assert_matches, operands, randn

pytestmark = ON_HOPPER


@pytest.fixture(autouse=True)
def always_cooperative(monkeypatch):
    monkeypatch.setattr(module, "PERSISTENT_TILES", float("inf"))
    monkeypatch.setattr(module, "CUBLAS_ELEMENTS", float("inf"))
    monkeypatch.setattr(module, "COOPERATIVE_TILES", (0, float("inf")))
    monkeypatch.delattr(module, "launch_gemm")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ranges", [None, "measured"])
@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 16, 16), (131, 208, 1040), (4300, 1200, 96)])
def test_awkward_shapes(rows, columns, depth, ranges, dtype):
    x, weight = operands((2, rows, depth), (columns, depth), ranges, runs=2 * rows, dtype=dtype)
    bias = randn(columns, dtype=dtype)
    residual = randn(2, rows, 2 * columns, dtype=dtype)[..., columns:] / 4
    gate = randn(2, 1, columns, dtype=dtype) / 4
    for options in ({}, {"gelu": True}, {"residual": residual}, {"residual": residual, "gate": gate}):
        assert_matches(linear(x, weight, bias, **options), reference(x, weight, bias, **options))


@pytest.mark.parametrize("depth", [128, 1280, 5120])
def test_integer_sums_are_exact_and_repeat_on_a_full_gpu(depth):
    x, weight = operands((2048, depth), (1280, depth), "static", runs=1)
    weight.scale.fill_(2**-12)
    residual = randn(2048, 1280)
    exact = (x.values.double() @ weight.values.double().T * 2**-12).half() + residual
    for _ in range(50):
        assert torch.equal(linear(x, weight, None, residual), exact)
