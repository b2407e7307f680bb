"""From prompts to the embeddings that a pipeline takes. No part of a prompt is dropped.

This module imports without torch, so that a command can check its prompts before it loads anything.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from onediff_sd.generation.prompt_syntax import check_prompt
from onediff_sd.utils.types import Kwargs

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

__all__ = ["check_prompt", "chunk_count", "encode_prompts"]


def encode_prompts(
    pipe: DiffusionPipeline,
    prompts: Sequence[str],
    negative_prompts: Sequence[str | None],
    *,
    guided: bool,
    clip_skip: int | None = None,
) -> Kwargs:
    """The pipeline's call arguments for a batch of prompts, which must all have one `chunk_count`.

    Negative prompts are read only if `guided`. `clip_skip` is diffusers': it counts the layers
    that are skipped, and leaves the negative prompt alone.
    """
    return _encoding(pipe).encode(pipe, prompts, negative_prompts if guided else None, clip_skip)


def chunk_count(pipe: DiffusionPipeline, prompt: str, negative_prompt: str | None, *, guided: bool = True) -> int:
    """The length of the embeddings, in chunks. Raises if a prompt is past the model's limit."""
    negative = negative_prompt if guided else None
    return _encoding(pipe).chunk_count(pipe, [prompt, negative or ""])


def _encoding(pipe: DiffusionPipeline) -> ModuleType:
    from onediff_sd.generation import clip_prompts, transformer_prompts

    return clip_prompts if hasattr(pipe, "unet") else transformer_prompts
