import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import onediff_sd as od
from onediff_sd.backends.oneflow.table import TABLE, translation_of
from onediff_sd.kernels.int8 import FP8
from tests.backends.oneflow.installed.common import pair
from tests.compiler.common import Function, agree, graph_of
from tests.compiler.passes.test_simulate import LAYERS, quantized

attend = F.scaled_dot_product_attention

# `x` is floats of shape (2, 4, 5, 6), and `n` is integers from 0 to 3 of shape (2, 5).
CASES = {
    "functions": lambda x, n: [x.cos(), x.exp(), x.sigmoid(), x.sin(), x.tanh(), x.abs().sqrt(), x.abs().rsqrt(), -x],
    "functions of integers": lambda x, n: [n.sin(), n.sqrt(), -n, (n - 2).abs()],
    "activations": lambda x, n: [F.silu(x), F.relu(x), F.gelu(x), F.gelu(x, approximate="tanh"), x.softmax(1)],
    "arithmetic": lambda x, n: [x + x[0], x - 2, 1 - x, x * x[:, :1], x / 3, x / x[1], torch.add(x, x[0], alpha=3)],
    "promotion": lambda x, n: [n / 2, n * 0.5, n + n.int(), n * x[:, 0, :, 0], x * x[0, 0, 0, 0].double(), n / (n + 1)],
    "booleans": lambda x, n: [(x > 0) * x, (x > 0) + (x < -1), (x > 0) * (x < 1), (x > 0) * 2, (x > 0) == (x > 1)],
    "comparisons": lambda x, n: [n == 2, n != 2, n >= 1.5, n <= n[0], x < x[0], (n * 0.1) == 0.1],
    "rounding": lambda x, n: [(n - 1.5).round(), x.clamp(-1, 0), x.clamp(max=1), x.clamp_min(1e-30), n.clamp(0.5, 2)],
    "fp8": lambda x, n: [(y.clamp(-448, 448).to(FP8).float()) for y in (x * 200, x / 50, n * 0.0625 + 1, x * 0)],
    "casts": lambda x, n: [(x * 3).int(), n.bool(), n.to("cpu", float), n.type_as(x), n.to(device="cpu", copy=True)],
    "reductions": lambda x, n: [x.amax((-1, 1), True), x.mean(-2), x.mean((0, 1, 2, 3)), x.amax()],
    "argmax": lambda x, n: [n.argmax(-1), (n == 9).int().argmax(-1), x.argmax(1, True), x.argmax()],
    "reshaping": lambda x, n: [x.view(-1, 6), x.flatten(1), x.transpose(1, -1), x.permute(0, -1, 1, 2).reshape(2, -1)],
    "axes of one": lambda x, n: [x.unsqueeze(-1), x[:1].squeeze(0), x.squeeze(1), n[0, 0].reshape(1), n[0, 0][None]],
    "scalars": lambda x, n: [
        *((y := x[0, 0, 0, 0]).amax(0), y.mean(-1), y.argmax(0), y.softmax(0), y.transpose(0, -1), y.squeeze(0)),
        *(y.flatten(), y.permute(()), y.repeat(2), y.repeat(()), y.expand(()), F.embedding(n[0, 0], x[0, 0])),
    ],
    "repeating": lambda x, n: [x[:, :1].expand(3, -1, 2, -1, -1), n.repeat(2, 1, 3), n[0, 0].expand(3)],
    "slices": lambda x, n: [x[:, 1:, ::2, :-1], x[-1], x[..., 2], x[:, -9:9], n[1, -1], x.transpose(0, 2)[1:3] * 2],
    "pieces": lambda x, n: [*x.chunk(2, -1), *x.chunk(4, -1), *x.split(2, 2)],
    "joining": lambda x, n: [torch.cat([x, x[:, :1]], 1), torch.concat([n, x[:, 0, 0]], -1), torch.cat([x])],
    "padding": lambda x, n: [F.pad(x, (0, 1, 0, 1)), F.pad(n, (2, 0), value=7)],
    "lookups": lambda x, n: [F.embedding(n, x[0, 0]), x[torch.arange(2), n[:, 0] - 4], x[1][n.int()], x[0][n, n[0]]],
    "products": lambda x, n: [F.linear(x, w := x[0, 0], w[:, 0]), F.linear(w[0], w), x @ x[0].transpose(1, 2)],
    "convolutions": lambda x, n: [
        F.conv2d(x, x[..., :3, :3], x[:, 0, 0, 0], padding=1),
        F.conv2d(x, x[:, :2, :2, :3], stride=(2, 1), padding=(0, 2), dilation=2, groups=2),
        F.conv2d(x[0], x[..., :1, :1]),
    ],
    "norms": lambda x, n: [
        F.group_norm(x + 100, 2, x[0, :, 0, 0], x[1, :, 0, 0]),
        F.group_norm(x[..., 0], 4),
        F.layer_norm(x, (5, 6), x[0, 0], x[0, 1], 0.1),
    ],
    "attention": lambda x, n: [attend(x, x[:, :, :3], x[:, :, 2:]), attend(x, x, x, is_causal=True, scale=0.2)],
    "masked attention": lambda x, n: [attend(x, x, x, x[:, :1, :, :5]), attend(x, x, x, x[0, 0, :, :5] > 1)],
    "upsampling": lambda x, n: [F.interpolate(x, *to) for to in ([None, 2.0], [None, 1.7], [(9, 11)], [(3, 26)])],
    "what needs no computing": lambda x, n: [x, x, x.float(), x.shape[0], None, torch.ones(x.shape[1:]).tril()],
    "only constants": lambda x, n: torch.arange(x.shape[1]),
    "a folded mask": lambda x, n: x * torch.ones(5, 6).triu().bool(),
}  # fmt: skip
REFUSED = {
    "cannot translate aten.cumsum.default, aten.erf.default": lambda x, n: x.erf().cumsum(0),
    "cannot translate aten.randn.default": lambda x, n: x + torch.randn(6),
    "cannot compute in torch.float16 on a CPU": lambda x, n: x.half() * 2,
    "cannot compute in torch.bfloat16": lambda x, n: x * torch.ones(6, dtype=torch.bfloat16),
    "aten.pad.default: only padding with a constant": lambda x, n: F.pad(x, (1, 1, 1, 1), "reflect"),
    "aten.index.Tensor: only integers": lambda x, n: x[:, n],
    "aten.conv2d.default: Cannot find the kernel": lambda x, n: F.conv2d(x.int(), x.int()),
    "dropout": lambda x, n: attend(x, x, x, dropout_p=0.5),
    "index is out of range": lambda x, n: F.embedding(n - 4, x[0, 0]),
    "An index is out": lambda x, n: x[n + 2],
    "no elements": lambda x, n: F.conv2d(x[:0], x),
}


