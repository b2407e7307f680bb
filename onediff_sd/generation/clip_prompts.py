"""Prompts for SD 1.x, SD 2.x and SDXL. CLIP reads 77 tokens, so a longer prompt is encoded in chunks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from onediff_sd.errors import OneDiffError
from onediff_sd.generation.prompt_syntax import parse_prompt
from onediff_sd.pipeline.transfers import upload

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline
    from transformers import CLIPTokenizer, PreTrainedModel

MAX_CHUNKS = 32


class Token(NamedTuple):
    id: int
    weight: float = 1.0


Chunk = list[Token]  # without the start, end and padding tokens


class Encoded(NamedTuple):
    states: Tensor  # [chunks * 77, width]
    pooled: Tensor  # [width], of the first chunk


class TextEncoder(NamedTuple):
    tokenizer: CLIPTokenizer
    model: PreTrainedModel


def text_encoders(pipe: DiffusionPipeline) -> dict[str, TextEncoder]:
    """By their names in the pipeline. SDXL's refiner has only the second."""
    return {
        f"text_encoder{suffix}": TextEncoder(getattr(pipe, f"tokenizer{suffix}"), model)
        for suffix in ("", "_2")
        if (model := getattr(pipe, f"text_encoder{suffix}", None)) is not None
    }


def chunk_count(pipe: DiffusionPipeline, prompts: Sequence[str]) -> int:
    encoders = text_encoders(pipe).values()
    return max(len(_chunks(encoder.tokenizer, prompt)) for encoder in encoders for prompt in prompts)


@torch.no_grad()
def encode(
    pipe: DiffusionPipeline, prompts: Sequence[str], negatives: Sequence[str | None] | None, clip_skip: int | None
) -> dict[str, Tensor]:
    """`negatives` is None without guidance."""
    is_xl = hasattr(pipe, "text_encoder_2")
    pairs = [(prompt,) for prompt in prompts] if negatives is None else _pairs(pipe, prompts, negatives)
    encoded = _encode_pairs(pipe, pairs, clip_skip, is_xl)
    arguments = {}
    for side, prefix in enumerate([""] if negatives is None else ["", "negative_"]):
        rows = [encoded[pair][side] if side < len(pair) else _zeros(encoded[pair][0]) for pair in pairs]
        arguments[f"{prefix}prompt_embeds"] = torch.stack([row.states for row in rows])
        if is_xl:
            arguments[f"{prefix}pooled_prompt_embeds"] = torch.stack([row.pooled for row in rows])
    return arguments


def _pairs(pipe: DiffusionPipeline, prompts: Sequence[str], negatives: Sequence[str | None]) -> list[tuple[str, ...]]:
    """The texts to encode for each image. SDXL takes zeros for a missing negative prompt."""
    takes_zeros = pipe.config.get("force_zeros_for_empty_prompt", False)
    return [
        (prompt,) if negative is None and takes_zeros else (prompt, negative or "")
        for prompt, negative in zip(prompts, negatives, strict=True)
    ]


def _zeros(like: Encoded) -> Encoded:
    return Encoded(torch.zeros_like(like.states), torch.zeros_like(like.pooled))


def _encode_pairs(
    pipe: DiffusionPipeline, pairs: Sequence[tuple[str, ...]], clip_skip: int | None, is_xl: bool
) -> dict[tuple[str, ...], list[Encoded]]:
    """Each pair has an encoder call of its own, so that not even its rounding depends on the batch."""
    encoders = list(text_encoders(pipe).values())
    chunked = {
        pair: [[_chunks(encoder.tokenizer, text) for text in pair] for encoder in encoders]
        for pair in dict.fromkeys(pairs)
    }
    counts = {max(map(len, itertools.chain(*texts))) for texts in chunked.values()}
    if len(counts) > 1:
        raise ValueError(f"The prompts of one batch must have one chunk count, not {sorted(counts)}.")
    count = counts.pop()
    device = pipe._execution_device
    results: dict[tuple[str, ...], list[list[Encoded]]] = {pair: [] for pair in chunked}
    for index, encoder in enumerate(encoders):  # the outer loop, so that an offloaded encoder moves once
        for pair, texts in chunked.items():
            results[pair].append(_encode_texts(encoder, texts[index], count, clip_skip or 0, is_xl, device))
    return {pair: [_side_by_side(text) for text in zip(*result)] for pair, result in results.items()}


def _side_by_side(by_encoder: Sequence[Encoded]) -> Encoded:
    states = torch.cat([encoded.states for encoded in by_encoder], dim=-1)
    return Encoded(states.to(by_encoder[-1].states.dtype), by_encoder[-1].pooled)


