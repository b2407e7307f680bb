"""Compiles a module with a graph file that looks after itself."""

from pathlib import Path

from onediff_sd.comfyui.hints import ComfyHints
from onediff_sd.compiler import graph_file
from onediff_sd.compiler.module import Module, compile_module
from onediff_sd.compiler.options import OneflowCompileOptions
from onediff_sd.errors import GraphFileError, OneDiffError, log, notice_once
from onediff_sd.utils.files import check_writable


def compile_saving(module: Module, prefix: Path, use_graph: bool = True) -> Module:
    """Each architecture gets a file whose name starts with `prefix`."""
    options = OneflowCompileOptions(use_graph=use_graph)
    try:
        check_writable(prefix)
        _remove_damaged(prefix)
        options.graph_file = prefix
    except (OneDiffError, OSError) as error:
        notice_once(f"Graphs are not saved, so each start of ComfyUI compiles again. {error}")
    return compile_module(module, options, ComfyHints())


def _remove_damaged(prefix: Path) -> None:
    for path in prefix.parent.glob(f"{prefix.name}_*.graph"):
        try:
            graph_file.read(path)
        except GraphFileError:
            log.warning("%s is damaged, so its graphs will be rebuilt.", path)
            path.unlink()
