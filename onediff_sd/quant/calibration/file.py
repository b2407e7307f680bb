"""The calibration file: `<layer> <input scale> <input zero point> <weight scales> [<smoothing>]`, a line a layer."""

import io
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onediff_sd.errors import CalibrationError
from onediff_sd.utils.files import write_atomically

Vector = NDArray[np.float32]

MAX_BYTES = 256 << 20
MAX_LAYERS = 1 << 16
MAX_CHANNELS = 1 << 20
SMALLEST, LARGEST = 1e-15, 1e15  # so that the reciprocal of a product of two fits a float32
REMAKE = "make a new one with `onediff-sd quantize --model ...`."


@dataclass(frozen=True, eq=False)
class LayerCalibration:
    """The first three fields describe the layer without smoothing. An input scale of 0 was not measured."""

    input_scale: float
    zero_point: int
    weight_scales: Vector  # one for each output channel
    smoothing: Vector | None = None  # one for each input channel; the same input scale covers input / smoothing
    line: int | None = None  # in the file it came from

    def __post_init__(self) -> None:
        if self.input_scale != 0:
            _check_range("an input scale", np.array([self.input_scale]), SMALLEST)
        _check_range("a weight scale", self.weight_scales, 0)
        if self.smoothing is not None:
            _check_range("a smoothing factor", self.smoothing, SMALLEST)

    @property
    def has_input_range(self) -> bool:
        """Whether the input scale can be used: 0 means unmeasured, and only a zero point of 0 is understood."""
        return self.input_scale > 0 and self.zero_point == 0

    @classmethod
    def parse(cls, columns: list[str], line: int) -> "LayerCalibration":
        """From the columns after the layer's name. A `ValueError` says what is wrong with them."""
        if len(columns) not in (3, 4):
            raise ValueError(
                "a line needs a name, an input scale, a zero point, weight scales and at most one more column"
            )
        smoothing = _vector(columns[3]) if len(columns) == 4 else None
        return cls(float(columns[0]), int(columns[1]), _vector(columns[2]), smoothing, line)

    def __str__(self) -> str:
        vectors = (",".join(map(str, v)) for v in (self.weight_scales, self.smoothing) if v is not None)
        return f"{self.input_scale or 0} {self.zero_point} {' '.join(vectors)}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LayerCalibration) and str(self) == str(other)


@dataclass(frozen=True)
class Calibration:
    """Which layers of a denoiser run at 8 bits, and with what scales."""

    layers: dict[str, LayerCalibration] = field(repr=False)
    path: Path | None = field(default=None, compare=False)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Calibration":
        calibration = cls({}, Path(path))
        layers = calibration.layers
        for number, line in enumerate(io.StringIO(_read(Path(path)), newline=None), 1):
            if not (columns := line.split(maxsplit=5)):
                continue
            name = columns[0]
            try:
                if name in layers:
                    raise ValueError(f"this layer is already on line {layers[name].line}")
                if len(layers) == MAX_LAYERS:
                    raise ValueError(f"a file may list at most {MAX_LAYERS} layers")
                layers[name] = LayerCalibration.parse(columns[1:], number)
            except ValueError as problem:
                message = f"{path}, line {number}: {name[:200]}: {str(problem)[:200]}."
                raise CalibrationError(f"{message}\nThe file is damaged or cut short; {REMAKE}") from None
        if not layers:
            raise CalibrationError(f"{path} is empty; {REMAKE}")
        return calibration

    def save(self, path: str | os.PathLike[str]) -> None:
        text = "".join(f"{name} {layer}\n" for name, layer in self.layers.items())
        try:
            write_atomically(Path(path), text.encode())
        except OSError as error:
            raise CalibrationError(f"Cannot write the calibration file {path}: {error.strerror}.") from error

    def without_input_ranges(self) -> "Calibration":
        """The same layers as four-column lines, which measure their inputs at run time."""
        unmeasured = {n: replace(c, input_scale=0, zero_point=0, smoothing=None) for n, c in self.layers.items()}
        return replace(self, layers=unmeasured)

    def mismatch(self, name: str, problem: str) -> CalibrationError:
        """The error for a layer that the model and this calibration disagree on."""
        line = self.layers[name].line if name in self.layers else None
        place = f"{self.path or 'The calibration'}{f', line {line}' if line else ''}"
        return CalibrationError(f"{place}: {name} {problem}.\nIt is cut short or was made for another model; {REMAKE}")


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            contents = file.read(MAX_BYTES + 1)
        if len(contents) > MAX_BYTES:
            raise CalibrationError(f"{path} is not a calibration file: it is larger than {MAX_BYTES >> 20} MiB.")
        return contents.decode("utf-8-sig")
    except OSError as error:
        raise CalibrationError(f"Cannot read the calibration file {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise CalibrationError(f"{path} is not a calibration file: it is not UTF-8 text.") from error


def _vector(column: str) -> Vector:
    if column.count(",") >= MAX_CHANNELS:
        raise ValueError(f"a layer may have at most {MAX_CHANNELS} channels")
    with np.errstate(over="ignore"):  # the range check refuses what overflows
        return np.array(column.split(","), dtype=np.float32)


def _check_range(what: str, values: NDArray[np.floating], least: float) -> None:
    if len(wrong := values[~((values >= least) & (values <= LARGEST))]):
        raise ValueError(f"{what} is {wrong[0]:g}, but must be from {least:g} to {LARGEST:g}")