def _encode_texts(
    encoder: TextEncoder, texts: list[list[Chunk]], count: int, clip_skip: int, is_xl: bool, device: torch.device
) -> list[Encoded]:
    """A prompt and perhaps its negative, each filled up to `count` chunks with empty ones."""
    tokenizer, model = encoder
    check_clip_skip(model, clip_skip, skips_last=is_xl)
    chunks = [chunk for text in texts for chunk in text + [[]] * (count - len(text))]
    weighted = any(token.weight != 1 for chunk in chunks for token in chunk)
    if weighted:
        chunks.append([])
    rows = [_framed(tokenizer, chunk) for chunk in chunks]
    ids = upload(torch.tensor([[token.id for token in row] for row in rows]), device)
    options: dict[str, object] = {"output_hidden_states": True} if is_xl or clip_skip else {}
    if not is_xl and getattr(model.config, "use_attention_mask", False):
        lengths = torch.tensor([[len(chunk) + 2] for chunk in chunks])
        options["attention_mask"] = upload((torch.arange(ids.shape[1]) < lengths).long(), device)
    output = model(ids, **options)

    encoded = []
    for index, skip in enumerate([clip_skip, 0][: len(texts)]):
        if is_xl:
            all_states = output.hidden_states[-2 - skip]
        elif skip:
            all_states = _final_norm(model)(output.hidden_states[-1 - skip])
        else:
            all_states = output.last_hidden_state
        own = slice(index * count, (index + 1) * count)
        states = all_states[own]  # [count, 77, width]
        if weighted:
            # A weight scales how far a token moves the state from the empty prompt's, as in ComfyUI.
            weights = torch.tensor([[token.weight for token in row] for row in rows[own]], dtype=states.dtype)
            states = torch.lerp(all_states[-1], states, upload(weights, states.device).unsqueeze(-1))
        pooled = output.text_embeds if "text_embeds" in output else output.pooler_output
        encoded.append(Encoded(states.flatten(0, 1), pooled[own.start]))
    return encoded


def check_clip_skip(model: PreTrainedModel, clip_skip: int, skips_last: bool) -> None:
    """SDXL and SD3 skip the last layer in any case."""
    most = model.config.num_hidden_layers - (1 if skips_last else 0)
    if not 0 <= clip_skip <= most:
        raise OneDiffError(f"clip_skip is {clip_skip}, but this model's text encoder can skip 0 to {most} layers.")


def _final_norm(model: PreTrainedModel) -> nn.Module:
    return getattr(model, "text_model", model).final_layer_norm


def _framed(tokenizer: CLIPTokenizer, chunk: Chunk) -> list[Token]:
    row = [Token(tokenizer.bos_token_id), *chunk, Token(tokenizer.eos_token_id)]
    return row + [Token(tokenizer.pad_token_id)] * (tokenizer.model_max_length - len(row))


def _chunks(tokenizer: CLIPTokenizer, prompt: str) -> list[Chunk]:
    """A word or an embedding is split between two chunks only if it is longer than one."""
    room = tokenizer.model_max_length - 2
    chunks: list[Chunk] = [[]]
    for word in _words(tokenizer, prompt):
        for start in range(0, len(word), room):
            part = word[start : start + room]
            if len(chunks[-1]) + len(part) > room:
                chunks.append([])
            chunks[-1] += part
        if len(chunks) > MAX_CHUNKS:
            raise OneDiffError(f"The prompt is longer than {MAX_CHUNKS} chunks of {room} tokens. Shorten it.")
    return chunks


def _words(tokenizer: CLIPTokenizer, prompt: str) -> Iterator[list[Token]]:
    text, weights = parse_prompt(prompt)
    encoding = tokenizer(text, add_special_tokens=False, verbose=False).encodings[0]
    added = tokenizer.added_tokens_encoder
    names = {token_id: name for name, token_id in added.items()}
    tokens = zip(encoding.word_ids, encoding.ids, encoding.offsets)
    for _, pieces in itertools.groupby(tokens, key=lambda token: token[0]):
        word = []
        for _, token_id, (start, _) in pieces:
            ids = vector_ids(names[token_id], added) if token_id in names else [token_id]
            word += [Token(each, weights[start]) for each in ids]
        yield word


def vector_ids(name: str, added_tokens: dict[str, int]) -> list[int]:
    """diffusers gives an embedding of several vectors the tokens `name`, `name_1`, `name_2`..."""
    ids = [added_tokens[name]]
    while f"{name}_{len(ids)}" in added_tokens:
        ids.append(added_tokens[f"{name}_{len(ids)}"])
    return ids
