"""Write a model as ONNX files, for TensorRT and ONNX Runtime."""

import argparse
import importlib.util
from pathlib import Path

from onediff_sd.cli import flags
from onediff_sd.errors import OneDiffError, log

NEEDED = ("onnx", "onnx_ir", "onnxscript")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    flags.add_source(add)
    add("--output", type=Path, required=True, metavar="DIR", help="a new or an empty folder")
    flags.add_bits(add)
    add("--dtype", choices=("float16", "float32"), default="float16", help="float32 suits a CPU (default: float16)")
    add(
        "--text_outputs",
        nargs="+",
        default=[],
        metavar="NAME",
        help="what the text encoders return: last_hidden_state, pooler_output, text_embeds, hidden_states.N or "
        "normed_hidden_states.N, where -1 is the last layer (default: as in Optimum)",
    )


def run(args: argparse.Namespace) -> None:
    missing = [name for name in NEEDED if importlib.util.find_spec(name) is None]
    if missing:
        raise OneDiffError(f'Exporting needs {missing[0]}. In a clone: pip install ".[onnx]"')

    from onediff_sd.export import folder
    from onediff_sd.pipeline.loading import load_pipeline

    folder.check_free(args.output)
    pipe = load_pipeline(
        args.model,
        config=args.config,
        bits=args.bits,
        format=args.format,
        calibration=args.calibration,
        ignores=["vae"],  # its layers were chosen for our kernels' rounding, and ONNX's is coarser
        device="cpu",
        dtype=args.dtype,
        safety_checker=None,
    )
    folder.export(pipe, args.output, args.text_outputs)
    log.info("Saved %s", args.output)
