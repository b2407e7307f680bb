"""Encodes an SD 1.x or 2.x prompt and its negative in one call of the text encoder, where diffusers makes two."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from onediff_sd.compiler.hooks import has_foreign_hooks, has_global_hooks
from onediff_sd.compiler.interception import interception, patched_wrappers
from onediff_sd.compiler.module import CompiledModule
from onediff_sd.pipeline.quick_properties import all_modules
from onediff_sd.pipeline.transfers import upload
from onediff_sd.utils.patches import is_patch, patches_in
from onediff_sd.utils.types import Kwargs

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

Encode = Callable[..., Any]

# Those of `StableDiffusionPipeline.encode_prompt`, which its relatives copy.
OPTIONS = ("prompt_embeds", "negative_prompt_embeds", "lora_scale", "clip_skip")
PARAMETERS = ("self", "prompt", "device", "num_images_per_prompt", "do_classifier_free_guidance", "negative_prompt")
LIBRARIES = ("torch.", "transformers.", "peft.", "dataclasses.")


def encodes_twice(kind: type[DiffusionPipeline]) -> bool:
    method = getattr(kind, "encode_prompt", None)
    is_stock = getattr(method, "__globals__", {}).get("__name__", "").startswith("diffusers.pipelines.")
    has_tokenizer = is_stock and "tokenizer" in kind.encode_prompt.__code__.co_names  # UniDiffuser's has another name
    return has_tokenizer and tuple(inspect.signature(kind.encode_prompt).parameters) == (*PARAMETERS, *OPTIONS)


def paired(kind: type[DiffusionPipeline], encode_prompt: Encode) -> Encode:
    """diffusers' method is handed both embeddings, and does the rest."""
    stock = kind.encode_prompt
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def encode(pipe: DiffusionPipeline, *args: object, **kwargs: object) -> object:
        is_stock = kind.encode_prompt is stock  # it may have been patched
        arguments = signature.bind(pipe, *args, **kwargs).arguments if is_stock else {}
        texts = _texts(arguments)
        ids = _token_ids(pipe, texts) if texts and _keeps_rows_apart(pipe.text_encoder) else None
        if ids is None:
            return encode_prompt(pipe, *args, **kwargs)
        both = pipe.text_encoder(upload(ids, torch.device(arguments["device"])), attention_mask=None)[0]
        return encode_prompt(**arguments | dict(zip(("prompt_embeds", "negative_prompt_embeds"), both.chunk(2))))

    return encode


def _keeps_rows_apart(encoder: nn.Module) -> bool:
    """A user's code in it, such as a hook that stresses a word, may count on getting the prompt alone."""
    if not isinstance(encoder, CompiledModule) or has_global_hooks() or interception() or patched_wrappers():
        return False
    modules = all_modules(encoder)
    kinds = {encoder.uncompiled_class, *map(type, modules[1:])}
    hooked = (module for module in modules if module._forward_hooks or module._forward_pre_hooks)
    is_patched = any(map(has_foreign_hooks, hooked)) or any("forward" in vars(module) for module in modules)
    return not is_patched and all(map(_is_stock_layer, kinds)) and _has_stock_functions(encoder)


def _is_stock_layer(kind: type[nn.Module]) -> bool:
    return kind.__module__.startswith(LIBRARIES) and not is_patch(kind.forward, LIBRARIES)


def _has_stock_functions(encoder: Any) -> bool:
    """Those beside its class, such as the one that makes its mask, and its attention."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    attention = ALL_ATTENTION_FUNCTIONS.get(encoder.config._attn_implementation)
    return not is_patch(attention, LIBRARIES) and not patches_in(sys.modules[type(encoder).__module__], LIBRARIES)


def _texts(arguments: Kwargs) -> list[str]:
    """The prompts and then their negatives, in a call that asks for nothing else."""
    has_options = any(arguments.get(name) is not None for name in OPTIONS)
    if has_options or not (arguments.get("do_classifier_free_guidance") and arguments["device"]):
        return []
    prompts = arguments["prompt"]
    negatives = arguments.get("negative_prompt")
    if isinstance(prompts, str) and isinstance(negatives, str | None):
        return [prompts, negatives or ""]
    if isinstance(prompts, list) and negatives is None:
        return prompts + [""] * len(prompts)
    if isinstance(prompts, list) and isinstance(negatives, list) and len(prompts) == len(negatives):
        return prompts + negatives
    return []


def _token_ids(pipe: DiffusionPipeline, texts: list[str]) -> Tensor | None:
    """None if the encoder takes a mask too, or a text must be cut, of which diffusers warns."""
    if getattr(pipe.text_encoder.config, "use_attention_mask", False):
        return None
    if hasattr(pipe, "maybe_convert_prompt"):
        texts = pipe.maybe_convert_prompt(texts, pipe.tokenizer)
    length = pipe.tokenizer.model_max_length
    # One by one: for a batch, the tokenizer first wakes its threads, which takes longer than the work.
    rows = [pipe.tokenizer(text, padding="max_length", max_length=length, verbose=False).input_ids for text in texts]
    return torch.tensor(rows, device="cpu") if all(len(row) == length for row in rows) else None
