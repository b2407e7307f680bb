"""Measures how much of a call's arithmetic runs outside any graph."""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.flop_counter import flop_registry, sdpa_flop_count

from onediff_sd.compiler.runtime import Runtime


class Flops(TorchDispatchMode):
    """PyTorch's own counter registers global hooks, under which nothing runs compiled."""

    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.overloadpacket is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:
            self.total += sdpa_flop_count(*(x.shape for x in args[:3]))
        elif op.overloadpacket in flop_registry:
            self.total += flop_registry[op.overloadpacket](*args, **kwargs or {}, out_val=result)
        return result


def eager_flops(call):
    through_a_graph = Runtime.__call__

    def uncounted(runtime, args, kwargs):
        with _disable_current_modes():
            return through_a_graph(runtime, args, kwargs)

    with mock.patch.object(Runtime, "__call__", uncounted), Flops() as flops:
        call()
    return flops.total
