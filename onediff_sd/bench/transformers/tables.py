"""One transformer's figures as Markdown tables."""

from collections.abc import Iterator
from typing import Any

from onediff_sd.bench.tables import table
from onediff_sd.bench.transformers.plan import PEER

COLUMNS = {
    "cold_s": ("Cold start", "{:.1f} s"),
    "warm_s": ("Warm start", "{:.1f} s"),
    "load_s": ("of which loading", "{:.1f} s"),
    "step_ms": ("Step", "{:.2f} ms"),
    "pipeline_s": ("Pipeline", "{:.2f} s"),
    "resident_mb": ("Resident", "{:.0f} MB"),
    "peak_mb": ("Peak", "{:.0f} MB"),
    "error": ("Error", "{:.4f}"),
}
COMPARED = ("cold_s", "step_ms", "pipeline_s")
TIMES = "\N{MULTIPLICATION SIGN}"


def tables(model: str, strategies: dict[str, dict[str, Any]]) -> Iterator[str]:
    if setting := strategies["eager"].get("setting"):
        yield f"{model}{', tiny' * setting['tiny']}: {setting['depth']} blocks, {_size(setting)}"
        yield _overview({name: figures for name, figures in strategies.items() if "cold_s" in figures})
    sizes = [
        [name, _size(size), f"{size['first_step_s']:.2f} s", str(size["compilations"]), f"{size['error']:.4f}"]
        for name, figures in strategies.items()
        for size in figures.get("sizes", ())
    ]
    if sizes:
        yield table(["Strategy", "Other size", "First step", "Graphs compiled", "Error"], sizes)


def _overview(strategies: dict[str, dict[str, Any]]) -> str:
    peer = strategies.get(PEER, {})

    def cell(figures: dict[str, Any], key: str) -> str:
        if key not in figures:
            return ""
        ratio = f" ({peer[key] / figures[key]:.2f}{TIMES})" if key in COMPARED and key in peer else ""
        return COLUMNS[key][1].format(figures[key]) + ratio

    keys = [key for key in COLUMNS if any(key in figures for figures in strategies.values())]
    rows = ([name, *(cell(figures, key) for key in keys)] for name, figures in strategies.items())
    return table(["Strategy", *(COLUMNS[key][0] for key in keys)], rows)


def _size(size: dict[str, int]) -> str:
    frames = f", {size['frames']} frames" if size["frames"] > 1 else ""
    return f"{size['width']}{TIMES}{size['height']}{frames}, {size['text']} tokens"
