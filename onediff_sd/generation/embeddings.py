"""Textual inversion: vectors that a name in a prompt stands for."""

from __future__ import annotations

import json
import os
import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from tokenizers import AddedToken, Tokenizer
from torch import Tensor, nn

from onediff_sd.errors import OneDiffError
from onediff_sd.generation.clip_prompts import TextEncoder, text_encoders, vector_ids

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline
    from transformers import CLIPTokenizer, PreTrainedModel

Embedding = Tensor | Mapping[str, Tensor]  # [vectors, width], or SDXL's two under `clip_l` and `clip_g`

XL_KEYS = {"text_encoder": "clip_l", "text_encoder_2": "clip_g"}
MAX_FILE_BYTES = 64 * 2**20


def load_embeddings(pipe: DiffusionPipeline, paths: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Add the files' embeddings, and return the names that call them up in a prompt.

    The name is the file's own without its suffix, unless the file is diffusers', which names its token.
    """
    embeddings: dict[str, Embedding] = {}
    for path in dict.fromkeys(map(Path, paths)):
        for name, embedding in _read(path).items():
            if name in embeddings:
                raise OneDiffError(f"Two embeddings are called {name}. Rename {path}, or leave it out.")
            embeddings[name] = embedding
    add_embeddings(pipe, embeddings)
    return list(embeddings)


def add_embeddings(pipe: DiffusionPipeline, embeddings: Mapping[str, Embedding]) -> None:
    """Add all of them, or raise and add none. A name counts as a whole word, in any letter case."""
    if not embeddings:
        return
    if not hasattr(pipe, "unet"):
        raise OneDiffError(f"Embeddings are for SD 1.x, SD 2.x and SDXL, not for a {type(pipe).__name__}.")
    encoders = text_encoders(pipe)
    rows = {part: _rows(pipe, part, encoder, embeddings) for part, encoder in encoders.items()}
    for part, (tokenizer, model) in encoders.items():
        tokens = list(rows[part])
        tokenizer.add_tokens([AddedToken(token, single_word=True, normalized=True) for token in tokens])
        table = model.get_input_embeddings().weight
        vectors = torch.stack([vector.to(table) for vector in rows[part].values()])
        _set_table(model, torch.cat([table[: tokenizer.convert_tokens_to_ids(tokens[0])], vectors]))
        # Older configs have CLIP pool at the highest token id, which is now an embedding's and not the end's.
        getattr(model, "text_model", model).eos_token_id = tokenizer.eos_token_id


def remove_embeddings(pipe: DiffusionPipeline, names: Iterable[str]) -> None:
    """Undo `add_embeddings` for these names. Other embeddings stay."""
    names = [name.lower() for name in names]
    if not names:
        return
    encoders = list(text_encoders(pipe).values())
    tokens = [encoder.tokenizer.added_tokens_encoder for encoder in encoders]
    for (tokenizer, model), added in zip(encoders, tokens):
        removed = {token_id for name in names for token_id in vector_ids(name, added)}
        table = model.get_input_embeddings().weight
        first = min(removed)
        later = [token_id for token_id in range(first, len(table)) if token_id not in removed]
        _set_table(model, torch.cat([table[:first], table[later]]))
        _remove_tokens(tokenizer, {token for token, token_id in added.items() if token_id in removed})


def _rows(
    pipe: DiffusionPipeline, part: str, encoder: TextEncoder, embeddings: Mapping[str, Embedding]
) -> dict[str, Tensor]:
    """The tokens to add to one text encoder, each with its vector."""
    width = encoder.model.get_input_embeddings().embedding_dim
    rows: dict[str, Tensor] = {}
    for name, embedding in embeddings.items():
        vectors = _vectors_for(pipe, part, name, embedding)
        if vectors.ndim != 2 or vectors.shape[1] != width or not len(vectors):
            raise OneDiffError(
                f"The embedding {name} has the shape {tuple(vectors.shape)}, but this model's {part} takes "
                f"vectors of {width}. It was made for another kind of model."
            )
        if not vectors.isfinite().all():
            raise OneDiffError(f"The embedding {name} holds NaNs or infinities. The file is damaged.")
        tokens = [name.lower(), *(f"{name.lower()}_{index}" for index in range(1, len(vectors)))]
        for token in [*tokens, f"{name.lower()}_{len(vectors)}"]:  # the last would pass for one more vector
            if token in rows or encoder.tokenizer.backend_tokenizer.token_to_id(token) is not None:
                raise OneDiffError(f"The embedding {name} clashes with the token {token}. Give it another name.")
        rows.update(zip(tokens, vectors.detach()))
    return rows


def _vectors_for(pipe: DiffusionPipeline, part: str, name: str, embedding: Embedding) -> Tensor:
    is_xl = hasattr(pipe, "text_encoder_2")
    if isinstance(embedding, Tensor):
        if is_xl:
            raise OneDiffError(f"The embedding {name} is for SD 1.x or 2.x. SDXL needs one with clip_l and clip_g.")
        return torch.atleast_2d(embedding)
    if not is_xl and "clip_g" in embedding:
        raise OneDiffError(f"The embedding {name} is for SDXL, and this model is not one.")
    if XL_KEYS[part] not in embedding:
        raise OneDiffError(f"The embedding {name} has no {XL_KEYS[part]}, which this model needs.")
    return torch.atleast_2d(embedding[XL_KEYS[part]])


def _set_table(model: PreTrainedModel, weight: Tensor) -> None:
    """transformers' `resize_token_embeddings` would fill a whole new table from the user's random generator."""
    layer = model.get_input_embeddings()
    layer.weight = nn.Parameter(weight.detach(), layer.weight.requires_grad)
    layer.num_embeddings = len(weight)
    model.config.vocab_size = len(weight)


def _remove_tokens(tokenizer: CLIPTokenizer, tokens: set[str]) -> None:
    """A tokenizer has no call for this. Reading it anew numbers the remaining added tokens in order."""
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    state["added_tokens"] = [token for token in state["added_tokens"] if token["content"] not in tokens]
    tokenizer._tokenizer = Tokenizer.from_str(json.dumps(state))


def _read(path: Path) -> dict[str, Embedding]:
    state = _load(path)
    if isinstance(state, Tensor):
        return {path.stem: state}
    if isinstance(state, dict) and "string_to_param" in state:  # the web UI's
        state = {"emb_params": next(iter(state["string_to_param"].values()), None)}
    tensors = (
        {key: value for key, value in state.items() if isinstance(value, Tensor)} if isinstance(state, dict) else {}
    )
    if "emb_params" in tensors:
        return {path.stem: tensors["emb_params"]}
    if tensors.keys() & XL_KEYS.values():
        return {path.stem: tensors}
    if not tensors or any(key.endswith((".weight", ".alpha")) for key in tensors):
        raise OneDiffError(f"{path} holds no embedding. If it is a LoRA, give it with --lora.")
    return dict(tensors)  # diffusers'


def _load(path: Path) -> object:
    if not path.is_file():
        raise OneDiffError(f"There is no embedding file {path}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise OneDiffError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB, so it is a LoRA or a model, not an embedding.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([nn.ParameterDict]):  # which the first trainers saved
            return torch.load(path, map_location="cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, EOFError, LookupError, OSError, RuntimeError) as error:
        raise OneDiffError(
            f"{path} cannot be read as an embedding: it is damaged, or holds more than tensors. "
            "Give a .safetensors, .pt or .bin file."
        ) from error
