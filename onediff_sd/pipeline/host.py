"""Keeps the host ahead of the GPU, from the prompt to the PIL image, in a pipeline that is called as usual."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from onediff_sd.compiler.module import CompiledModule
from onediff_sd.compiler.steady import one_image
from onediff_sd.pipeline.host_scheduler import scheduler_members
from onediff_sd.pipeline.overriding import inherited, override
from onediff_sd.pipeline.paired_prompts import encodes_twice, paired
from onediff_sd.pipeline.pixels import image_processor_members, input_device
from onediff_sd.pipeline.quick_properties import first_parameter
from onediff_sd.pipeline.transfers import upload
from onediff_sd.pipeline.vae_upcasting import vae_members

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline
    from transformers import PreTrainedTokenizerBase

DEVICE_SEARCH = "get_module_execution_device"  # diffusers' function


def keep_host_ahead(pipe: DiffusionPipeline) -> None:
    """Changes this pipeline and its members only, and no result beyond rounding. It is cheap to repeat."""
    if hasattr(type(pipe), "_execution_device"):  # `compile_pipe` takes any object that holds the parts
        override(pipe, _pipeline_members)
        _override_members(pipe)


def _override_members(pipe: DiffusionPipeline) -> None:
    from diffusers import SchedulerMixin
    from diffusers.image_processor import VaeImageProcessor

    members = vars(pipe)
    # A UNet takes its timestep from the host. Transformers do not, and their schedulers seldom wait.
    if isinstance(members.get("unet"), CompiledModule) and isinstance(members.get("scheduler"), SchedulerMixin):
        override(pipe.scheduler, scheduler_members)
    if isinstance(getattr(members.get("vae"), "decoder", None), CompiledModule):
        override(pipe.vae, vae_members)
    for member in members.values():
        if type(member) is VaeImageProcessor:
            override(member, image_processor_members)


def _pipeline_members(kind: type[DiffusionPipeline]) -> dict[str, object]:
    # Another author's pipeline may count on its images being on the CPU.
    is_stock = kind.__module__.startswith("diffusers.pipelines.")

    @functools.wraps(kind.__call__)
    def call(pipe: DiffusionPipeline, *args: object, **kwargs: object) -> object:
        _override_members(pipe)  # any may have been replaced since
        token = input_device.set(_common_gpu(pipe) if is_stock and hasattr(pipe, "unet") else None)
        try:
            has_callback = kwargs.get("callback_on_step_end") or kwargs.get("callback")  # which may write to anything
            with one_image() if is_stock and not has_callback else contextlib.nullcontext():
                return kind.__call__(pipe, *args, **kwargs)
        finally:
            input_device.reset(token)

    def execution_device(pipe: DiffusionPipeline) -> torch.device:
        """diffusers searches every submodule for offloading hooks, which takes milliseconds."""
        return _common_gpu(pipe) or kind._execution_device.fget(pipe)

    members = {"__call__": call, "_execution_device": property(execution_device)}
    if is_stock:
        members |= _shortcuts(kind)
    if hasattr(kind, "_get_add_time_ids"):
        members["_get_add_time_ids"] = _uploaded(inherited(kind, "_get_add_time_ids"))
    return members


def _shortcuts(kind: type[DiffusionPipeline]) -> dict[str, object]:
    """Quicker ways to answers that diffusers works out anew for each image, while the GPU waits."""

    def convert_prompt(pipe: DiffusionPipeline, prompt: str, tokenizer: PreTrainedTokenizerBase) -> str:
        """It tokenizes the prompt to find an embedding of several vectors, whose second is called `name_1`."""
        if any(token.endswith("_1") for token in tokenizer.added_tokens_encoder):
            return kind._maybe_convert_prompt(pipe, prompt, tokenizer)
        return prompt

    own_keys = kind._get_signature_keys(kind)

    def signature_keys(_: type, owner: object) -> object:
        is_own = type(owner).__init__ is kind.__init__
        return tuple(map(copy.copy, own_keys)) if is_own else kind._get_signature_keys(owner)

    members: dict[str, Any] = {"_get_signature_keys": classmethod(signature_keys)}
    if hasattr(kind, "_maybe_convert_prompt"):
        members["_maybe_convert_prompt"] = convert_prompt
    if _searches_devices(getattr(kind, "encode_prompt", None)):
        members["encode_prompt"] = _encode_prompt_without_search(kind)
    if encodes_twice(kind):
        members["encode_prompt"] = paired(kind, members.get("encode_prompt") or inherited(kind, "encode_prompt"))
    return members


def _searches_devices(method: object) -> bool:
    return isinstance(method, FunctionType) and DEVICE_SEARCH in method.__code__.co_names


def _encode_prompt_without_search(kind: type[DiffusionPipeline]) -> Callable[..., object]:
    """The same code, with globals of its own, so that no other pipeline is touched."""

    @functools.wraps(kind.encode_prompt)
    def quicker(*args: object, **kwargs: object) -> object:
        method = kind.encode_prompt  # it may have been patched since
        if not _searches_devices(method):
            return method(*args, **kwargs)
        names = method.__globals__ | {DEVICE_SEARCH: _known_device_or(method.__globals__[DEVICE_SEARCH])}
        twin = FunctionType(method.__code__, names, None, method.__defaults__, method.__closure__)
        twin.__kwdefaults__ = method.__kwdefaults__
        return twin(*args, **kwargs)

    return quicker


def _known_device_or(search: Callable[[nn.Module], torch.device]) -> Callable[[nn.Module], torch.device]:
    """The search visits every submodule twice, looking for offloading hooks."""

    def execution_device(module: nn.Module) -> torch.device:
        device = input_device.get()
        weight = first_parameter(module)
        return device if device and weight is not None and weight.device == device else search(module)

    return execution_device


def _uploaded(method: Callable[..., object]) -> Callable[..., object]:
    """SDXL's own copy of its size conditioning would wait for the text encoders and the VAE's encoder."""

    @functools.wraps(method)
    def uploading(*args: object, **kwargs: object) -> object:
        result = method(*args, **kwargs)
        device = input_device.get()
        return result if device is None else tree_map_only(Tensor, lambda x: upload(x, device), result)

    return uploading


def _common_gpu(pipe: DiffusionPipeline) -> torch.device | None:
    """The GPU that holds all the parts, if one does. Then nothing is offloaded."""
    parts = (member for member in vars(pipe).values() if isinstance(member, nn.Module))
    weights = map(first_parameter, parts)
    devices = {weight.device for weight in weights if weight is not None}
    if len(devices) == 1 and next(iter(devices)).type == "cuda":
        return devices.pop()
    return None
