"""The calibration file, with a line for each layer of one module:

    <layer> <input scale> <input zero point> <weight scales> [<smoothing> [<input means>]]

The first line ends in one more column, such as `crc32=0a1b2c3d,vae_decoder`: a checksum, and the
pipeline's other parts that have files beside this one. OneDiff's scripts read four columns, and
apply every line to the UNet, so there can be no header.
"""

import io
import os
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onediff_sd.errors import CalibrationError, notice_once
from onediff_sd.utils.files import write_atomically

Vector = NDArray[np.float32]

MAX_BYTES = 256 << 20
MAX_LAYERS = 1 << 16
MAX_CHANNELS = 1 << 20
# So that the reciprocal of a product of two fits a float32.
SMALLEST = 1e-15
LARGEST = 1e15
REMAKE = "make a new one with `onediff-sd quantize --model ...`."

PART = r"(?:transformer_2|vae_decoder|controlnet(?:_\d{1,2})?)"
STAMP_START = "crc32="
STAMP = re.compile(rf"{STAMP_START}(?P<checksum>[0-9a-f]{{8}})(?P<parts>(?:,{PART}){{0,99}})")


@dataclass(frozen=True, eq=False)
class LayerCalibration:
    """The first three fields describe the layer without smoothing. An input scale of 0 was not measured."""

    input_scale: float
    zero_point: int
    weight_scales: Vector  # one for each output channel
    smoothing: Vector | None = None  # one for each input channel; the same input scale covers input / smoothing
    line: int | None = None  # in the file it came from
    input_means: Vector | None = None  # of a convolution's input channels, for bias correction; needs smoothing

    def __post_init__(self) -> None:
        if self.input_scale != 0:
            _check_range("an input scale", np.array([self.input_scale]), SMALLEST)
        _check_range("a weight scale", self.weight_scales, 0)
        if self.smoothing is not None:
            _check_range("a smoothing factor", self.smoothing, SMALLEST)
        if self.input_means is not None:
            _check_range("an input mean", self.input_means, -LARGEST)

    @property
    def has_input_range(self) -> bool:
        """Whether the input scale can be used: 0 means unmeasured, and only a zero point of 0 is understood."""
        return self.input_scale > 0 and self.zero_point == 0

    @classmethod
    def parse(cls, columns: list[str], line: int) -> "LayerCalibration":
        """From the columns after the layer's name. A `ValueError` says what is wrong with them."""
        if len(columns) not in (3, 4, 5):
            raise ValueError(
                "a line needs a name, an input scale, a zero point, weight scales and at most two more columns"
            )
        smoothing = _vector(columns[3]) if len(columns) > 3 else None
        input_means = _vector(columns[4]) if len(columns) > 4 else None
        return cls(float(columns[0]), int(columns[1]), _vector(columns[2]), smoothing, line, input_means)

    def __str__(self) -> str:
        columns = (self.weight_scales, self.smoothing, None if self.smoothing is None else self.input_means)
        vectors = (",".join(map(str, v)) for v in columns if v is not None)
        return f"{self.input_scale or 0} {self.zero_point} {' '.join(vectors)}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LayerCalibration) and str(self) == str(other)


