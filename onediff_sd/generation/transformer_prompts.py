"""Prompts for Flux, SD3 and Qwen-Image, whose long text encoders read a prompt whole."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from onediff_sd.errors import OneDiffError
from onediff_sd.generation.clip_prompts import check_clip_skip
from onediff_sd.generation.prompt_syntax import parse_prompt
from onediff_sd.pipeline.transfers import upload
from onediff_sd.utils.types import Kwargs

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline
    from transformers import PreTrainedTokenizerBase

CLIP_LENGTH = 77


class LongEncoder(NamedTuple):
    """The text encoder that reads the most of a prompt."""

    tokenizer: PreTrainedTokenizerBase
    chunk: int  # the length that diffusers asks of it by default
    limit: int
    template: str = "{}"
    dropped: int = 0  # the template's first tokens, which are cut from the result

    def token_weights(self, prompt: str) -> list[float]:
        """One for each token of the result, without padding."""
        text, weights = parse_prompt(prompt)
        before, after = self.template.split("{}")
        weights = [1.0] * len(before) + weights + [1.0] * len(after)
        offsets = self.tokenizer(before + text + after, verbose=False).encodings[0].offsets[self.dropped :]
        if len(offsets) > self.limit:
            raise OneDiffError(f"The prompt has {len(offsets)} tokens, and this model reads {self.limit}. Shorten it.")
        # By a token's last character, since its first may be the space before a word.
        return [weights[end - 1] if end > start else 1.0 for start, end in offsets]


def chunk_count(pipe: DiffusionPipeline, prompts: Sequence[str]) -> int:
    encoder = _long_encoder(pipe)
    longest = max(len(encoder.token_weights(prompt)) for prompt in prompts)
    return math.ceil(longest / encoder.chunk)


@torch.no_grad()
def encode(
    pipe: DiffusionPipeline, prompts: Sequence[str], negatives: Sequence[str | None] | None, clip_skip: int | None
) -> Kwargs:
    """`negatives` is None without guidance."""
    if clip_skip:
        _check_clip_skip(pipe, clip_skip)
    blank = " " if is_qwen(pipe) else ""  # each model's own recipe
    texts = [negative or blank for negative in negatives or ()]
    length = max(chunk_count(pipe, [*prompts, *texts]), 1) * _long_encoder(pipe).chunk
    arguments = _encode_weighted(pipe, prompts, length, clip_skip)
    if texts:
        negative = _encode_weighted(pipe, texts, length, None)
        arguments |= {f"negative_{name}": value for name, value in negative.items()}
    return arguments | {"max_sequence_length": length}


def _encode_weighted(
    pipe: DiffusionPipeline, prompts: Sequence[str], length: int, clip_skip: int | None
) -> dict[str, Tensor]:
    arguments = _encode_plain(pipe, [parse_prompt(prompt).text for prompt in prompts], length, clip_skip)
    states = arguments["prompt_embeds"]  # [prompts, tokens, width]
    weights = torch.ones(states.shape[:2], dtype=states.dtype)
    start = CLIP_LENGTH if getattr(pipe, "text_encoder_3", None) is not None else 0  # SD3 puts CLIP's first
    for row, prompt in zip(weights, prompts):
        own = _long_encoder(pipe).token_weights(prompt)
        row[start : start + len(own)] = torch.tensor(own)
    if (weights != 1).any():
        # Qwen-Image's prompts are not padded, so its empty prompt has no state to compare a token's with.
        empty = states.new_zeros(()) if is_qwen(pipe) else _encode_plain(pipe, [""], length, clip_skip)["prompt_embeds"]
        arguments["prompt_embeds"] = torch.lerp(empty, states, upload(weights, states.device).unsqueeze(-1))
    return arguments


def _encode_plain(pipe: DiffusionPipeline, texts: list[str], length: int, clip_skip: int | None) -> dict[str, Tensor]:
    if is_qwen(pipe):
        states, mask = pipe.encode_prompt(texts, max_sequence_length=length)
        return {"prompt_embeds": states, "prompt_embeds_mask": mask}
    if _is_sd3(pipe):
        length = length if pipe.text_encoder_3 is not None else 256  # of zeros, in the place of T5's states
        states, _, pooled, _ = pipe.encode_prompt(
            texts, None, None, do_classifier_free_guidance=False, clip_skip=clip_skip, max_sequence_length=length
        )
    else:
        states, pooled, _ = pipe.encode_prompt(texts, max_sequence_length=length)
    return {"prompt_embeds": states, "pooled_prompt_embeds": pooled}


def _long_encoder(pipe: DiffusionPipeline) -> LongEncoder:
    if is_qwen(pipe):
        limit = pipe.tokenizer_max_length
        template = pipe.prompt_template_encode
        return LongEncoder(pipe.tokenizer, limit, limit, template, pipe.prompt_template_encode_start_idx)
    if not _is_sd3(pipe):
        return LongEncoder(pipe.tokenizer_2, 512, 512)
    if pipe.text_encoder_3 is None:
        return LongEncoder(pipe.tokenizer, CLIP_LENGTH, CLIP_LENGTH)
    return LongEncoder(pipe.tokenizer_3, 256, 512)


def _check_clip_skip(pipe: DiffusionPipeline, clip_skip: int) -> None:
    if not _is_sd3(pipe):
        raise OneDiffError(
            f"A {type(pipe).__name__} reads no layer of CLIP that could be skipped. Leave out clip_skip."
        )
    check_clip_skip(pipe.text_encoder, clip_skip, skips_last=True)


def is_qwen(pipe: DiffusionPipeline) -> bool:
    return hasattr(pipe, "prompt_template_encode")


def _is_sd3(pipe: DiffusionPipeline) -> bool:
    return hasattr(pipe, "text_encoder_3")
