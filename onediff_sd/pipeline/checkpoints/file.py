"""Reads a single file, and makes modules of its tensors."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import accelerate
import safetensors
import torch
from torch import Tensor, nn

from onediff_sd.errors import OneDiffError
from onediff_sd.utils.types import JsonObject

Weights = dict[str, Tensor]
Config = JsonObject
Model = TypeVar("Model", bound=nn.Module)

PICKLES = (".ckpt", ".pt", ".pth", ".bin")
# Tensors that stand beside quantized weights. Without them, those weights would give noise.
QUANTIZED = {
    "scaled FP8": (".scaled_fp8", ".scale_weight"),
    "scaled FP8 or another scaled format": (".weight_scale", ".comfy_quant"),
    "bitsandbytes": (".absmax", ".SCB"),
}


@dataclass(frozen=True)
class Checkpoint:
    """The tensors are mapped from the file, so one that is not used is never read."""

    path: Path
    tensors: Weights
    metadata: dict[str, str]
    given_prediction: str | None = None  # the caller's word, which wins over the file's

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        check_format(path)
        try:
            with safetensors.safe_open(path, "pt") as file:
                names = file.keys()
                _refuse_quantized(path, names)
                return cls(path, {name: file.get_tensor(name) for name in names}, file.metadata() or {})
        except safetensors.SafetensorError as error:
            raise OneDiffError(f"{path} is damaged or cut short ({error}). Download it again.") from error

    def under(self, *prefixes: str) -> Weights:
        """The tensors under the first of these prefixes that has any, named without it."""
        for prefix in prefixes:
            names = [name for name in self.tensors if name.startswith(prefix)]
            if names:
                return {name.removeprefix(prefix): self.tensors[name] for name in names}
        return {}

    def build(self, part: str, construct: Callable[[], Model], weights: Weights, dtype: torch.dtype) -> Model:
        """A module that holds these weights. Nothing is initialized, and only another dtype makes a copy."""
        with accelerate.init_empty_weights(include_buffers=False):
            module = construct()
        expected = module.state_dict()
        for name, empty in expected.items():
            if weights.get(name) is None:
                raise self.incomplete(f"{part}.{name}")
            if weights[name].shape != empty.shape:
                raise OneDiffError(
                    f"{part}.{name} has the shape {list(weights[name].shape)} in {self.path}, but its config asks "
                    f"for {list(empty.shape)}. Give --config a folder of this file's architecture."
                )
        module.load_state_dict({name: weights[name].to(dtype).contiguous() for name in expected}, assign=True)
        return module.eval()

    def incomplete(self, name: str) -> OneDiffError:
        return OneDiffError(f"{self.path} is incomplete: it has no weights for {name}.")


def check_format(path: Path) -> None:
    """Refuse what is not safetensors, by the name of what it is."""
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise OneDiffError(f"Cannot read {path}: {error.strerror}.") from error
    if start.startswith(b"GGUF"):
        raise OneDiffError(f"{path} is a GGUF file, which cannot be loaded. Use the model's float .safetensors file.")
    if start.startswith(b"version https://git-lfs"):
        raise OneDiffError(f"{path} is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`.")
    if path.suffix.lower() in PICKLES:
        raise OneDiffError(f"{path} is not a .safetensors file but a pickle, which can run code. Convert it first.")
    if path.suffix.lower() != ".safetensors":
        raise OneDiffError(f"{path} is not a .safetensors file.")


def count_numbered(weights: Weights, prefix: str) -> int:
    """The length of the list of modules that are named `prefix.0`, `prefix.1` and so on."""
    pattern = re.compile(rf"{re.escape(prefix)}\.(\d+)\.")
    matches = filter(None, map(pattern.match, weights))
    return max((int(match[1]) + 1 for match in matches), default=0)


def _refuse_quantized(path: Path, names: Iterable[str]) -> None:
    for name in names:
        for kind, endings in QUANTIZED.items():
            if f".{name}".endswith(endings):
                raise OneDiffError(
                    f"{path} is quantized as {kind} (it has {name}), which cannot be loaded. "
                    "Use the model's float16 or bfloat16 file."
                )
