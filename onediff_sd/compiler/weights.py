"""How the compiler sees a module's weights, and moves them without the module noticing."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from onediff_sd.kernels.int8 import Int8Weight
from onediff_sd.kernels.layout import memory_format_of


class WatchedParameter(nn.Parameter):
    """A parameter whose `.data` shares its version counter, so that a write through it shows."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


def int8_of(weight: Tensor) -> Int8Weight | None:
    """An 8-bit layer's weight is a float tensor to its module, and keeps its integers in this attribute."""
    return getattr(weight, "int8", None)


def storage_of(weight: Tensor) -> list[Tensor]:
    """The plain tensors that hold a weight."""
    if int8 := int8_of(weight):
        return int8.tensors()
    if is_traceable_wrapper_subclass(weight):
        return [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]
    return [weight]


def changing_parts(weight: Tensor) -> list[Tensor]:
    """Those that may move or be written to. An 8-bit weight's gain stays, and its sums follow its values."""
    int8 = int8_of(weight)
    return [int8.values, int8.scale] if int8 else storage_of(weight)


def acts_on_its_own(weight: Tensor) -> bool:
    """Whether it is another library's kind of tensor, such as a quantized one, that computes in its own way."""
    kinds = (kind for kind in type(weight).__mro__ if kind.__module__.partition(".")[0] not in ("torch", "onediff_sd"))
    return any(vars(kind).keys() & {"__torch_function__", "__torch_dispatch__"} for kind in kinds)


def watch(tensor: Tensor) -> Tensor:
    """Make every write to `tensor` advance its version."""
    _leave_inference_mode(tensor)
    if type(tensor) is nn.Parameter:
        tensor.__class__ = WatchedParameter
        _count_optimizer_steps()
    return tensor


@functools.cache
def _count_optimizer_steps() -> None:
    """A fused optimizer writes to its parameters without advancing their versions."""

    def count(optimizer: Optimizer, *_: object) -> None:
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        torch.autograd.graph.increment_version([p for p in parameters if isinstance(p, WatchedParameter)])

    register_optimizer_step_post_hook(count)


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """One buffer with the tensors' rows in order and channels last. The tensors become views of it, if they are not."""
    first = tensors[0].detach()
    rows = [len(tensor) for tensor in tensors]
    shape = (sum(rows), *first.shape[1:])
    layout = memory_format_of(first)
    if first.is_contiguous(memory_format=layout) and first.data_ptr() % 16 == 0:
        room = first.untyped_storage().nbytes() - first.storage_offset() * first.element_size()
        if room >= sum(tensor.nbytes for tensor in tensors):
            whole = first.as_strided(shape, first.stride())
            if all(view.is_set_to(tensor) for view, tensor in zip(whole.split(rows), tensors)):
                return whole
    whole = torch.empty(shape, dtype=first.dtype, device=first.device, memory_format=layout)
    for view, tensor in zip(whole.split(rows), tensors):
        _leave_inference_mode(tensor)
        tensor.data = view.copy_(tensor)
    return whole


def _leave_inference_mode(tensor: Tensor) -> None:
    if tensor.is_inference():  # it has no version counter
        ordinary = tensor.detach().clone()
        is_parameter = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(tensor, nn.Parameter(ordinary, tensor.requires_grad) if is_parameter else ordinary)
