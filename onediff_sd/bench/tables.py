"""One model's figures as Markdown tables."""

from collections.abc import Iterable, Iterator
from typing import Any

from onediff_sd.bench.plan import PEER

TIMES = {"step_ms": "Step", "batch_ms": "Step, 4 pictures", "picture_ms": "Picture"}
OTHERS = {
    "start_s": ("Start", "{:.1f} s"),
    "error": ("Error", "{:.4f}"),
    "resident_mb": ("Resident", "{:.0f} MB"),
    "peak_mb": ("Peak", "{:.0f} MB"),
}
WORKLOADS = {
    "lora_switch_s": ("Switching LoRA, with one step", "{:.2f} s"),
    "lora_step_ratio": ("A step with a LoRA, over one without", "{:.3f}"),
    "new_size_s": ("First step at a new size, the worst of four", "{:.2f} s"),
    "after_100_steps_mb": ("Memory after 100 steps over five sizes", "{:.0f} MB"),
    "after_1000_steps_mb": ("Memory after 1,000", "{:.0f} MB"),
    "left_after_del_mb": ("Memory left after deleting the pipeline", "{:.0f} MB"),
    "captures": ("Captures", "{}"),
}


def tables(model: str, contenders: dict[str, dict[str, Any]]) -> Iterator[str]:
    if timed := {name: figures for name, figures in contenders.items() if "step_ms" in figures}:
        yield _overview(model, timed)
    if kinds := {name: figures["kernels"] for name, figures in contenders.items() if "kernels" in figures}:
        rows = ([name, *(f"{ms:.2f} ms" for ms in times.values())] for name, times in kinds.items())
        yield table(["Kernels", *next(iter(kinds.values()))], rows)
    if ops := contenders.get("8-bit", {}).get("ops"):
        yield table(["Op", "Input", "Weight", "Count", "Ours", "cuBLAS or cuDNN", "Of peak"], map(_op_row, ops))
    if workloads := contenders.get("8-bit", {}).get("workloads"):
        yield table(["Workload", "8-bit"], ([what, form.format(workloads[k])] for k, (what, form) in WORKLOADS.items()))


def _overview(model: str, contenders: dict[str, dict[str, Any]]) -> str:
    peer = contenders.get(PEER, {})

    def cell(figures: dict[str, Any], key: str) -> str:
        if key not in figures:
            return ""
        if key in OTHERS:
            return OTHERS[key][1].format(figures[key])
        ratio = f" ({peer[key] / figures[key]:.2f}\N{MULTIPLICATION SIGN})" if key in peer else ""
        return f"{figures[key]:.2f} ms{ratio}"

    titles = TIMES | {key: title for key, (title, _) in OTHERS.items()}
    keys = [key for key in titles if any(key in figures for figures in contenders.values())]
    rows = ([name, *(cell(figures, key) for key in keys)] for name, figures in contenders.items())
    return table([model, *(titles[key] for key in keys)], rows)


def _op_row(op: dict[str, Any]) -> list[str]:
    name = f"{'int8' if op['int8'] else 'fp16'} {'conv2d' if op['stride'] else 'GEGLU' if op['geglu'] else 'linear'}"
    times = [f"{op['us']:.1f} \N{MICRO SIGN}s", f"{op['library_us']:.1f} \N{MICRO SIGN}s", f"{op['of_peak']:.0%}"]
    return [name, str(list(op["x"])), str(list(op["weight"])), str(op["count"]), *times]


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
