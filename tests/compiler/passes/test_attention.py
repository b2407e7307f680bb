"""Ways of cutting one projection into an attention's operands. Only the usual ones are `self_attention`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onediff_sd as od
from onediff_sd.quant.calibration.statistics import measure
from onediff_sd.quant.layers import quantize_module
from tests.compiler.common import ops_of
from tests.models import relative_error

WIDTH = 32
HEADS = 4


class Block(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH // HEADS, 8)

    def forward(self, x):
        return self.out(self.attention(self.qkv(self.norm(x))))


def heads(x):
    return x.reshape(len(x), x.shape[1], HEADS, -1).transpose(1, 2)


def attend(*operands, **options):
    return F.scaled_dot_product_attention(*map(heads, operands), **options)


def keys_first(projected):
    key, query, value = projected.split(WIDTH, -1)
    return attend(query, key, value)


def keys_as_values(projected):
    query, key, _ = projected.split(WIDTH, -1)
    return attend(query, key, key)


def values_read_again(projected):
    query, key, value = projected.split(WIDTH, -1)
    return attend(query, key, value) + heads(value)


def heads_from_runs_of_tokens(projected):
    operands = (x.reshape(len(x), HEADS, -1, WIDTH // HEADS) for x in projected.split(WIDTH, -1))
    return F.scaled_dot_product_attention(*operands)


def one_samples_keys(projected):
    query, key, value = projected.split(WIDTH, -1)
    return attend(query, key[:1], value[:1])


USUAL = {
    "split": lambda y: attend(*y.split(WIDTH, -1)),
    "with a scale": lambda y: attend(*y.split(WIDTH, -1), scale=2.0),
}
OTHERS = {
    "keys first": keys_first,
    "keys as values": keys_as_values,
    "values read again": values_read_again,
    "heads from runs of tokens": heads_from_runs_of_tokens,
    "one sample's keys": one_samples_keys,
    "causal": lambda y: attend(*y.split(WIDTH, -1), is_causal=True),
    "split along the tokens": lambda y: attend(*y.split(2, 1))[..., : WIDTH // HEADS],
    "split within each head": lambda y: F.scaled_dot_product_attention(*heads(y).split(WIDTH // HEADS, -1)),
}


@pytest.mark.parametrize("name", USUAL | OTHERS)
@torch.no_grad()
def test_the_result_is_the_modules(name):
    module = Block((USUAL | OTHERS)[name])
    x = torch.randn(2, 6, WIDTH)
    quantize_module(module, measure(module, lambda: module(x)))
    expected = module(x)
    compiled = od.oneflow_compile(module)
    assert relative_error(compiled(x), expected) < 1e-4
    assert "layer_norm+to" in ops_of(compiled)  # so the projection is 8-bit
    assert ("self_attention" in ops_of(compiled)) == (name in USUAL)
