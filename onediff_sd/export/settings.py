"""Writes the configs, scheduler and tokenizers of an export.

Optimum runs on transformers 4, so they are written in the forms that both 4 and 5 read.
"""

from pathlib import Path

import transformers
from diffusers import DiffusionPipeline, ModelMixin

from onediff_sd.export.parts import TEXT_ENCODERS, Part
from onediff_sd.pipeline.config_files import editing, remove_local_paths

TOKENIZERS = ("tokenizer", "tokenizer_2")
HELPERS = ("scheduler", "feature_extractor", *TOKENIZERS)
OLDER_CLASS_NAMES = {
    "T5Tokenizer": "T5TokenizerFast",  # in 4 only the fast one reads tokenizer.json
    "CLIPImageProcessorPil": "CLIPImageProcessor",
}


def write_settings(pipe: DiffusionPipeline, parts: dict[str, Part], folder: Path) -> None:
    for name, part in parts.items():
        model: transformers.PreTrainedModel | ModelMixin = part.module
        owner = model.config if name in TEXT_ENCODERS else model
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(owner.to_json_string(), encoding="utf-8")
    for name in HELPERS:
        helper = getattr(pipe, name, None)
        if helper is None:
            continue
        helper.save_pretrained(folder / name)
        if name in TOKENIZERS:
            _backport_tokenizer(helper, folder / name)
    _write_index(pipe, folder, exported={*parts, *HELPERS, "vae"})
    remove_local_paths(folder)


def _backport_tokenizer(tokenizer: transformers.PreTrainedTokenizerFast, folder: Path) -> None:
    if isinstance(tokenizer, transformers.CLIPTokenizer):
        tokenizer.backend_tokenizer.model.save(str(folder))  # vocab.json and merges.txt
    with editing(folder / "tokenizer_config.json") as config:
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        if isinstance(tokenizer, transformers.T5Tokenizer):
            # With this key, 4 would rebuild tokenizer.json from a spiece.model, which 5 does not save.
            config.pop("add_prefix_space", None)


def _write_index(pipe: DiffusionPipeline, folder: Path, exported: set[str]) -> None:
    pipe.save_config(folder)
    with editing(folder / "model_index.json") as index:
        for name in pipe.components:
            if name not in exported:
                index[name] = [None, None]
                continue
            library, class_name = index[name]
            index[name] = [library, OLDER_CLASS_NAMES.get(class_name, class_name)]
