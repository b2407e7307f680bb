"""Lets the quality gate, which runs modules uncompiled, see the attentions that their graphs would make 8-bit."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from onediff_sd.compiler.weights import int8_of
from onediff_sd.ir.graph import by_name
from onediff_sd.kernels.int8_attention import can_round, int8_attention
from onediff_sd.quant.dataflow import tensors_in
from onediff_sd.quant.selection import layers_of
from onediff_sd.utils.types import Args, Kwargs

Attend = Callable[[], Tensor]
# Takes the layers that an attention's queries and keys come from, and what computes its float and its 8-bit result.
Choice = Callable[[frozenset[str], Attend, Attend], Tensor]


def rounding_attention(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Inside, the module's attentions are 8-bit where their layers are."""
    at_8_bits = {name for name, layer in layers_of(module).items() if int8_of(layer.weight)}
    return choosing_attention(module, lambda layers, exact, rounded: rounded() if layers <= at_8_bits else exact())


@contextlib.contextmanager
def choosing_attention(module: nn.Module, choose: Choice) -> Iterator[None]:
    """Inside, `choose` gives the result of each of the module's attentions that could be 8-bit on some GPU."""
    with contextlib.ExitStack() as stack:
        if any(weight.dtype == torch.bfloat16 for weight in module.parameters()):
            mode = _Attentions(choose)
            for name in layers_of(module):
                layer = module.get_submodule(name)  # with its adapters
                stack.enter_context(layer.register_forward_hook(functools.partial(mode.note_layer, name)))
            during_a_call = stack.enter_context(contextlib.ExitStack())
            stack.enter_context(module.register_forward_pre_hook(functools.partial(_enter, during_a_call, mode)))
            stack.enter_context(module.register_forward_hook(lambda *_: during_a_call.close(), always_call=True))
        yield


def _enter(stack: contextlib.ExitStack, mode: TorchFunctionMode, *_: object) -> None:
    stack.enter_context(mode)


class _Attentions(TorchFunctionMode):
    def __init__(self, choose: Choice) -> None:
        super().__init__()
        self._choose = choose
        self._layers = WeakTensorKeyDictionary()  # for each tensor, the last ones that it passed through

    def note_layer(self, name: str, layer: nn.Module, args: Args, output: Tensor) -> None:
        self._layers[output] = frozenset([name])

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            named = by_name(torch.ops.aten.scaled_dot_product_attention.default, args, kwargs)
            return self._attention(functools.partial(F.scaled_dot_product_attention, *args, **kwargs), **named)
        result = func(*args, **kwargs)
        written = tensors_in(args[0] if func is Tensor.__setitem__ else result)
        if written and (layers := self._layers_of((args, kwargs))):
            for tensor in written:
                self._layers[tensor] = layers
        return result

    def _attention(
        self, exact: Attend, query: Tensor, key: Tensor, value: Tensor, scale: float | None, **options: object
    ) -> Tensor:
        plain = options.pop("attn_mask") is None and not any(options.values())
        suited = plain and query.ndim == 4 and can_round(query.dtype, query.shape[3])
        if not (suited and self._layers_of(query) and self._layers_of(key)):
            return exact()
        return self._choose(self._layers_of((query, key)), exact, lambda: int8_attention(query, key, value, scale))

    def _layers_of(self, values: object) -> frozenset[str]:
        return frozenset().union(*(self._layers.get(tensor, ()) for tensor in tensors_in(values)))
