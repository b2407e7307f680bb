"""Reads an adapter file into its layers' tensors, whichever trainer named them. It knows no model."""

import functools
import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from diffusers.utils.state_dict_utils import (
    DIFFUSERS_OLD_TO_PEFT,
    DIFFUSERS_TO_PEFT,
    UNET_TO_DIFFUSERS,
    convert_state_dict,
)
from safetensors import SafetensorError, safe_open
from torch import Tensor

from onediff_sd.errors import OneDiffError
from onediff_sd.generation.loras.names import KEPT_NAMES
from onediff_sd.pipeline.tensor_files import read_tensors
from onediff_sd.utils.types import JsonObject

# What follows a layer's name in a key, and the one name under which we know each.
ROLES = {
    "lora_A": "down",
    "lora_down": "down",
    "lora_B": "up",
    "lora_up": "up",
    "lora_B.bias": "up_bias",
    "lora_mid": "mid",
    "alpha": "alpha",
    "dora_scale": "dora_scale",
    "lora_magnitude_vector": "magnitude",
    "magnitude": "magnitude",
    "diff": "diff",
    "w_norm": "diff",
    "diff_b": "diff_b",
    "b_norm": "diff_b",
}
LYCORIS_ROLE = r"hada_w[12]_[ab]|lokr_w[12](?:_[ab])?|hada_t[12]|lokr_t2"
KEY = re.compile(rf"(?P<layer>.+?)\.(?P<role>{'|'.join(map(re.escape, ROLES))}|{LYCORIS_ROLE})(\.weight)?")
ADAPTER_NAME = re.compile(r"\.default(_\d+)?(?=\.weight$|\.bias$|$)")  # left in by a plain `state_dict()`
XLABS_KEY = re.compile(r"_blocks\.\d+\.processor\.(qkv|proj)_lora\d?\.(up|down)\.weight$")
EMBEDDING_KEY = re.compile(r"bundle_emb\.(?P<token>.+)\.((?P<encoder>clip_[lg])|emb_params|string_to_param\.\*)")
UNUSED_KEY = re.compile(r"bundle_emb\..+\.string_to_token\.\*")
OTHER_KINDS = {
    r"\.oft_|\.boft_": "an OFT adapter",
    r"\.[ab][12]\.weight$": "a GLoRA",
    r"\.on_input$|\.ia3_": "an IA3 adapter",
    r"^lora_controlnet$": "a Control-LoRA",
    r"^lllite_": "a ControlNet-LLLite",
    r"\.lora_embedding_[AB]": "a LoRA on an embedding table",
}
PEFT_PREFIX = "base_model.model."


@dataclass
class Contents:
    layers: dict[str, dict[str, Tensor]]  # by the file's name for the layer, then by role
    embeddings: dict[str, Any]  # a tensor for each name, or one for each of SDXL's text encoders
    settings: JsonObject  # PEFT's, where it keeps the strength outside the tensors


