"""Loads LoRA files, in Kohya's layout or PEFT's, into a pipeline."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from onediff_sd.errors import OneDiffError


def check(path: Path) -> None:
    """What can be known before the model is loaded."""
    if importlib.util.find_spec("peft") is None:
        raise OneDiffError(
            'LoRA needs the peft package: run `pip install peft`, or `pip install ".[lora]"` in a checkout.'
        )
    if not path.is_file():
        raise OneDiffError(f"There is no LoRA file {path}.")
    try:
        with safe_open(path, framework="pt") as file:
            names = file.keys()
    except (OSError, SafetensorError) as error:
        raise OneDiffError(f"Cannot read {path} as a .safetensors file: {error}.") from error
    if not any("lora" in name for name in names):
        raise OneDiffError(f"{path} holds no LoRA weights.")


def load(pipe: Any, weighted: Sequence[tuple[Path, float]]) -> None:
    adapters = [f"lora_{index}" for index in range(len(weighted))]
    for adapter, (path, _) in zip(adapters, weighted):
        try:
            pipe.load_lora_weights(str(path), adapter_name=adapter, use_safetensors=True)
        except (LookupError, RuntimeError, ValueError) as error:
            raise _misfit(path, " ".join(line.strip() for line in str(error).splitlines()[:2])) from error
        if not any(adapter in loaded for loaded in pipe.get_list_adapters().values()):
            raise _misfit(path, "It names none of the model's layers.")
    pipe.set_adapters(adapters, [weight for _, weight in weighted])


def _misfit(path: Path, detail: str) -> OneDiffError:
    return OneDiffError(f"The LoRA {path} does not fit this model; was it made for another architecture? {detail}")
