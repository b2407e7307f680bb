"""Where a model's files are: in the package, a folder, a single checkpoint or a hub repository."""

import json
from pathlib import Path

from onediff_sd.errors import OneDiffError
from onediff_sd.pipeline import hub
from onediff_sd.pipeline.checkpoints.file import check_format
from onediff_sd.utils.partials import remove_leftovers
from onediff_sd.utils.types import JsonObject

DEMO = Path(__file__).parents[1] / "data" / "demo"
INDEX = "model_index.json"
OWN_CALIBRATION = "calibrate_info.txt"
CLIP_WEIGHTS = "model.safetensors"  # in the folder of a packed model's text encoder
CHOICES = "A model is a diffusers folder, a .safetensors checkpoint, a hub id such as owner/name, or `demo`."


def location(model: str) -> str:
    """What diffusers calls this model."""
    return str(DEMO) if model == "demo" else model


def is_on_hub(model: str) -> bool:
    """A local path wins over a repository of the same name."""
    return not Path(location(model)).exists() and hub.is_repository_id(model)


def check_model(model: str, config: str | None = None, **options: object) -> None:
    """Refuse a model that is not there, without loading it. `options` are `from_pretrained`'s."""
    path = Path(location(model))
    if not path.exists():
        remove_leftovers(path.resolve().parent)  # puts back a packed model that a killed save had moved aside
    if path.is_file():
        check_format(path)
    elif not path.is_dir() and not is_on_hub(model):
        raise OneDiffError(f"There is no model {model}. {CHOICES}")
    elif model_file(model, INDEX, **options) is None:
        raise OneDiffError(f"The {'folder' if path.is_dir() else 'repository'} {model} has no {INDEX}. {CHOICES}")

    if config and not path.is_file():
        raise OneDiffError(f"{model} has its own configs. --config is for a .safetensors checkpoint: leave it out.")
    if config and model_file(config, INDEX, **options) is None:
        raise OneDiffError(f"The config {config} is not a diffusers folder: it has no {INDEX}.")


def file_names(model: str, **options: object) -> set[str]:
    """The files of the model's folder or repository, and of its parts. Nothing is downloaded."""
    if is_on_hub(model):
        return hub.file_names(model, **options)
    folder = Path(location(model))
    return {path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern)}


def model_file(model: str, name: str, **options: object) -> Path | None:
    """A file of the model's folder or repository, fetched if need be. None if it has no such file."""
    if is_on_hub(model):
        return hub.download(model, name, **options) if name in hub.file_names(model, **options) else None
    path = Path(location(model), name)
    return path if path.is_file() else None


def read_config(model: str, name: str, **options: object) -> JsonObject:
    """One of the model's JSON files. It is empty if the model has no such file."""
    path = model_file(model, name, **options)
    if path is None:
        return {}
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise OneDiffError(f"Cannot read {name} of {model}: {error}") from error
    if not isinstance(config, dict):
        raise OneDiffError(f"Cannot read {name} of {model}: it is not a JSON object.")
    return config


def config_folder(model: str, part: str, **options: object) -> Path:
    """The local folder of a part that has no weights, such as a tokenizer."""
    names = sorted(name for name in file_names(model, **options) if name.startswith(f"{part}/"))
    if not names:
        raise OneDiffError(f"{model} has no {part}.")
    if not is_on_hub(model):
        return Path(location(model), part)
    paths = [hub.download(model, name, **options) for name in (INDEX, *names)]  # the index marks a cached model
    return paths[-1].parent