@dataclass(frozen=True)
class LoraFile:
    """A file as it is on disk now. One that was replaced since is not equal to it."""

    path: Path = field(compare=False)
    identity: tuple[tuple[int, ...], ...]

    @classmethod
    def at(cls, path: Path) -> "LoraFile":
        try:
            if not path.is_file():
                raise OneDiffError(f"There is no LoRA file {path}.")
            stats = [file.stat() for file in (path, _config_beside(path)) if file.is_file()]
        except OSError as error:
            raise OneDiffError(f"Cannot read {path}: {error.strerror}.") from error
        return cls(path, tuple((s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats))

    def __str__(self) -> str:
        return str(self.path)

    def check(self) -> dict[str, Any]:
        """Refuse what the header shows to be wrong. Returns PEFT's settings."""
        try:
            with safe_open(self.path, framework="pt") as file:
                keys = file.keys()
                metadata = file.metadata() or {}
        except (OSError, SafetensorError) as error:
            raise OneDiffError(f"Cannot read {self} as a .safetensors file: {error}.") from error
        _check_keys(self, keys)
        return _peft_settings(self.path, keys, metadata)

    def read(self, device: torch.device) -> Contents:
        settings = self.check()
        try:
            tensors = read_tensors(self.path, device, stays_on_host=lambda key: key.endswith(".alpha"))
        except (KeyError, OSError, RuntimeError, SafetensorError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise OneDiffError(f"Cannot read the tensors in {self}: {error!r}.") from error
        if empty := next((key for key, tensor in tensors.items() if not tensor.numel()), None):
            raise OneDiffError(f"The LoRA {self} is damaged: {empty} is empty.")
        return _contents(self, tensors, settings)


@dataclass(eq=False)
class LoraDict:
    """A file's tensors that the caller has read already."""

    tensors: Mapping[str, Tensor]

    def __str__(self) -> str:
        return "given as a dict"

    def read(self, device: torch.device) -> Contents:
        _check_keys(self, self.tensors)
        return _contents(self, {key: tensor.to(device, copy=True) for key, tensor in self.tensors.items()}, {})


Source = LoraFile | LoraDict


@functools.lru_cache(maxsize=KEPT_NAMES)
def parse_key(key: str) -> tuple[str, str] | None:
    """The layer and the role that a key names."""
    key = ADAPTER_NAME.sub("", key)
    if key.endswith((".up.weight", ".down.weight")):  # diffusers' layouts from before PEFT
        renames = DIFFUSERS_OLD_TO_PEFT | DIFFUSERS_TO_PEFT if key.startswith("text_encoder") else UNET_TO_DIFFUSERS
        (key,) = convert_state_dict({key: None}, renames)
    match = KEY.fullmatch(key)
    return (match["layer"], ROLES.get(match["role"], match["role"])) if match else None


def _check_keys(source: Source, keys: Collection[str]) -> None:
    others = (EMBEDDING_KEY, UNUSED_KEY, XLABS_KEY)
    unknown = [key for key in keys if not parse_key(key) and not any(kind.search(key) for kind in others)]
    for pattern, kind in OTHER_KINDS.items():
        if key := next(filter(re.compile(pattern).search, unknown), None):
            raise OneDiffError(f"The LoRA {source} is {kind}, which cannot be applied. Its first such key is {key}.")
    if len(unknown) == len(keys):
        raise OneDiffError(f"{source} holds no LoRA weights.")
    if unknown:
        raise OneDiffError(f"The LoRA {source} has a tensor of an unknown kind, which cannot be applied: {unknown[0]}.")


def _contents(source: Source, tensors: dict[str, Tensor], settings: JsonObject) -> Contents:
    tensors = {key: tensor.half() if tensor.itemsize == 1 else tensor for key, tensor in tensors.items()}
    _check_finite(source, tensors)
    if any(map(XLABS_KEY.search, tensors)):
        from diffusers.loaders.lora_conversion_utils import _convert_xlabs_flux_lora_to_diffusers

        tensors = _convert_xlabs_flux_lora_to_diffusers(tensors)
    contents = Contents({}, {}, settings)
    for key, tensor in tensors.items():
        if embedding := EMBEDDING_KEY.fullmatch(key):
            if embedding["encoder"]:
                contents.embeddings.setdefault(embedding["token"], {})[embedding["encoder"]] = tensor
            else:
                contents.embeddings[embedding["token"]] = tensor
        elif parsed := parse_key(key):
            layer, role = parsed
            contents.layers.setdefault(layer, {})[role] = tensor
    return contents


def _check_finite(source: Source, tensors: Mapping[str, Tensor]) -> None:
    factors = {key: tensor for key, tensor in tensors.items() if tensor.numel() > 1 and tensor.is_floating_point()}
    if not torch.nn.utils.get_total_norm(factors.values(), math.inf).isfinite():
        key = next(key for key, tensor in factors.items() if not tensor.isfinite().all())
        raise OneDiffError(f"The LoRA {source} is damaged: {key} holds NaN or infinite values.")


def _config_beside(path: Path) -> Path:
    return path.with_name("adapter_config.json")


def _peft_settings(path: Path, keys: Collection[str], metadata: Mapping[str, str]) -> JsonObject:
    # Flux trainers publish files with PEFT's prefix, the original block names and no config.
    from_peft = all(key.startswith(PEFT_PREFIX) for key in keys) and not any("double_blocks" in key for key in keys)
    in_header = metadata.get("lora_adapter_metadata")
    if not (in_header or from_peft):
        return {}
    try:
        return dict(json.loads(in_header or _config_beside(path).read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        place = "its header" if in_header else _config_beside(path)
        raise OneDiffError(f"PEFT keeps the strength of {path} in {place}, which cannot be read: {error}.") from error
