"""What goes into a graph file, and what of it a module can use when it is loaded."""

import hashlib
import os
import sys
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from onediff_sd.backends.interface import Backend
from onediff_sd.compiler import graph_file
from onediff_sd.compiler.capture.capturing import Capture, as_assumed
from onediff_sd.compiler.guards.state import Facts, Survey, difference
from onediff_sd.compiler.runtime import MALFORMED, Runtime
from onediff_sd.errors import GraphFileError, log
from onediff_sd.ir.graph import to_fx
from onediff_sd.utils.files import source_digest
from onediff_sd.utils.gc import collector_paused

OURS = "onediff_sd"


def architecture(survey: Survey) -> Facts:
    weights = chain(survey.root.named_parameters(), survey.root.named_buffers())
    shapes = {survey.hints.own_name(path): str(list(weight.shape)) for path, weight in weights}
    return {"": survey.facts[""]} | {name: shape for name, shape in shapes.items() if name}


def save(runtime: Runtime, path: str | os.PathLike[str]) -> None:
    with runtime.lock:
        if not runtime.captures:
            raise GraphFileError(f"{type(runtime.module).__name__} has not run yet, so it has no graph to save.")
        survey = runtime.survey()
        contents = {
            "architecture": architecture(survey),
            "torch": str(torch.__version__),
            "code": {name: _digest(name) for name in sorted(runtime.sources | {OURS})},
            "captures": [found.to_json() for found in runtime.captures],
            "backend": runtime.backend.name,
            "built": runtime.backend.to_json(),
        }
        graph_file.write(path, contents)


@collector_paused()  # a graph is many small objects that all stay, and searching them would take half the time
def load(runtime: Runtime, path: str | os.PathLike[str], device: Any, run_warmup: bool) -> None:
    contents = graph_file.read(path)
    with runtime.lock:
        survey = runtime.survey()
        here = runtime.device or torch.device("cpu")
        if device is not None and torch.device(device) not in (here, torch.device(here.type)):
            raise GraphFileError(f"A graph runs where its module is, and that is {here}: move it to {device} first.")
        if contents is None:
            log.warning("%s is in another release's format, so its graphs will be rebuilt.", path)
            return
        try:
            if (saved := contents["architecture"]) != (present := architecture(survey)):
                raise GraphFileError(
                    f"{path} was saved for another model: {difference(saved, present)}. Save one for this model."
                )
            captures = _captures(contents, path, here)
            runtime.backend.built |= _built(contents, path, runtime.backend, here)
            known = [found.to_json() | {"examples": None} for found in runtime.captures]
            runtime.add([found for found in captures if found.to_json() | {"examples": None} not in known])
            _notice_misfit(runtime, captures, path)
            if run_warmup:
                _warm_up(runtime, here)
        except torch.OutOfMemoryError:
            raise
        except MALFORMED as error:
            runtime.drop_unproven()
            raise graph_file.damaged(path, f"it does not hold graphs that run ({error!r})") from error
        runtime.sources |= contents["code"].keys() if captures else set()


def _notice_misfit(runtime: Runtime, captures: list[Capture], path: Any) -> None:
    facts = runtime.survey().facts
    offloaded = (
        torch.cuda.is_available() and runtime.device == torch.device("cpu") and any(map(_ran_on_a_gpu, captures))
    )
    # Such a module, or an upcast VAE, will be in another state when it is called.
    if captures and not (runtime.fitting or runtime.narrow or offloaded or runtime.survey().slow):
        change = difference(captures[-1].module, as_assumed(captures[-1].module, facts))
        log.warning("The graphs in %s will be rebuilt, because %s.", path, change)


def _ran_on_a_gpu(found: Capture) -> bool:
    return any(node.get("device") == "cuda" for node in found.nodes)


def _captures(contents: dict[str, Any], path: Any, device: torch.device) -> list[Capture]:
    changed = [name for name, digest in contents["code"].items() if name in sys.modules and _digest(name) != digest]
    if contents["torch"] != torch.__version__ or changed:
        what = f"the code of {changed[0]}" if changed else f"PyTorch {contents['torch']}"
        log.warning("%s was captured with another version of %s, so its graphs will be rebuilt.", path, what)
        return []
    captures = [Capture(**fields) for fields in contents["captures"]]
    for found in captures:
        to_fx(found.nodes, device)
        if not all(isinstance(x, dict) for x in (found.module, found.call, found.symbols, *found.examples)):
            raise TypeError("a capture's facts are not a mapping")
    return captures


def _built(contents: dict[str, Any], path: Any, backend: Backend, device: torch.device) -> dict[Any, Any]:
    if contents["backend"] == backend.name:
        return backend.from_json(contents["built"], path, device)
    log.warning("%s was saved on the %s backend, so only its captures are used.", path, contents["backend"])
    return {}


def _warm_up(runtime: Runtime, device: torch.device) -> None:
    """Run the saved shapes on zeros, so that the first real call only replays."""
    if runtime.survey().slow:
        return
    for found in runtime.fitting:
        program = runtime.program(found, device)
        for numbers in list(found.examples):
            if found.values_for(runtime.survey().facts, numbers) is not None:
                types = program.input_types.items()
                zeros = {name: torch.zeros(numbers[name], dtype=dtype, device=on) for name, (dtype, on) in types}
                with program.executable.keeping_generators():
                    runtime.run(found, numbers, zeros, 1.0, device)


def _digest(module: str) -> str:
    """Of a Python module's source, or of all of ours."""
    path = Path(getattr(sys.modules.get(module), "__file__", None) or os.devnull)
    if module == OURS:
        return source_digest(path.parent)
    return hashlib.sha256(path.read_bytes() if path.is_file() else b"").hexdigest()[:16]
