"""The ways that transformers write their norms, gates and rotary embeddings, and formulas that only look alike."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from onediff_sd.backends.fused import OpByOp
from onediff_sd.compiler.passes import norms, residuals
from onediff_sd.kernels.jit import gpu, language
from tests.compiler.common import Function, ops_of, pair
from tests.models import relative_error

VIEWS = {"reshape", "unflatten", "slice", "unsqueeze", "select", "detach", "real", "imag"}


def rms_norm(x, power=2, axis=-1, of=None, eps=0.1):
    return (x * torch.rsqrt((x if of is None else of).float().pow(power).mean(axis, keepdim=True) + eps)).to(x.dtype)


def by_channel(x, cos, sin, groups=None):
    real, imaginary, *_ = (x.unflatten(-1, (-1, 2)) if groups is None else groups).unbind(-1)
    return (x.float() * cos + torch.stack([-imaginary, real], -1).flatten(x.ndim - 1).float() * sin).to(x.dtype)


def by_pair(x, cos, sin, starts=(0, 1), odd_sin=None):
    (real, imaginary), out = x.unflatten(-1, (-1, 2)).unbind(-1), torch.zeros_like(x)
    out[..., starts[0] :: 2] = real * cos - imaginary * sin
    out[..., starts[1] :: 2] = real * (sin if odd_sin is None else odd_sin) + imaginary * cos
    return out


def as_complex(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns).flatten(3).type_as(x)


def heads(x):
    return x.unflatten(2, (4, 8))


def joined(x):
    return torch.cat([rms_norm(heads(x[:, :1])), rms_norm(heads(x[:, 1:]))], 1)


def turned_and_read(x, turns):
    return as_complex(x, turns) + x


def gated(m, x, gate):
    return (x.float() + m.linear(x) * gate).type_as(x)


def read_twice(m, x, gate):
    total = x.float() + m.linear(x) * gate
    return total.type_as(x) + total


def modulated(x, slope, shift):
    return (F.layer_norm(x.float(), (32,)) * slope + shift).type_as(x)


# `x` is [2, 4, 32], and so are `a` and `b`, in float32. `turns` is complex, [4, 4, 4].
FUSED = {
    "written-out norm": (lambda m, x, a, b, turns: m.weight * rms_norm(x), ["layer_norm"]),
    "modulated RMSNorm": (lambda m, x, a, b, turns: rms_norm(x) * x[:, :1] + x[:, 1:2], ["layer_norm"]),
    "norm in float32": (lambda m, x, a, b, turns: modulated(x, a[:, :1], b[:, :1]), ["layer_norm"]),
    "one slope, many shifts": (lambda m, x, a, b, turns: modulated(x, a[0, 0], b[:, :1]), ["layer_norm"]),
    "norm of heads": (lambda m, x, a, b, turns: F.layer_norm(heads(x).float(), (8,)).to(x.dtype), ["norm_rotary"]),
    "gate in float32": (lambda m, x, a, b, turns: gated(m, x, a[:, :1]), ["linear+residual"]),
    "gate before a norm": (
        lambda m, x, a, b, turns: m.norm(gated(m, x, a[:, :1])),
        ["linear", "layer_norm+skip", "getitem"],
    ),
    "by channel": (lambda m, x, a, b, turns: by_channel(m.norm(x), a, b), ["norm_rotary"]),
    "by pair": (
        lambda m, x, a, b, turns: by_pair(heads(m.norm(x)), a[:1, :, None, :4], b[:1, :, None, :4]),
        ["repeat_interleave", "repeat_interleave", "norm_rotary"],
    ),
    "joined streams": (
        lambda m, x, a, b, turns: torch.cat([heads(m.linear(x[:, :1])), as_complex(heads(x), turns[:, :1])], 1),
        ["linear", "repeat_interleave", "repeat_interleave", "join_streams"],
    ),
    "joined, then turned": (
        lambda m, x, a, b, turns: by_channel(joined(x), a[:, :, None, :8], b[:, :, None, :8]),
        ["join_streams"],
    ),
    "complex": (
        lambda m, x, a, b, turns: as_complex(rms_norm(heads(x)), turns[:, :1]),
        ["repeat_interleave", "repeat_interleave", "norm_rotary"],
    ),
}
ALIKE = {
    "fourth power": lambda m, x, a, b, turns: rms_norm(x, power=4),
    "mean over tokens": lambda m, x, a, b, turns: rms_norm(x, axis=1),
    "mean of another": lambda m, x, a, b, turns: rms_norm(x, of=a),
    "default eps": lambda m, x, a, b, turns: F.rms_norm(x, (32,)),
    "eps for each element": lambda m, x, a, b, turns: rms_norm(x, eps=a.abs()),
    "norm over two axes": lambda m, x, a, b, turns: F.layer_norm(x, x.shape[1:]),
    "float32 input, rounded": lambda m, x, a, b, turns: F.layer_norm(a, (32,)).to(x.dtype),
    "result left wide": lambda m, x, a, b, turns: rms_norm(x) * a[0, 0],
    "mask for a slope": lambda m, x, a, b, turns: rms_norm(x) * (a[0, 0] > 0) * (b[:, :1] > 0),
    "shift before slope": lambda m, x, a, b, turns: (rms_norm(x) + x[:, :1]) * x[:, 1:2],
    "slope for each token": lambda m, x, a, b, turns: modulated(x, a, b),
    "two slopes": lambda m, x, a, b, turns: m.norm(x) * x[:, :1],
    "gate left wide": lambda m, x, a, b, turns: m.linear(x) * a[:, :1],
    "gate for each token": lambda m, x, a, b, turns: gated(m, x, a),
    "gate of a number": lambda m, x, a, b, turns: (a + m.linear(x).float() * 2).type_as(x),
    "gate and alpha": lambda m, x, a, b, turns: torch.add(x.float(), m.linear(x) * a[:, :1], alpha=2).type_as(x),
    "one residual for all tokens": lambda m, x, a, b, turns: (x[:, :1].float() + m.linear(x) * a[:, :1]).type_as(x),
    "gate after a residual": lambda m, x, a, b, turns: (x.float() + (x + m.linear(x)) * a[:, :1]).type_as(x),
    "gate on one token": lambda m, x, a, b, turns: (x.float() + m.linear(x[:, :1]) * a[:, :1]).type_as(x),
    "shifted, then turned": lambda m, x, a, b, turns: by_channel(m.norm(x) + m.weight, a, b),
    "pairs of another": lambda m, x, a, b, turns: by_channel(x, a, b, groups=x.flip(1).unflatten(-1, (-1, 2))),
    "angle for each sample": lambda m, x, a, b, turns: by_channel(x, a[:, :1], b[:, :1]),
    "angle of a number": lambda m, x, a, b, turns: by_channel(x, 0.6, 0.8),
    "tables of two axes": lambda m, x, a, b, turns: by_channel(x, a[0], b[0]),
    "pairs out of fours": lambda m, x, a, b, turns: by_channel(x, a, b, groups=x.reshape(1, 4, 16, 4)),
    "tables of two shapes": lambda m, x, a, b, turns: by_channel(x, a, b[:1]),
    "modulated, then turned": lambda m, x, a, b, turns: by_channel(rms_norm(x) * x[:, :1], a, b),
    "halves swapped": lambda m, x, a, b, turns: by_pair(heads(x), a[..., None, :4], b[..., None, :4], starts=(1, 0)),
    "one half twice": lambda m, x, a, b, turns: by_pair(heads(x), a[..., None, :4], b[..., None, :4], starts=(1, 1)),
    "two sines": lambda m, x, a, b, turns: by_pair(heads(x), *[a[..., None, :4]] * 2, odd_sin=b[..., None, :4]),
    "angle for each head": lambda m, x, a, b, turns: as_complex(heads(x), turns),
    "heads' angles for all tokens": lambda m, x, a, b, turns: as_complex(heads(x), turns[0]),
    "real factor": lambda m, x, a, b, turns: as_complex(heads(x), a[0, :, None, :4]),
    "streams of two types": lambda m, x, a, b, turns: torch.cat([rms_norm(heads(x)), rms_norm(heads(a))], 1),
    "joined, turned and read": lambda m, x, a, b, turns: turned_and_read(joined(x), turns[:, :1]),
    "joined, normed and turned": lambda m, x, a, b, turns: as_complex(rms_norm(joined(x)), turns[:, :1]),
    "turned before and after joining": lambda m, x, a, b, turns: as_complex(
        torch.cat([rms_norm(heads(x[:, :1])), as_complex(heads(x[:, 1:]), turns[1:, 1:2])], 1), turns[:, :1]
    ),
    "three streams": lambda m, x, a, b, turns: torch.cat([rms_norm(heads(x))] * 3, 1),
    "streams without heads": lambda m, x, a, b, turns: torch.cat([by_channel(x, a, b)] * 2, 1),
    "joined along the heads": lambda m, x, a, b, turns: torch.cat([rms_norm(heads(x)), heads(m.linear(x))], 2),
    "conjugate": lambda m, x, a, b, turns: as_complex(heads(x), turns[:, :1].conj()),
    "norm of a whole sample": lambda m, x, a, b, turns: by_pair(
        rms_norm(x.flatten(1)).unflatten(-1, (4, 4, 8)), a[..., None, :4], b[..., None, :4]
    ),
}


@pytest.fixture(params=[torch.float16, torch.float32], ids=str)
def checked(request, device, monkeypatch):
    """Compiles a formula, and holds it against PyTorch."""
    monkeypatch.setattr(residuals, "CUBLAS_ELEMENTS", 64)

    def check(formula):
        def of_known_widths(m, *arguments):
            assert [x.shape[-1] for x in arguments] == [32, 32, 32, 4]  # only these are fused, as weights fix them
            return formula(m, *arguments)

        module = Function(of_known_widths, norm=nn.RMSNorm(32, 0.1), linear=nn.Linear(32, 32))
        module.weight, module.norm.weight = map(nn.Parameter, torch.randn(2, 32))
        compiled, plain = pair(module.to(request.param), device)
        x, a, b = (torch.randn(2, 4, 32, device=device) + 0.5 for _ in range(3))
        arguments = x.to(request.param), a, b, torch.randn(4, 4, 4, dtype=torch.complex64, device=device)
        results = [compiled(*arguments)]
        expected = plain(*arguments)
        if language.INTERPRETED:  # the references would take arguments that the kernels cannot
            monkeypatch.setattr(gpu, "has_kernels", lambda device: True)
            monkeypatch.delattr(OpByOp, "prepare")
            results.append(compiled(*arguments))
        for actual in results:
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            assert relative_error(actual, expected) < 2e-3
        return compiled

    return check


@pytest.mark.parametrize("name", FUSED)
def test_a_spelling_runs_on_fused_ops(checked, name):
    formula, ops = FUSED[name]
    assert [op for op in ops_of(checked(formula)) if op not in VIEWS] == ops


@pytest.mark.parametrize("name", ALIKE)
def test_a_formula_that_looks_alike_keeps_its_meaning(checked, name):
    checked(ALIKE[name])


def test_a_gemm_is_computed_once_when_its_gated_sum_has_two_readers(checked):
    ops = ops_of(checked(lambda m, x, a, b, turns: read_twice(m, x, a[:, :1])))
    assert sum(op.startswith("linear") for op in ops) == 1


@pytest.mark.parametrize("mask", [lambda a: a[0, 0] > 0, lambda a: a[:, :1] > 0], ids=["shared", "for each sample"])
def test_a_slope_that_is_not_of_floats_is_left_to_pytorch(checked, mask):
    assert "mul" in ops_of(checked(lambda m, x, a, b, turns: rms_norm(x) * mask(a)))


def test_a_norm_too_wide_for_registers_is_left_to_pytorch(checked, monkeypatch):
    monkeypatch.setattr(norms, "MAX_CHANNELS", 31)
    assert "rsqrt" in ops_of(checked(lambda m, x, a, b, turns: rms_norm(x)))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_a_norm_with_a_float64_weight_is_left_to_pytorch(checked):
    assert "rms_norm" in ops_of(checked(lambda m, x, a, b, turns: F.rms_norm(x, (32,), a[0, 0].double(), 0.1)))
