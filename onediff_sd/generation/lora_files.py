"""Loads LoRA files, in Kohya's layout or PEFT's, into a pipeline."""

import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from onediff_sd.errors import OneDiffError

PEFT_PREFIX = "base_model.model."
PEFT_SETTINGS = ("r", "lora_alpha", "target_modules", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora")
UNET_BLOCKS = ("down_blocks.", "mid_block.", "up_blocks.")


def check(path: Path) -> None:
    """What can be known before the model is loaded."""
    if importlib.util.find_spec("peft") is None:
        raise OneDiffError(
            'LoRA needs the peft package: run `pip install peft`, or `pip install ".[lora]"` in a checkout.'
        )
    if not path.is_file():
        raise OneDiffError(f"There is no LoRA file {path}.")
    if not any("lora" in name for name in _names(path)):
        raise OneDiffError(f"{path} holds no LoRA weights.")


def load(pipe: Any, weighted: Sequence[tuple[Path, float]]) -> None:
    adapters = [f"lora_{index}" for index in range(len(weighted))]
    for adapter, (path, _) in zip(adapters, weighted):
        try:
            _load_one(pipe, path, adapter)
        except (LookupError, RuntimeError, ValueError) as error:
            raise _misfit(path, " ".join(line.strip() for line in str(error).splitlines()[:2])) from error
        if not any(adapter in loaded for loaded in pipe.get_list_adapters().values()):
            raise _misfit(path, "It names none of the model's layers.")
    pipe.set_adapters(adapters, [weight for _, weight in weighted])


def _load_one(pipe: Any, path: Path, adapter: str) -> None:
    names = _names(path)
    if all(name.startswith(PEFT_PREFIX) for name in names):  # from a PEFT model's `save_pretrained`
        tensors = {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in load_file(path).items()}
        pipe.unet.load_lora_adapter(tensors, prefix=None, adapter_name=adapter, metadata=_peft_settings(path))
    elif any(name.startswith(UNET_BLOCKS) for name in names):  # from the UNet's `save_lora_adapter`
        pipe.unet.load_lora_adapter(str(path), prefix=None, adapter_name=adapter, use_safetensors=True)
    else:
        pipe.load_lora_weights(str(path), adapter_name=adapter, use_safetensors=True)


def _names(path: Path) -> list[str]:
    try:
        with safe_open(path, framework="pt") as file:
            return file.keys()
    except (OSError, SafetensorError) as error:
        raise OneDiffError(f"Cannot read {path} as a .safetensors file: {error}.") from error


def _peft_settings(path: Path) -> dict[str, Any]:
    config = path.with_name("adapter_config.json")
    try:
        return {name: value for name, value in json.loads(config.read_bytes()).items() if name in PEFT_SETTINGS}
    except (OSError, ValueError) as error:
        raise OneDiffError(f"PEFT keeps the strength of {path} in {config}, which cannot be read: {error}.") from error


def _misfit(path: Path, detail: str) -> OneDiffError:
    return OneDiffError(f"The LoRA {path} does not fit this model; was it made for another architecture? {detail}")
