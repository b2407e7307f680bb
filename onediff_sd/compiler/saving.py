"""What goes into a graph file, and what of it a module can use when it is loaded."""

import functools
import os
import sys
from itertools import chain
from pathlib import Path

import torch

from onediff_sd.backends.interface import Backend
from onediff_sd.compiler import graph_file
from onediff_sd.compiler.capture.capturing import Capture, as_assumed
from onediff_sd.compiler.guards.digests import digest
from onediff_sd.compiler.guards.state import Guards, State, difference
from onediff_sd.compiler.interception import interception
from onediff_sd.compiler.program import WHOLE
from onediff_sd.compiler.runtime import MALFORMED, Runtime, View
from onediff_sd.errors import GraphFileError, log
from onediff_sd.ir.graph import to_fx
from onediff_sd.utils.files import source_digest
from onediff_sd.utils.gc import collector_paused
from onediff_sd.utils.types import JsonObject

File = str | os.PathLike[str]


def architecture(state: State) -> Guards:
    weights = chain(state.root.named_parameters(), state.root.named_buffers())
    shapes = {state.hints.own_name(path): str(list(weight.shape)) for path, weight in weights}
    return {"": state.guards[""]} | {name: shape for name, shape in shapes.items() if name}


def path_for(prefix: str, runtime: Runtime) -> Path:
    """One options object serves several modules, so each architecture gets a file of its own."""
    name = digest(str(architecture(runtime.view().state)).encode())[:8]
    return Path(f"{prefix}_{type(runtime.module).__name__}_{name}.graph")


def save(runtime: Runtime, path: File) -> None:
    compiler = runtime.compiler
    if not compiler.captures.graphs:
        raise GraphFileError(f"{type(runtime.module).__name__} has not run yet, so it has no graph to save.")
    contents = {
        "architecture": architecture(runtime.view().state),
        "torch": str(torch.__version__),
        "made_with": _makers(),
        "captures": [graph.to_json() for graph in compiler.captures.graphs],
        "backend": compiler.backend.name,
        "built": compiler.backend.to_json(),
    }
    graph_file.write(path, contents)


@collector_paused()  # a graph is many small objects that all stay, and searching them would take half the time
def load(runtime: Runtime, path: File, device: torch.device | str | None, run_warmup: bool) -> None:
    contents = graph_file.read(path)
    compiler = runtime.compiler
    view = runtime.view()
    here = view.device or torch.device("cpu")
    if device is not None and torch.device(device) not in (here, torch.device(here.type)):
        raise GraphFileError(f"A graph runs where its module is, and that is {here}: move it to {device} first.")
    if contents is None:
        log.warning("%s is in another release's format, so its graphs will be rebuilt.", path)
        return
    try:
        present = architecture(view.state)
        if contents["architecture"] != present:
            change = difference(contents["architecture"], present)
            raise GraphFileError(f"{path} was saved for another model: {change}. Save one for this model.")
        graphs = _graphs(contents, path)
        compiler.backend.built |= _built(contents, path, compiler.backend, here)
        compiler.captures.load(graphs)
        if misfit := _misfit(runtime, view, graphs):
            log.warning("The graphs in %s will be rebuilt, because %s.", path, misfit)
        run_warmup = run_warmup and not interception()  # a patch would alter the weights as they are bound
        if run_warmup:
            runtime.warm_up(view, here)
        for graph in compiler.captures.unproven.intersection(graphs):
            if run_warmup and _awaits_upcast(runtime, view, graph):
                runtime.program(graph, WHOLE, here)  # in an image, fusing would wait for the GPU to end the steps
            else:
                to_fx(graph.nodes, here)  # which checks its ops, as running it would have
    except torch.OutOfMemoryError:
        raise
    except MALFORMED as error:
        compiler.captures.drop_unproven()
        runtime.release()
        raise graph_file.damaged(path, f"it does not hold graphs that run ({error!r})") from error


def _misfit(runtime: Runtime, view: View, graphs: list[Capture]) -> str | None:
    """Why none of a file's graphs of the whole module fits it."""
    whole = [graph for graph in graphs if _is_whole(view, graph)]
    offloaded = any(_is_offloaded(view, graph) for graph in whole)
    # Such a module, or an upcast VAE, will be in another state when it is called.
    if not whole or offloaded or runtime.narrow or view.obstacle:
        return None
    changes = [view.candidates.code_change(graph) for graph in view.candidates.fitting()]
    if changes:
        return changes[-1] if all(changes) else None
    return difference(whole[-1].module, as_assumed(whole[-1].module, view.state.guards))


def _awaits_upcast(runtime: Runtime, view: View, graph: Capture) -> bool:
    """Whether it may be the float32 graph of a float16 VAE. That cannot run yet, but its program will stay."""
    return runtime.narrow and not view.obstacle and _is_whole(view, graph) and not _is_offloaded(view, graph)


def _is_whole(view: View, graph: Capture) -> bool:
    return graph.module[""] == view.state.guards[""]


def _is_offloaded(view: View, graph: Capture) -> bool:
    on_the_cpu = torch.cuda.is_available() and view.device == torch.device("cpu")
    return on_the_cpu and any(node.get("device") == "cuda" for node in graph.nodes)


def _graphs(contents: JsonObject, path: File) -> list[Capture]:
    saved = {"PyTorch": contents["torch"]} | contents["made_with"]
    for name, version in ({"PyTorch": torch.__version__} | _makers()).items():
        if saved[name] != version:
            log.warning("%s was captured with %s %s, so its graphs will be rebuilt.", path, name, saved[name])
            return []
    graphs = [Capture.from_json(fields) for fields in contents["captures"]]
    for graph in graphs:
        if not all(isinstance(x, dict) for x in (graph.module, graph.call, graph.code, graph.symbols, *graph.examples)):
            raise TypeError("a capture's guards are not a mapping")
    return graphs


def _built(contents: JsonObject, path: File, backend: Backend, device: torch.device) -> dict[object, object]:
    if contents["backend"] == backend.name:
        return backend.from_json(contents["built"], path, device)
    log.warning("%s was saved on the %s backend, so only its captures are used.", path, contents["backend"])
    return {}


@functools.cache
def _makers() -> dict[str, str]:
    """The model's own code has guards, but those are digests of Python's bytecode, and ours has none."""
    return {
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "onediff_sd": source_digest(Path(__file__).parents[1]),
    }
