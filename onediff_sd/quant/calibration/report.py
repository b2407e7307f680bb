"""One self-contained HTML page that shows what 8 bits cost."""

import base64
import io
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from onediff_sd.errors import OneDiffError
from onediff_sd.quant.calibration.metrics import Pair, Pixels
from onediff_sd.quant.calibration.verdict import Verdict
from onediff_sd.utils.files import write_atomically

TEMPLATE = Path(__file__).parents[2] / "data" / "report.html"


def write_report(verdict: Verdict, model_name: str, path: Path) -> None:
    """Reports get passed on, so `model_name` must hold no folder."""
    template = jinja2.Template(TEMPLATE.read_text(encoding="utf-8"), autoescape=True, undefined=jinja2.StrictUndefined)
    page = template.render(model=model_name, verdict=verdict, png=_png, difference=_difference)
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
