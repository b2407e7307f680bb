"""The weight of an 8-bit layer: a float tensor to its module, int8 values with scales inside."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, SupportsIndex

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from onediff_sd.kernels.int8 import Int8Weight
from onediff_sd.quant.weights.functional import int8_conv2d, int8_linear
from onediff_sd.quant.weights.fused_deltas import TOLERANCE, FusedDeltas, is_nudge, nudge_tolerance
from onediff_sd.quant.weights.rounding import round_weight
from onediff_sd.quant.weights.state_entry import Source, StateEntry
from onediff_sd.utils.types import Args, Kwargs

aten = torch.ops.aten

LAYERS: dict[object, Callable[..., Tensor | None]] = {F.linear: int8_linear, F.conv2d: int8_conv2d}
SIGNS = {aten.add_.Tensor: 1, aten.sub_.Tensor: -1}


@contextlib.contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Tensors made inside have a version counter and no history, whatever the caller's mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@dataclass
class History:
    """Shared by a weight's aliases, as its `Int8Weight` is."""

    fused: FusedDeltas | None = None


class QuantizedWeight(Tensor):
    """An op that reads it sees the floats it stands for. One that writes it quantizes anew, with the same gain."""

    int8: Int8Weight
    history: History

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """Accelerate makes a parameter again as `type(old)(data, requires_grad)`. We use `holding`."""
        return nn.Parameter(data, requires_grad)

    def __init__(self, data: Tensor, requires_grad: bool = False) -> None:
        pass

    @classmethod
    def holding(cls, int8: Int8Weight, dtype: torch.dtype, history: History | None = None) -> "QuantizedWeight":
        _watch_assignments()
        with ordinary_tensors():
            weight = Tensor._make_wrapper_subclass(cls, int8.values.shape, dtype=dtype, device=int8.values.device)
        weight.int8 = int8
        weight.history = history or History()
        return weight

    def floats(self) -> Tensor:
        return self.int8.dequantize().to(self.dtype).contiguous()

    def successor(self, floats: Tensor) -> "QuantizedWeight":
        """Other floats for the same layer, as a weight of their own."""
        with ordinary_tensors():
            gain = self.int8.gain.to(floats.device)
            static = self.int8.static
            means = self.int8.input_means
            if floats.shape[1] != len(gain):  # the calibration says nothing of these inputs
                gain = gain.new_ones(floats.shape[1])
                static = False
                means = None
            int8 = round_weight(_as_floats(floats), gain, static, self.int8.values.dtype, means)
            return self.holding(int8, floats.dtype)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        new = value if isinstance(value, QuantizedWeight) else self.successor(value)
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self.int8 = new.int8
        self.history = new.history

    def __repr__(self) -> str:  # type: ignore[override]
        ranges = "static" if self.int8.static else "dynamic"
        return f"QuantizedWeight({list(self.shape)}, {self.dtype}, {self.device}, {ranges} input range)"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return _rebuild, (self.int8, self.dtype, self.history, isinstance(self, nn.Parameter))

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        with ordinary_tensors():
            copy = self._copy(self.dtype, self.device)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in LAYERS and (result := _run_layer(LAYERS[func], *args, **kwargs)) is not None:
                return result
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        weight = args[0]
        if not isinstance(weight, cls):
            return _run_on_floats(func, args, kwargs)
        if (parts := func.decompose(*args, **kwargs)) is not NotImplemented:  # inference mode leaves `to` whole
            return parts
        with ordinary_tensors():
            if func in (aten.detach.default, aten.alias.default):
                return cls.holding(weight.int8, weight.dtype, weight.history)
            if func in (aten.clone.default, aten._to_copy.default):
                dtype = kwargs.get("dtype") or weight.dtype
                if dtype.is_floating_point:
                    return weight._copy(dtype, kwargs.get("device") or weight.device)
            if func is aten.copy_.default:
                return weight._assign(args[1])
            if func in SIGNS:
                return weight._add(_as_floats(args[1]) * (SIGNS[func] * kwargs.get("alpha", 1)))
            return _run_on_floats(func, args, kwargs)

    def _copy(self, dtype: torch.dtype, device: torch.device) -> "QuantizedWeight":
        return self.holding(self.int8.clone(device), dtype, replace(self.history))

    def _assign(self, source: Tensor) -> "QuantizedWeight":
        gain = self.int8.gain
        dtype = self.int8.values.dtype
        if (
            isinstance(source, QuantizedWeight)
            and source.int8.values.dtype == dtype
            and torch.equal(source.int8.gain.to(gain.device), gain)
        ):
            return self._store(source.int8, source.history.fused)
        floats = _as_floats(source).to(self.device).expand(self.shape)
        if is_nudge(self.int8, floats):
            delta = floats.to(self.dtype) - self.floats()
            return self._add(delta, nudge_tolerance(delta, floats))
        return self._store(round_weight(floats, gain, self.int8.static, dtype, self.int8.input_means), None)

    def _add(self, delta: Tensor | float, tolerance: float = TOLERANCE) -> "QuantizedWeight":
        before = self.history.fused or FusedDeltas.none_yet(self.int8)
        fused = before.plus(torch.as_tensor(delta, device=self.device).expand(self.shape), tolerance)
        return self._store(fused.result(self.int8), fused if fused.deltas else None)

    def _store(self, int8: Int8Weight, fused: FusedDeltas | None) -> "QuantizedWeight":
        """In place, because a compiled module reads this memory."""
        self.int8.copy_(int8)
        # Within `__torch_dispatch__` a write does not count, and a compiled module's merged copy watches the count.
        torch.autograd.graph.increment_version([self.int8.values, self.int8.scale])
        self.history.fused = fused
        return self


