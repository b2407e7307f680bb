"""The CLIP text encoders of a single file, in transformers' layout or OpenCLIP's."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
from diffusers.loaders.single_file_utils import convert_open_clip_checkpoint
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer, PreTrainedModel

from onediff_sd.errors import OneDiffError
from onediff_sd.pipeline.checkpoints.file import Checkpoint, Config, Weights, count_numbered

HEAD_WIDTH = 64
SD1_REPOSITORY = "stable-diffusion-v1-5/stable-diffusion-v1-5"
SDXL_REPOSITORY = "stabilityai/stable-diffusion-xl-base-1.0"


@dataclass(frozen=True)
class TextEncoder:
    """Where a family keeps one text encoder, and what its tensors do not tell."""

    prefixes: tuple[str, ...]
    tokenizer: tuple[str, str]  # a repository and a folder in it
    activation: str
    projects: bool = False
    max_layers: int | None = None


# OpenCLIP's tokenizer differs from CLIP's in its padding token. SD 2's own repositories are withdrawn.
_OPEN_CLIP_TOKENIZER = (SDXL_REPOSITORY, "tokenizer_2")
SD1_CLIP = TextEncoder(
    ("cond_stage_model.transformer.", "conditioner.embedders.0.transformer."),
    (SD1_REPOSITORY, "tokenizer"),
    "quick_gelu",
)
SD2_CLIP = TextEncoder(
    ("cond_stage_model.model.", "conditioner.embedders.0.model."),  # the second is SD-Turbo's
    _OPEN_CLIP_TOKENIZER,
    "gelu",
    max_layers=23,  # the file may hold a 24th, but the UNet was trained on the output of the one before
)
SDXL_CLIP = TextEncoder(("conditioner.embedders.0.transformer.",), (SDXL_REPOSITORY, "tokenizer"), "quick_gelu")
SDXL_OPEN_CLIP = TextEncoder(
    ("conditioner.embedders.1.model.", "conditioner.embedders.0.model."),  # the second is the refiner's
    _OPEN_CLIP_TOKENIZER,
    "gelu",
    projects=True,
)


def build_text_encoder(
    checkpoint: Checkpoint, part: str, kind: TextEncoder, config: Config, tokenizer: CLIPTokenizer, dtype: torch.dtype
) -> PreTrainedModel:
    """An empty `config` is made from the tensors."""
    stored = checkpoint.under(*kind.prefixes)
    if not stored:
        raise OneDiffError(f"{checkpoint.path} has no {part}. Use the whole checkpoint, not the UNet alone.")
    weights = _from_open_clip(stored) if "token_embedding.weight" in stored else stored
    # Files and transformers' classes each come with and without this level, so both names are offered.
    weights = {name.removeprefix("text_model."): tensor for name, tensor in weights.items()}
    settings = CLIPTextConfig.from_dict((config or _architecture(weights, kind, tokenizer)) | {"dtype": dtype})
    weights |= {f"text_model.{name}": tensor for name, tensor in weights.items()}
    model_class = CLIPTextModelWithProjection if kind.projects else CLIPTextModel
    return checkpoint.build(part, lambda: model_class(settings), weights, dtype)


def _from_open_clip(stored: Weights) -> Weights:
    width = stored["token_embedding.weight"].shape[1]
    model = SimpleNamespace(config=SimpleNamespace(hidden_size=width))  # all that the converter asks of one
    weights = convert_open_clip_checkpoint(model, stored, prefix="")
    if "text_projection.weight" in stored:  # a Linear's weight, where OpenCLIP's own is its transpose
        weights["text_projection.weight"] = stored["text_projection.weight"]
    return weights


def _architecture(weights: Weights, kind: TextEncoder, tokenizer: CLIPTokenizer) -> Config:
    vocabulary, width = weights["embeddings.token_embedding.weight"].shape
    layers = count_numbered(weights, "encoder.layers")
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": len(weights["encoder.layers.0.mlp.fc1.weight"]),
        "projection_dim": len(weights["text_projection.weight"]) if kind.projects else width,
        "num_hidden_layers": min(layers, kind.max_layers or layers),
        "num_attention_heads": max(width // HEAD_WIDTH, 1),
        "max_position_embeddings": len(weights["embeddings.position_embedding.weight"]),
        "hidden_act": kind.activation,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
