"""From an image to tokens and back, as diffusers and as ComfyUI write it."""

import pytest
import torch
from torch import nn

from tests.compiler.common import agree, ops_of, pair

TO_TOKENS = {
    "permute": lambda x: x.permute(0, 2, 3, 1).reshape(len(x), -1, 32),
    "movedim": lambda x: x.movedim(1, 3).flatten(1, 2),
    "movedim from the end": lambda x: x.movedim(-3, -1).flatten(1, -2),
}


class Block(nn.Module):
    def __init__(self, to_tokens):
        super().__init__()
        self.to_tokens = to_tokens
        self.norm = nn.GroupNorm(4, 32)
        self.first = nn.Linear(32, 32)
        self.last = nn.Linear(32, 32)

    def forward(self, x):
        batch, channels, height, width = x.shape
        tokens = self.last(self.first(self.to_tokens(self.norm(x))))
        return tokens.reshape(batch, height, width, channels).movedim(3, 1).contiguous() + x


@pytest.mark.parametrize("spelling", TO_TOKENS)
def test_the_last_layer_adds_the_residual(spelling):
    compiled, plain = pair(Block(TO_TOKENS[spelling]))
    agree(compiled, plain, torch.randn(2, 32, 4, 6))
    assert "linear+residual" in ops_of(compiled)
