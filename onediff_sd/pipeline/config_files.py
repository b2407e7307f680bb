"""Edits the JSON configs that diffusers and transformers have saved."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from onediff_sd.utils.types import JsonObject

PATH_KEY_ENDINGS = ("_path", "_file", "_dir")  # as `_name_or_path` and a tokenizer's `vocab_file`


@contextlib.contextmanager
def editing(path: Path) -> Iterator[JsonObject]:
    """The file's contents, which are written back when the block ends."""
    config = json.loads(path.read_bytes())
    yield config
    path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def remove_local_paths(folder: Path) -> None:
    """Both libraries record where a model was loaded from, and a saved model is made to be passed on."""
    for path in (folder / "model_index.json", *folder.rglob("*config.json")):
        with editing(path) as config:
            _remove_paths(config)


def _remove_paths(config: JsonObject) -> None:
    for key, value in list(config.items()):
        if isinstance(value, dict):
            _remove_paths(value)
        elif isinstance(value, str) and key.endswith(PATH_KEY_ENDINGS):
            del config[key]
