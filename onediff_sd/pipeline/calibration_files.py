"""Where a model's calibration is written, and how it is found again: by the model's path, else by its weights."""

import hashlib
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from torch import nn

from onediff_sd.errors import CalibrationError, notice_once
from onediff_sd.pipeline.models import OWN_CALIBRATION, file_names, is_on_hub, model_file
from onediff_sd.quant.calibration.file import Calibration, is_part_file
from onediff_sd.quant.calibration.fingerprint import changed_layer, has_same_shapes, made_for
from onediff_sd.utils.user_cache import user_cache

FOLDER = Path("calibration")  # in the working directory
DIGEST_LENGTH = 12


def calibration_path(model: str) -> Path:
    """Where `onediff-sd quantize` writes for this model. The digest tells apart models whose names are alike."""
    identity = model if model == "demo" or not Path(model).exists() else str(Path(model).resolve())
    name = re.sub(r"[^\w.-]+", "_", Path(identity).name, flags=re.ASCII)[:60]
    digest = hashlib.sha256(identity.encode(errors="surrogateescape")).hexdigest()[:DIGEST_LENGTH]
    return FOLDER / f"{name}-{digest}.txt"


def cache_folder() -> Path:
    """Holds a copy of what `onediff-sd quantize` wrote, for commands that are run from another folder."""
    return user_cache() / "calibration"


def own_calibration(model: str, **options: object) -> Path | None:
    """The file that came with the model. Those of its parts are fetched with it."""
    if is_on_hub(model):
        for name in file_names(model, **options):
            if name.startswith(f"{Path(OWN_CALIBRATION).stem}.") and is_part_file(Path(name)):
                model_file(model, name, **options)
    return model_file(model, OWN_CALIBRATION, **options)


class CalibrationSearch:
    """Made before the model is loaded, so that a missing or damaged file is told of at once."""

    def __init__(self, model: str, **options: object) -> None:
        self._model = model
        self._written = calibration_path(model)
        self._own = own_calibration(model, **options)
        expected = self._own or (self._written if self._written.is_file() else None)
        self._expected = Calibration.load(expected) if expected else None
        self._others = [path for path in _written_files() if path != expected]
        if not (self._expected or self._others):
            raise self._missing()

    def find(self, denoiser: nn.Module) -> Calibration:
        """The model's own file, else the one written for its path, else any that was written for these weights."""
        changed = self._expected and changed_layer(self._expected, denoiser)
        if self._expected and not changed and has_same_shapes(self._expected, denoiser):
            if self._own and self._written.is_file():
                notice_once(
                    f"{self._model} has its own calibration, which wins over {self._written} "
                    "unless --calibration names that."
                )
            return self._expected
        for path in self._others:
            first_layer = Calibration.first_layer(path)
            if first_layer and made_for(first_layer, denoiser):
                calibration = Calibration.load(path)
                if made_for(calibration, denoiser):
                    return calibration
        if self._expected and changed:
            raise CalibrationError(
                f"{self._expected.place_of(changed)}: {changed} had other weights when this file was made, "
                f"so {self._model} is another model now.\nMake a new one with {self._command()}. "
                f"A fine-tune may share the old one, if it is named: --calibration {self._expected.path}"
            )
        if self._expected:  # it is another architecture's, and applying it tells which layer does not fit
            return self._expected
        raise self._missing()

    def _missing(self) -> CalibrationError:
        return CalibrationError(
            f"{self._model} has no {OWN_CALIBRATION}, and there is no {self._written}.\n"
            f"Make one with {self._command()}, or run without 8 bits: --bits 16."
        )

    def _command(self) -> str:
        return f"`onediff-sd quantize --model {shlex.quote(self._model)}`"


def _written_files() -> Iterator[Path]:
    """Those in the working directory and then those in the cache, the newest first."""
    for folder in (FOLDER, cache_folder()):
        paths = [path for path in folder.glob(f"*-{'[0-9a-f]' * DIGEST_LENGTH}.txt") if path.is_file()]
        yield from sorted(paths, key=os.path.getmtime, reverse=True)
