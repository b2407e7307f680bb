"""Draws the chart of docs/performance.md from the files of `onediff-sd bench --also kernels`. It needs matplotlib."""

import argparse
import json
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from onediff_sd.bench.plan import FP8_PEER, PEER, Figures

PEER_LABELS = {PEER: "torch.compile", FP8_PEER: "with torchao FP8"}
TITLES = {"sd15": "SD 1.5, 512²", "sdxl": "SDXL, 1024²"}
COLORS = ("#3b6db4", "#e08a2e", "#4c9c5f", "#a259a8", "#c9b553")


def draw_model(axes: Axes, model: str, variants: dict[str, Figures]) -> None:
    peers = {label: variants[name]["step_ms"] for name, label in PEER_LABELS.items() if name in variants}
    ours = variants["int8"]["step_ms"]
    speed_up = min(peers.values()) / ours
    labels = [f"{ms:.2f} ms" for ms in peers.values()]
    labels.append(f"{ours:.2f} ms, {speed_up:.2f}\N{MULTIPLICATION SIGN}")
    bars = axes.barh([*peers, "int8"], [*peers.values(), ours], color="#bbb")
    axes.bar_label(bars, labels, padding=4)
    left = 0.0
    for (kind, ms), color in zip(variants["int8"]["kernels"].items(), COLORS):
        axes.barh("int8", ms, left=left, color=color, label=kind)
        left += ms
    axes.set(title=TITLES.get(model, model), xlabel="One UNet step, ms")
    axes.set_xlim(0, 1.25 * max(peers.values()))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def main(args: argparse.Namespace) -> None:
    models = {}
    for file in args.figures:
        models |= json.loads(file.read_bytes())["results"]
    figure = Figure(figsize=(9.5, 2.2), layout="constrained")
    for axes, (model, rows) in zip(figure.subplots(1, len(models), squeeze=False)[0], models.items()):
        draw_model(axes, model, rows)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(COLORS), frameon=False)
    figure.savefig(args.chart, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", type=Path)
    parser.add_argument("figures", type=Path, nargs="+", help="from bench's --output")
    main(parser.parse_args())
