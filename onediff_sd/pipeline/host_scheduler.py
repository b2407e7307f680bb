"""Keeps any scheduler from waiting for the GPU.

A scheduler works out a few coefficients from its timestep, and mixes samples with them. It waits
whenever it reads a number from the GPU, or copies one there. So its timesteps and all that follows
from them stay on the host, even where its code asks for the GPU, until they meet a sample.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onediff_sd.compiler.interception import patched_operator, patched_wrappers
from onediff_sd.pipeline.overriding import inherited
from onediff_sd.pipeline.step_traces import TracedSteps, is_coefficient
from onediff_sd.pipeline.transfers import upload
from onediff_sd.utils.types import Args, Kwargs

if TYPE_CHECKING:
    from diffusers import SchedulerMixin

MIXING_METHODS = ("step", "add_noise", "scale_model_input")
FACTORIES = {torch.tensor, torch.as_tensor, torch.ones, torch.zeros, torch.full, torch.arange}
TAKE_HOST_SCALARS = {Tensor.add, Tensor.sub, Tensor.mul, Tensor.div}  # as a kernel's argument, with no copy
NUMBERS = {int, float, slice}
COPY_BETWEEN_DEVICES = {Tensor.to, Tensor.copy_, Tensor.__setitem__}


def scheduler_members(kind: type[SchedulerMixin]) -> dict[str, object]:
    members: dict[str, Any] = {
        name: _with_host_coefficients(kind, name) for name in MIXING_METHODS if hasattr(kind, name)
    }
    if hasattr(kind, "set_timesteps"):
        members["set_timesteps"] = _with_host_timesteps(inherited(kind, "set_timesteps"))
    for method in members.values():
        method.__signature__ = inspect.signature(method)  # pipelines ask for each image
    return members


def _with_host_timesteps(set_timesteps: Callable[..., object]) -> Callable[..., object]:
    signature = inspect.signature(set_timesteps)

    @functools.wraps(set_timesteps)  # pipelines read its signature
    def on_the_host(self: SchedulerMixin, *args: object, **kwargs: object) -> object:
        for name, value in vars(self).items():
            if isinstance(value, Tensor) and is_coefficient(value):
                setattr(self, name, value.cpu())  # `add_noise` may have moved a table before compiling
        call = signature.bind(self, *args, **kwargs)
        if "device" in call.arguments:
            call.arguments["device"] = "cpu"
        return set_timesteps(*call.args, **call.kwargs)

    return on_the_host


def _with_host_coefficients(kind: type[SchedulerMixin], name: str) -> Callable[..., object]:
    method = inherited(kind, name)
    traced = TracedSteps(kind, _run) if name == "step" else None

    @functools.wraps(method)
    def mix(self: SchedulerMixin, *args: object, **kwargs: object) -> object:
        samples = (tensor for tensor in _tensors([*args, *kwargs.values()]) if not is_coefficient(tensor))
        if all(sample.is_cpu for sample in samples) or _may_run_a_patch():
            return method(self, *args, **kwargs)
        if traced and traced.can_trace(self):
            return traced.step(self, *args, **kwargs)
        with _CoefficientsOnTheHost():
            return method(self, *args, **kwargs)

    return mix


def _may_run_a_patch() -> bool:
    """Our mode would apply it twice. `interpolate` is the one layer function that a scheduler runs on samples."""
    return patched_operator() is not None or "interpolate" in patched_wrappers()


class _CoefficientsOnTheHost(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return _run(func, args, kwargs or {})


def _run(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> object:
    if not kwargs and func is not Tensor.to and _is_simple(func, args):
        return func(*args)
    if func is Tensor.to and args[0].is_cpu:
        if not kwargs and len(args) == 2 and isinstance(args[1], torch.device):
            return _place(*args)
        target = args[0].new_empty(0).to(*args[1:], **kwargs)  # reads the arguments, and copies nothing
        return _place(args[0].to(target.dtype), target.device)
    if func in FACTORIES and kwargs.get("device") is not None:
        return _place(func(*args, **kwargs | {"device": "cpu"}), torch.device(kwargs["device"]))
    if func not in COPY_BETWEEN_DEVICES:
        args, kwargs = _on_one_device(func, args, kwargs)
    return func(*args, **kwargs)


def _is_simple(func: Callable[..., object], args: Args) -> bool:
    """Whether an operation runs as it stands. This is the quick test, for the hundreds that a step may have."""
    if len(args) == 1:
        return isinstance(args[0], Tensor)
    if len(args) != 2 or not isinstance(args[0], Tensor):
        return False
    first, second = args
    if not isinstance(second, Tensor):
        return type(second) in NUMBERS
    if first.is_cpu == second.is_cpu:
        return True
    return func in TAKE_HOST_SCALARS and (first if first.is_cpu else second).ndim == 0


def _place(tensor: Tensor, device: torch.device) -> Tensor:
    """A sample that was made on the host, such as noise from a CPU generator, does go to the GPU."""
    return tensor if is_coefficient(tensor) else upload(tensor, device)


def _on_one_device(func: Callable[..., object], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    tensors = list(_tensors([*args, *kwargs.values()]))
    on_host = [tensor for tensor in tensors if tensor.is_cpu]
    if len(on_host) in (0, len(tensors)) or (func in TAKE_HOST_SCALARS and on_host[0].ndim == 0):
        return args, kwargs
    device = next(tensor.device for tensor in tensors if not tensor.is_cpu)
    return _uploaded(args, device), {name: _uploaded(value, device) for name, value in kwargs.items()}


def _uploaded(value: Any, device: torch.device) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_uploaded(item, device) for item in value)
    return upload(value, device) if isinstance(value, Tensor) and value.is_cpu else value


def _tensors(values: Iterable[object]) -> Iterator[Tensor]:
    """Several times quicker than `tree_leaves`, and this runs for every operation of a step."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