@dataclass(frozen=True)
class Calibration:
    """Which layers of a denoiser run at 8 bits, and with what scales. `parts` says the same of other modules."""

    layers: dict[str, LayerCalibration] = field(repr=False)
    path: Path | None = field(default=None, compare=False)
    parts: dict[str, "Calibration"] = field(default_factory=dict)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Calibration":
        """With the files of its parts, which lie beside it."""
        path = Path(path)
        layers, part_names = _parse(path)
        parts = {}
        for name in part_names:
            beside = part_path(path, name)
            if beside.exists():
                parts[name] = cls(_parse(beside)[0], beside)
            else:
                notice_once(f"{beside} is missing, so the {name} has no calibration. Copy it along with {path.name}.")
        return cls(layers, path, parts)

    @classmethod
    def first_layer(cls, path: Path) -> "Calibration | None":
        """A quick look at a file that may be any model's. None if it is no calibration file."""
        try:
            with path.open(encoding="utf-8-sig") as file:
                name, *columns = file.readline(MAX_BYTES).split(maxsplit=4)[:4]
            return cls({name: LayerCalibration.parse(columns, 1)}, path)
        except (OSError, ValueError):
            return None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Each part goes to a file beside `path`."""
        path = Path(path)
        for name, part in self.parts.items():
            part.save(part_path(path, name))
        lines = [f"{name} {layer}" for name, layer in self.layers.items()]
        if lines:
            lines[0] += " " + ",".join([STAMP_START + _checksum(lines), *self.parts])
        try:
            write_atomically(path, "".join(f"{line}\n" for line in lines).encode())
        except OSError as error:
            raise CalibrationError(f"Cannot write the calibration file {path}: {error.strerror}.") from error

    def without_input_ranges(self) -> "Calibration":
        """The same layers as four-column lines, which measure their inputs at run time."""
        unmeasured = {
            name: LayerCalibration(0, 0, layer.weight_scales, line=layer.line) for name, layer in self.layers.items()
        }
        return replace(self, layers=unmeasured)

    def without(self, names: Iterable[str]) -> "Calibration":
        """With these layers back at 16 bits."""
        dropped = set(names)
        return replace(self, layers={name: layer for name, layer in self.layers.items() if name not in dropped})

    def mismatch(self, name: str, problem: str) -> CalibrationError:
        """The error for a layer that the model and this calibration disagree on."""
        return CalibrationError(
            f"{self.place_of(name)}: {name} {problem}.\nIt is cut short or was made for another model; {REMAKE}"
        )

    def place_of(self, name: str) -> str:
        """The file and the line of a layer, as far as they are known."""
        file = str(self.path or "The calibration")
        line = self.layers[name].line if name in self.layers else None
        return f"{file}, line {line}" if line else file


def part_path(path: Path, part: str) -> Path:
    """Such as calibrate_info.vae_decoder.txt."""
    return path.with_name(f"{path.stem}.{part}{path.suffix}")


def part_files(path: Path) -> list[Path]:
    """Those that loading this file reads too."""
    stamp = STAMP.search(_read(path))
    beside = [part_path(path, name) for name in _part_names(stamp)] if stamp else []
    return [file for file in beside if file.exists()]


def is_part_file(path: Path) -> bool:
    return re.fullmatch(rf".+\.{PART}", path.stem) is not None


def _parse(path: Path) -> tuple[dict[str, LayerCalibration], list[str]]:
    """The file's layers, and the names of its parts."""
    layers: dict[str, LayerCalibration] = {}
    tidy_lines = []
    stamp = None
    text = _read(path)
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        columns = line.split(maxsplit=7)
        if not columns:
            continue
        name = columns[0]
        try:
            if not layers and columns[-1].startswith(STAMP_START):
                stamp = STAMP.fullmatch(columns.pop())
                if stamp is None:
                    raise ValueError("its last column is not a checksum and a list of parts")
            if name in layers:
                raise ValueError(f"this layer is already on line {layers[name].line}")
            if len(layers) == MAX_LAYERS:
                raise ValueError(f"a file may list at most {MAX_LAYERS} layers")
            layers[name] = LayerCalibration.parse(columns[1:], number)
        except ValueError as problem:
            message = f"{path}, line {number}: {name[:200]}: {str(problem)[:200]}."
            raise CalibrationError(f"{message}\nThe file is damaged or cut short; {REMAKE}") from None
        tidy_lines.append(" ".join(columns))

    if not layers:
        raise CalibrationError(f"{path} is empty; {REMAKE}")
    if stamp is None:
        if len(layers) == 1 and not text.endswith(("\n", "\r")):  # the cut took the checksum too
            raise CalibrationError(f"{path} ends within its first line, so it seems cut short; {REMAKE}")
        return layers, []
    if stamp["checksum"] != _checksum(tidy_lines):
        raise CalibrationError(
            f"{path}, line {number}: the file ends at {name[:200]} and does not match its checksum.\n"
            f"It is cut short or damaged; {REMAKE} "
            f"If you edited it on purpose, delete the column `{STAMP_START}...` from its first line."
        )
    return layers, _part_names(stamp)


def _part_names(stamp: re.Match[str]) -> list[str]:
    return stamp["parts"].split(",")[1:]


def _checksum(lines: Iterable[str]) -> str:
    checksum = 0
    for line in lines:
        checksum = zlib.crc32(f"{line}\n".encode(), checksum)
    return f"{checksum:08x}"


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
    wrong = values[~((values >= least) & (values <= LARGEST))]
    if len(wrong):
        raise ValueError(f"{what} is {wrong[0]:g}, but must be from {least:g} to {LARGEST:g}")
