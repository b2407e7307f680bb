"""Draws the chart of docs/performance.md from the files of `onediff-sd bench --also kernels`. It needs matplotlib."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from onediff_sd.bench.plan import PEER

TITLES = {"sd15": "SD 1.5, 512²", "sdxl": "SDXL, 1024²"}
COLORS = ("#3b6db4", "#e08a2e", "#4c9c5f", "#a259a8", "#c9b553")


def main(args: argparse.Namespace) -> None:
    models = {model: rows for file in args.figures for model, rows in json.loads(file.read_bytes())["results"].items()}
    figure = Figure(figsize=(9.5, 2.2), layout="constrained")
    for axes, (model, rows) in zip(figure.subplots(1, len(models), squeeze=False)[0], models.items()):
        peer, ours, left = rows[PEER]["step_ms"], rows["8-bit"]["step_ms"], 0.0
        labels = [f"{peer:.2f} ms", f"{ours:.2f} ms, {peer / ours:.2f}\N{MULTIPLICATION SIGN}"]
        axes.bar_label(axes.barh([PEER, "8-bit"], [peer, ours], color="#bbb"), labels, padding=4)
        for (kind, ms), color in zip(rows["8-bit"]["kernels"].items(), COLORS):
            axes.barh("8-bit", ms, left=left, color=color, label=kind)
            left += ms
        axes.set(title=TITLES.get(model, model), xlim=(0, 1.25 * peer), xlabel="One UNet step, ms")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(COLORS), frameon=False)
    figure.savefig(args.chart, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", type=Path)
    parser.add_argument("figures", type=Path, nargs="+", help="from bench's --output")
    main(parser.parse_args())
