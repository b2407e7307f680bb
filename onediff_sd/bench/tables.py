"""One model's figures as Markdown tables."""

from collections.abc import Iterator, Sequence

from tabulate import tabulate

from onediff_sd.bench import image_rows
from onediff_sd.bench.plan import FP8_PEER, PEER, PEERS, Figures

Variants = dict[str, Figures]

TIMES = "\N{MULTIPLICATION SIGN}"
STEP_TARGETS = {"sd15": (PEER, 1.6), "sdxl": (PEER, 1.8), "flux": (FP8_PEER, 1.3)}  # of int8
SHARED_START = (
    "* Prepared beside other processes: this start is slower than it would be alone, and cuDNN "
    "and Inductor may have tuned their kernels on a busy GPU."
)
COLUMNS = {
    "step_ms": ("Step", "{:.2f} ms"),
    "over_fastest": ("Over the fastest peer", "{}"),
    "image_ms": ("Image", "{:.1f} ms"),
    "cold_s": ("Cold start", "{:.1f} s"),
    "warm_s": ("Warm start", "{:.1f} s"),
    "load_s": ("of which loading", "{:.1f} s"),
    "first_step_s": ("First step", "{:.2f} s"),
    "compilations": ("Graphs compiled", "{}"),
    "resident_mb": ("Resident", "{:.0f} MB"),
    "peak_mb": ("Peak", "{:.0f} MB"),
    "error": ("Error", "{:.4f}"),
}
COMPARED = ("step_ms", "image_ms", "cold_s")  # with `PEER`, in brackets
WORKLOADS = {
    "lora_switch_s": ("Switching LoRA, with one step", "{:.2f} s"),
    "lora_step_ratio": ("A step with a LoRA, over one without", "{:.3f}"),
    "new_size_s": ("First step at a new size, the worst of four", "{:.2f} s"),
    "after_100_steps_mb": ("Memory after 100 steps over five sizes", "{:.0f} MB"),
    "after_1000_steps_mb": ("Memory after 1,000", "{:.0f} MB"),
    "left_after_del_mb": ("Memory left after deleting the pipeline", "{:.0f} MB"),
    "captures": ("Captures", "{}"),
}


def tables(model: str, variants: Variants) -> Iterator[str]:
    """Paragraphs and tables, of whatever was measured."""
    setting: Figures = next(iter(_having("setting", variants).values()), {})
    has_targets = not setting.get("tiny")
    if setting:
        depth = f"{setting['depth']} blocks, " if "depth" in setting else ""
        yield f"{model}{', tiny' if setting['tiny'] else ''}: {depth}{_size(setting)}"
        yield _steps("Variant", {name: variants[name] for name in _having("setting", variants)})
    if any(_having("side_by_side", variants).values()):
        yield SHARED_START
    if has_targets and model in STEP_TARGETS:
        yield from _step_target(_having("step_ms", variants), *STEP_TARGETS[model])
    yield from _shapes(_having("shapes", variants))
    yield from _other_sizes(_having("sizes", variants))
    yield from _images(model if has_targets else "", _having("images", variants))
    yield from _kernels(_having("kernels", variants))
    ours = variants.get("int8", {})
    if "lora_memory" in ours:
        memory = "{before_mb:.0f} MB before the LoRAs, {peak_mb:.0f} at the peak, {after_mb:.0f} after"
        yield f"GPU memory: {memory.format(**ours['lora_memory'])}."
    if "ops" in ours:
        header = ["Op", "Input", "Weight", "Count", "Ours", "cuBLAS or cuDNN", "Of peak"]
        yield _table(header, [_op_row(op) for op in ours["ops"]])
    if workloads := ours.get("workloads"):
        rows = [[what, form.format(workloads[key])] for key, (what, form) in WORKLOADS.items() if key in workloads]
        yield _table(["Workload", "int8"], rows)


def _having(key: str, variants: Variants) -> Figures:
    """One figure, by variant."""
    return {name: figures[key] for name, figures in variants.items() if figures.get(key) is not None}


def _over_fastest(own: float, times: dict[str, float]) -> str | None:
    """None where `PEER` is the only peer, since the ratio to it is shown anyway."""
    peers = {name: time for name, time in times.items() if name in PEERS}
    if not peers.keys() - {PEER}:
        return None
    fastest = min(peers, key=peers.__getitem__)
    return f"{peers[fastest] / own:.2f}{TIMES} {fastest}"


