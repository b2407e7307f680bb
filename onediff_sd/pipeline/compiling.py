"""The public calls that compile a module or a pipeline, and save and load their graphs."""

import contextlib
import functools
import os
import weakref
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TypeVar

from torch import nn

from onediff_sd.compiler.module import CompiledModule, Module, compile_module, make_room_with
from onediff_sd.compiler.options import OneflowCompileOptions
from onediff_sd.errors import OneDiffError, notice_once
from onediff_sd.pipeline import graph_folder
from onediff_sd.pipeline.graph_folder import DENOISERS, PARTS
from onediff_sd.pipeline.hints import DiffusersHints, why_not_to_compile
from onediff_sd.pipeline.host import keep_host_ahead
from onediff_sd.quant.derived_layers import keep_8_bits_in_motion_model

Pipeline = TypeVar("Pipeline")

OTHER_NAMES = ("vae", "image_encoder")  # that `ignores` takes


def oneflow_compile(
    module: Module, *, backend: str | None = None, options: OneflowCompileOptions | None = None
) -> Module:
    """A compiled `module`, with `save_graph` and `load_graph`. It shares all its state with the one passed in."""
    if hasattr(module, "decode") and hasattr(module, "decoder"):
        notice_once("An autoencoder's encode and decode do not run its forward: compile its encoder and its decoder.")
    if isinstance(module, nn.Module):
        keep_8_bits_in_motion_model(module)
    return compile_module(module, options, DiffusersHints(), backend)


def compile_pipe(
    pipe: Pipeline,
    *,
    backend: str | None = None,
    options: OneflowCompileOptions | None = None,
    ignores: Collection[str] = (),
    fuse_qkv_projections: bool = False,
    offload_text_encoder: bool = False,
) -> Pipeline:
    """Compile the pipeline's parts in place, and return it. Q, K and V are always fused.

    With `offload_text_encoder`, the text encoders wait on the CPU while Inductor compiles the denoiser.
    """
    if not any(_parts(pipe, ())):
        raise OneDiffError(
            f"A {type(pipe).__name__} has none of a pipeline's parts. Give one module to oneflow_compile."
        )
    if offload_text_encoder and backend != "inductor":
        raise OneDiffError('offload_text_encoder makes room for Inductor, so it needs backend="inductor".')
    for name, owner, attribute in _parts(pipe, ignores):
        part = getattr(owner, attribute)
        runs_once = name.startswith(("text_encoder", "vae."))
        if runs_once and (reason := why_not_to_compile(part)):
            notice_once(f"compile_pipe leaves {name}, a {type(part).__name__}, uncompiled: {reason}.")
            continue
        compiled = oneflow_compile(part, backend=backend, options=options)
        setattr(owner, attribute, compiled)
        if offload_text_encoder and name in DENOISERS:
            make_room_with(compiled, functools.partial(_text_encoders_on_the_cpu, weakref.ref(pipe)))
    keep_host_ahead(pipe)
    return pipe


@contextlib.contextmanager
def _text_encoders_on_the_cpu(pipe: weakref.ref[object]) -> Iterator[None]:
    with contextlib.ExitStack() as put_back:
        for name, part in getattr(pipe(), "components", {}).items():
            if name.startswith("text_encoder") and isinstance(part, nn.Module):
                put_back.callback(part.to, next(part.parameters()).device)
                part.to("cpu")
        yield


def save_pipe(
    pipe: object, dir: str | os.PathLike[str] = "cached_pipe", *, ignores: Collection[str] = (), overwrite: bool = True
) -> None:
    """Save the graphs of the compiled parts that have run, each in a file named after its part."""
    ran = graph_folder.with_graphs(_compiled(pipe, ignores))
    if not ran:
        raise OneDiffError("No compiled part of this pipeline has run yet, so there are no graphs to save.")
    for name, part in ran.items():
        if overwrite or not graph_folder.find(Path(dir), name):
            part.save_graph(Path(dir) / name)


def load_pipe(pipe: object, dir: str | os.PathLike[str] = "cached_pipe", *, ignores: Collection[str] = ()) -> None:
    """Load and warm up the graphs in `dir`, whether `save_pipe` or a command's `--save_graph` wrote them."""
    graph_folder.load(_compiled(pipe, ignores), Path(dir))


def compiled_parts(pipe: object, ignores: Collection[str] = ()) -> dict[str, CompiledModule]:
    parts = {name: getattr(owner, attribute) for name, owner, attribute in _parts(pipe, ignores)}
    return {name: part for name, part in parts.items() if isinstance(part, CompiledModule)}


def _parts(pipe: object, ignores: Collection[str]) -> Iterator[tuple[str, object, str]]:
    """Each part's name, and the object and attribute that hold it."""
    ignores = [ignores] if isinstance(ignores, str) else ignores
    if unknown := set(ignores) - {*PARTS, *OTHER_NAMES}:
        raise OneDiffError(f"There is no part {unknown.pop()!r} to ignore. The parts are {', '.join(PARTS)} and vae.")
    for name in PARTS:
        first, _, second = name.partition(".")
        owner = getattr(pipe, first, None) if second else pipe
        attribute = second or first
        part = getattr(owner, attribute, None)
        if name in ignores or first in ignores or not isinstance(part, nn.Module):
            continue
        nets = getattr(part, "nets", None)
        if isinstance(nets, nn.ModuleList):  # several ControlNets
            yield from ((f"{name}.{index}", nets, str(index)) for index in range(len(nets)))
        else:
            yield name, owner, attribute


def _compiled(pipe: object, ignores: Collection[str]) -> dict[str, CompiledModule]:
    compiled = compiled_parts(pipe, ignores)
    if not compiled:
        raise OneDiffError("No part of this pipeline is compiled: call compile_pipe first.")
    return compiled
