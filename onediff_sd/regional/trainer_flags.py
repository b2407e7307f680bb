"""The flags with which a training script offers `compile_blocks`."""

import argparse

import torch

from onediff_sd.compiler.module import Module
from onediff_sd.regional.blocks import compile_blocks
from onediff_sd.regional.repeated_blocks import Blocks

MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
DYNAMIC = {"true": True, "false": False, "auto": None}


def add_compile_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("compiling").add_argument
    add("--compile", action="store_true", help="compile the model's repeated blocks with torch.compile")
    add("--compile_backend", default="inductor", help="torch.compile's backend (default: inductor)")
    add("--compile_mode", choices=MODES, default="default", help="torch.compile's mode")
    dynamic = "true compiles once for all sizes, false for each size, and auto for all once a second one comes"
    add("--compile_dynamic", type=str.lower, choices=DYNAMIC, default="auto", help=f"{dynamic} (default: auto)")
    add("--compile_fullgraph", action="store_true", help="fail unless each block is one graph")
    add("--compile_cache_size_limit", type=int, metavar="N", help="how often one function may be compiled")
    add("--cuda_allow_tf32", action="store_true", help="multiply float32 as TF32, on Ampere and later")
    add("--cuda_cudnn_benchmark", action="store_true", help="let cuDNN time its algorithms for each new size")


def apply_compile_arguments(
    args: argparse.Namespace, model: Module, blocks: Blocks | None = None, *, swapping: bool = False
) -> Module:
    """Do what the flags ask, and return the model. The two `--cuda` flags hold for the process, compiled or not."""
    if args.compile:
        compile_blocks(
            model,
            blocks,
            swapping=swapping,
            backend=args.compile_backend,
            mode=None if args.compile_mode == "default" else args.compile_mode,
            dynamic=DYNAMIC.get(str(args.compile_dynamic).lower()),  # a config file may give a bool
            fullgraph=args.compile_fullgraph,
            cache_size_limit=args.compile_cache_size_limit,
        )
    if args.cuda_allow_tf32:
        torch.backends.cuda.matmul.allow_tf32 = True
        torch.backends.cudnn.allow_tf32 = True
    if args.cuda_cudnn_benchmark:
        torch.backends.cudnn.benchmark = True
    return model
