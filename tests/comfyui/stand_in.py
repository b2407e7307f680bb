"""A small module and a chain of wrappers with ComfyUI's habits. The tests of ComfyUI itself are in `real/`."""

import uuid

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 32


class Chain:
    def __init__(self, original, class_obj, wrappers, idx=0):
        self.original = original
        self.class_obj = class_obj
        self.wrappers = wrappers
        self.idx = idx

    @classmethod
    def new_class_executor(cls, original, class_obj, wrappers):
        return cls(original, class_obj, wrappers)

    def execute(self, *args, **kwargs):
        if self.idx < len(self.wrappers):
            return self.wrappers[self.idx](self, *args, **kwargs)
        return self.original(*args, **kwargs)

    def __call__(self, *args, **kwargs):
        return Chain(self.original, self.class_obj, self.wrappers, self.idx + 1).execute(*args, **kwargs)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(4, WIDTH)
        self.conv = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)

    def forward(self, x):
        return x + self.conv(F.silu(self.norm(x)))


class Model(nn.Module):
    """It writes to its options, pops its residuals, and calls patches between its blocks."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(4, WIDTH, 1)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.last = nn.Conv2d(2 * WIDTH, 4, 1)
        self.requires_grad_(False)

    def forward(self, x, control, transformer_options):
        wrappers = transformer_options.get("wrappers", [])
        return Chain(self._forward, self, wrappers).execute(x, control, transformer_options)

    def _forward(self, x, control, transformer_options):
        hidden = skip = self.first(x)
        for index, block in enumerate(self.blocks):
            transformer_options["block"] = index
            hidden = block(hidden)
            if control and control["input"]:
                hidden = hidden + control["input"].pop()
            for patch in transformer_options.get("patches", []):
                hidden = patch(hidden, transformer_options)
        return self.last(torch.cat([hidden, skip], 1))


def options(*wrappers, sigma=1.0, **others):
    """As a sampler passes them, with new ids in each run."""
    return {"wrappers": list(wrappers), "sigmas": torch.tensor([sigma]), "uuids": [uuid.uuid4()]} | others