def arguments():
    return torch.randn(2, 4, 5, 6), torch.tensor([[0, 3, 1, 3, 2], [2, 2, 0, 1, 1]])


@pytest.mark.parametrize("use_graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("case", CASES)
def test_ops_give_what_pytorch_gives(case, use_graph):
    compiled, plain = pair(Function(lambda _, x, n: CASES[case](x, n)), use_graph=use_graph, dynamic=False)
    for _ in range(2):
        agree(compiled, plain, *arguments())


def test_the_cases_cover_the_table():
    compiled, _ = pair(Function(lambda _, *xn: [case(*xn) for case in CASES.values()]), use_graph=False, dynamic=False)
    compiled(*arguments())
    used = [translation_of(node.target) for node in graph_of(compiled).nodes if node.op == "call_function"]
    assert [name for name, function in TABLE.items() if function not in used] == []


@pytest.mark.parametrize("message", REFUSED)
def test_what_oneflow_cannot_run_is_an_error_and_the_next_graph_is_right(message):
    compiled, _ = pair(Function(lambda _, x, n: REFUSED[message](x, n)))
    with pytest.raises(od.OneDiffError, match=message):
        compiled(*arguments())
    agree(*pair(torch.nn.Linear(6, 2)), torch.randn(3, 6))


@pytest.mark.parametrize("dtype", [torch.int8, FP8], ids=["int8", "fp8"])
@pytest.mark.parametrize("static", [True, False], ids=["static", "measured"])
@pytest.mark.parametrize("kind", ["linear", "3x3", "1x1"])
def test_an_8_bit_layer_rounds_as_our_ops_do(kind, static, dtype):
    x = torch.randn(3, 8, 7, 6) * 3
    x[0] = 0
    agree(*pair(quantized(LAYERS[kind](), static, dtype)), x)


STEPS = [
    lambda x: x.transpose(0, -1),
    lambda x: x.permute(*range(1, x.ndim), 0),
    lambda x: x.reshape(len(x), -1),
    lambda x: x[..., ::2],
    lambda x: x[None, -1],
    lambda x: x.chunk(2, -1)[-1],
    lambda x: x.expand(2, *x.shape).flatten(0, 1),
    lambda x: x[..., :1].expand(x.shape),
    lambda x: torch.cat([x, x[:1]]),
    lambda x: x + x[-1],
    lambda x: x * x.amax(0, True),
    lambda x: x.sin(),
    lambda x: x.softmax(0),
    lambda x: x - x.mean(-1, True),
    lambda x: F.layer_norm(x, x.shape[-1:], eps=0.1),
    lambda x: F.linear(x, x.reshape(-1, x.shape[-1])[:3]),
    lambda x: F.pad(x, (1, 0)),
]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(STEPS), max_size=6), st.lists(st.integers(1, 4), min_size=1, max_size=4), st.booleans())
def test_any_chain_of_views_and_ops_is_right(steps, shape, use_graph):
    chain = Function(lambda _, x: functools.reduce(lambda y, step: step(y), steps, x))
    agree(*pair(chain, use_graph=use_graph, dynamic=False), torch.randn(shape))