class WeightView(Tensor):
    """Part of an 8-bit weight, such as `weight[0]`. Writing to it writes to the weight."""

    weight: QuantizedWeight
    select_from: Callable[[Tensor], Tensor]  # this part of the weight's floats

    @classmethod
    def of(cls, weight: QuantizedWeight, select_from: Callable[[Tensor], Tensor]) -> "WeightView":
        part = select_from(torch.empty(weight.shape, dtype=weight.dtype, device="meta"))
        layout = part.shape, part.stride(), part.storage_offset()
        view = Tensor._make_wrapper_subclass(cls, *layout, dtype=part.dtype, device=weight.device)
        view.weight = weight
        view.select_from = select_from
        return view

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def tolist(self) -> Any:
        return self.clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if (parts := func.decompose(*args, **kwargs or {})) is not NotImplemented:
            return parts
        with ordinary_tensors():
            return _run_on_floats(func, args, kwargs or {})


def install(layer: nn.Module, weight: QuantizedWeight) -> None:
    """Make a Linear or a Conv2d an 8-bit layer."""
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.register_state_dict_post_hook(_give_floats)


def _give_floats(layer: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
    weight = state.get(f"{prefix}weight")
    if isinstance(weight, QuantizedWeight) and weight is not layer.weight:  # `keep_vars` asks for the parameter itself
        with ordinary_tensors():
            floats = weight.floats()
            source = None if weight.is_meta else Source(f"{prefix}weight", weight.int8)
            state[f"{prefix}weight"] = StateEntry.of(floats, floats, weakref.ref(layer), source)


def _keep_quantized(module: nn.Module, name: str, new: Tensor) -> Any:
    """Floats assigned to an 8-bit layer's weight, as by `load_state_dict(assign=True)`, are quantized."""
    old = module._parameters.get(name)
    if isinstance(old, QuantizedWeight) and not isinstance(new, QuantizedWeight):
        return nn.Parameter(old.successor(new), requires_grad=False)
    return nn.Parameter(new.plain(), new.requires_grad) if isinstance(new, StateEntry) else None


@functools.cache
def _watch_assignments() -> None:
    """From the first 8-bit weight on. PyTorch has no such hook for one module."""
    nn.modules.module.register_module_parameter_registration_hook(_keep_quantized)


def _rebuild(int8: Int8Weight, dtype: torch.dtype, history: History, is_parameter: bool) -> Tensor:
    weight = QuantizedWeight.holding(int8, dtype, history)
    return nn.Parameter(weight, requires_grad=False) if is_parameter else weight


def _as_floats(value: object) -> Any:
    if isinstance(value, WeightView):
        return value.select_from(value.weight.floats())
    return value.floats() if isinstance(value, QuantizedWeight) else value


def _run_layer(
    layer: Callable[..., Tensor | None],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *args: object,
    **kwargs: object,
) -> Tensor | None:
    """None where the layer has to run on floats."""
    needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in (input, weight, bias) if x is not None)
    if needs_gradients or not isinstance(weight, QuantizedWeight) or input.is_meta:
        return None
    device = input.device.type
    if torch.is_autocast_enabled(device):
        input = input.to(torch.get_autocast_dtype(device))
        bias = None if bias is None else bias.to(input.dtype)
    with torch.autocast(device, enabled=False):
        return layer(input, weight.int8, bias, *args, **kwargs)


def _views(
    func: Callable[..., object], source: QuantizedWeight | WeightView, *args: object, **kwargs: object
) -> object:
    """What a view op gives: one part of the weight, or a list of them."""
    weight = source.weight if isinstance(source, WeightView) else source

    def select_from(floats: Tensor) -> Any:
        return func(source.select_from(floats) if isinstance(source, WeightView) else floats, *args, **kwargs)

    def one_of(index: int) -> WeightView:
        return WeightView.of(weight, lambda floats: select_from(floats)[index])

    parts = select_from(torch.empty(weight.shape, dtype=weight.dtype, device="meta"))
    return WeightView.of(weight, select_from) if isinstance(parts, Tensor) else list(map(one_of, range(len(parts))))


def _run_on_floats(func: OpOverload, args: Args, kwargs: Kwargs) -> object:
    """Run any other op on floats, and quantize those that it wrote."""
    if func.is_view:
        return _views(func, *args, **kwargs)
    wholes: dict[Int8Weight, Tensor] = {}

    def floats_of(x: object) -> Any:
        if isinstance(x, WeightView):
            return x.select_from(floats_of(x.weight))
        return wholes.setdefault(x.int8, x.floats()) if isinstance(x, QuantizedWeight) else x

    float_args, float_kwargs = pytree.tree_map(floats_of, (args, kwargs))
    result = func(*float_args, **float_kwargs)
    for index, argument in enumerate(func._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            name = argument.name
            given = (
                (args[index], float_args[index]) if index < len(args) else (kwargs.get(name), float_kwargs.get(name))
            )
            for written, floats in zip(*map(pytree.tree_leaves, given)):
                weight = written.weight if isinstance(written, WeightView) else written
                if isinstance(weight, QuantizedWeight):
                    weight._assign(wholes[weight.int8])
                    result = written if result is floats else result
    return result