def _steps(title: str, variants: Variants) -> str:
    times = _having("step_ms", variants)
    ratios = {name: {"over_fastest": _over_fastest(time, times)} for name, time in times.items()}
    variants = {name: figures | ratios.get(name, {}) for name, figures in variants.items()}
    keys = [key for key in COLUMNS if _having(key, variants)]
    peer = variants.get(PEER, {})
    rows = [[name, *(_cell(figures, key, peer) for key in keys)] for name, figures in variants.items()]
    return _table([title, *(COLUMNS[key][0] for key in keys)], rows)


def _cell(figures: Figures, key: str, peer: Figures) -> str:
    if figures.get(key) is None:
        return ""
    text = COLUMNS[key][1].format(figures[key])
    if key == "cold_s" and figures.get("side_by_side"):
        return f"{text}*"
    if key in COMPARED and key in peer:
        return f"{text} ({peer[key] / figures[key]:.2f}{TIMES})"
    return text


def _step_target(times: dict[str, float], peer: str, target: float) -> Iterator[str]:
    if peer in times and "int8" in times:
        ratio = times[peer] / times["int8"]
        yield f"int8 over {peer}: {ratio:.2f}{TIMES}. Target: {_verdict(ratio, target, TIMES, at_least=True)}."


def _verdict(value: float, target: float, unit: str, at_least: bool) -> str:
    met = value >= target if at_least else value <= target
    return f"{'at least' if at_least else 'at most'} {target:g}{unit}, {'met' if met else 'missed'}"


def _shapes(shapes: Variants) -> Iterator[str]:
    for shape in dict.fromkeys(shape for timed in shapes.values() for shape in timed):
        yield _steps(f"At {shape}", _having(shape, shapes))


def _other_sizes(sizes: dict[str, list[Figures]]) -> Iterator[str]:
    keys = ("first_step_s", "compilations", "error")
    rows = [
        [variant, _size(size), *(_cell(size, key, peer={}) for key in keys)]
        for variant in sizes
        for size in sizes[variant]
    ]
    if rows:
        yield _table(["Variant", "Other size", *(COLUMNS[key][0] for key in keys)], rows)


def _images(model: str, images: Variants) -> Iterator[str]:
    if rows := [cells for row in image_rows.ROWS if (cells := _image_row(model, row, images))]:
        header = ["Whole images", image_rows.VARIANT, "Baseline", "Ratio", "Target", "Over the fastest peer"]
        yield _table(header, rows)


def _image_row(model: str, row: image_rows.Row, images: Variants) -> list[str] | None:
    own = _having(row.name, images).get(image_rows.VARIANT)
    if own is None:
        return None
    target = row.targets.get(model)
    cells = [row.name, f"{own:.1f} ms"]
    if row.baseline is None:
        return [*cells, "", "", _verdict(own, target, " ms", at_least=False) if target else "", ""]
    variant, name = row.baseline
    times = _having(name, images)
    is_speed_up = variant in PEERS or row.is_lossy
    fastest = (_over_fastest(own, times) or "") if variant in PEERS else ""
    if variant not in times:
        return [*cells, "", "", "", fastest]
    ratio = times[variant] / own if is_speed_up else own / times[variant]
    unit = TIMES if is_speed_up else ""
    baseline = f"{times[variant]:.1f} ms, {name if variant == image_rows.VARIANT else variant}"
    verdict = _verdict(ratio, target, unit, at_least=is_speed_up) if target else ""
    return [*cells, baseline, f"{ratio:.2f}{unit}", verdict, fastest]


def _kernels(kinds: Variants) -> Iterator[str]:
    if kinds:
        rows = [[variant, *(f"{ms:.2f} ms" for ms in times.values())] for variant, times in kinds.items()]
        yield _table(["Kernels", *next(iter(kinds.values()))], rows)


def _op_row(op: Figures) -> list[str]:
    linear = "GEGLU" if op["geglu"] else "linear"
    return [
        f"{'int8' if op['int8'] else 'fp16'} {'conv2d' if op['stride'] else linear}",
        str(list(op["x"])),
        str(list(op["weight"])),
        str(op["count"]),
        f"{op['us']:.1f} \N{MICRO SIGN}s",
        f"{op['library_us']:.1f} \N{MICRO SIGN}s",
        f"{op['of_peak']:.0%}",
    ]


def _size(size: Figures) -> str:
    frames = f", {size['frames']} frames" if size["frames"] > 1 else ""
    return f"{size['width']}{TIMES}{size['height']}{frames}, {size['text']} tokens"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Without its empty columns."""
    columns = {title: cells for title, cells in zip(header, zip(*rows)) if any(cells)}
    return tabulate(columns, headers="keys", tablefmt="github", disable_numparse=True)
