"""One self-contained HTML page that shows what 8 bits cost."""

import base64
import io
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from onediff_sd.errors import OneDiffError
from onediff_sd.quant.calibration.metrics import Pair, Pixels
from onediff_sd.quant.calibration.verdict import Verdict
from onediff_sd.utils.files import write_atomically

TEMPLATE = Path(__file__).parents[2] / "data" / "report.html"


@dataclass(frozen=True)
class Shortcut:
    """A quicker way to the images that the 8-bit model gives with all steps in full."""

    steps: int
    pairs: list[Pair]
    seconds: float  # the denoiser's, for one image

    @property
    def psnr(self) -> float:
        return statistics.fmean(pair.psnr for pair in self.pairs)

    @property
    def worst(self) -> int:
        return min(range(len(self.pairs)), key=lambda index: self.pairs[index].psnr)


@dataclass(frozen=True)
class CacheTrial:
    """Step caching at one interval, beside plain steps of the same cost."""

    interval: int
    uncached_seconds: float
    cached: Shortcut
    plain: Shortcut


def write_report(verdict: Verdict, model_name: str, path: Path, trials: Sequence[CacheTrial] = ()) -> None:
    """Reports get passed on, so `model_name` must hold no folder."""
    template = jinja2.Template(TEMPLATE.read_text(encoding="utf-8"), autoescape=True, undefined=jinja2.StrictUndefined)
    page = template.render(model=model_name, verdict=verdict, trials=trials, png=_png, difference=_difference)
    try:
        write_atomically(path, page.encode(errors="replace"))
    except OSError as error:
        raise OneDiffError(f"Cannot write the report {path}: {error.strerror}.") from error


def _difference(pair: Pair, magnified: int) -> Pixels:
    return np.abs(pair.actual - pair.expected) * magnified


def _png(image: Pixels) -> str:
    pixels = (image.clip(0, 1) * 255).round().astype(np.uint8).squeeze()
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
