"""The compiled module: the same object as far as its user can tell, with a faster `forward`."""

import functools
import hashlib
import os
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

from torch import nn

from onediff_sd.backends import backend_class
from onediff_sd.compiler import saving
from onediff_sd.compiler.hints import Hints, SlowPath
from onediff_sd.compiler.options import OneflowCompileOptions
from onediff_sd.compiler.runtime import Runtime
from onediff_sd.errors import GraphFileError, notice_once
from onediff_sd.utils.files import check_writable

Module = TypeVar("Module", bound=nn.Module)


@dataclass(frozen=True)
class GraphStats:
    captures: list[str]  # the reason for each capture made in this process
    rebinds: int  # how often a graph was given its weights, the first time included
    shapes: list[list[tuple[int, ...]]]  # the input shapes of each CUDA graph now held
    builds: int  # the kernels or packages built or loaded


class CompiledModule:
    """Mixed into the module's class. An instance shares the plain module's `__dict__`, so both always agree."""

    __slots__ = ()
    uncompiled_class: ClassVar[Any]
    _runtime: Runtime

    def save_graph(self, path: str | os.PathLike[str]) -> None:
        """Write the graphs captured so far and their kernels to a file. It holds no weights."""
        saving.save(self._runtime, path)

    def load_graph(self, path: str | os.PathLike[str], device: Any = None, run_warmup: bool = True) -> None:
        """Take graphs and kernels from a file. `device`, if given, must be where the module is."""
        saving.load(self._runtime, path, device, run_warmup)

    def graph_stats(self) -> GraphStats:
        """What compiling has done so far."""
        with self._runtime.lock:
            shapes = [[tuple(shape) for shape in shapes] for _, (shapes, _) in self._runtime.replays.recordings]
            return GraphStats(
                list(self._runtime.reasons), self._runtime.binds, shapes, len(self._runtime.backend.built)
            )

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        runtime = self._runtime
        try:
            return runtime(args, kwargs) if runtime.options.graph_file is None else self._with_file(args, kwargs)
        except SlowPath as reason:
            notice_once(f"{type(self).__name__} runs uncompiled, which is slower, because {reason}.")
        return self.uncompiled_class.forward(runtime.module, *args, **kwargs)

    def _with_file(self, args: Any, kwargs: dict[str, Any]) -> Any:
        runtime = self._runtime
        with runtime.lock:
            if runtime.file is None:
                digest = hashlib.sha256(str(saving.architecture(runtime.survey())).encode()).hexdigest()[:8]
                path = Path(f"{runtime.options.graph_file}_{type(self).__name__}_{digest}.graph")
                if path.exists():
                    self.load_graph(path, runtime.options.graph_file_device, run_warmup=False)
                else:
                    check_writable(path)
                runtime.file = path
            known = len(runtime.reasons), len(runtime.backend.built)
            result = runtime(args, kwargs)
            if (len(runtime.reasons), len(runtime.backend.built)) != known:
                try:
                    self.save_graph(runtime.file)
                except GraphFileError as error:  # such as in a read-only folder; the result is good all the same
                    notice_once(str(error))
            return result

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """`.to()` and its kin come through here."""
        with self._runtime.lock:
            super()._apply(*args, **kwargs)  # type: ignore[misc]
            self._runtime.release_if_changed()
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        runtime = self._runtime
        return compile_module, (runtime.module, runtime.options, runtime.hints, runtime.backend.name)


def compile_module(
    module: Module, options: OneflowCompileOptions | None, hints: Hints, backend: str | None = None
) -> Module:
    if not isinstance(module, nn.Module):
        raise TypeError(f"Only an nn.Module can be compiled, not a {type(module).__name__}.")
    if options is None:
        options = module._runtime.options if isinstance(module, CompiledModule) else OneflowCompileOptions()
    if not isinstance(options, OneflowCompileOptions):
        raise TypeError(f"options must be a OneflowCompileOptions, not a {type(options).__name__}.")
    chosen = backend_class(backend)
    if isinstance(module, CompiledModule):
        if backend is None or isinstance(module._runtime.backend, chosen):
            module._runtime.options = module._runtime.backend.options = options
            return module
        return compile_module(cast(Module, module._runtime.module), options, hints, backend)
    kind: Any = type(module)
    compiled = object.__new__(_compiled_class(kind))
    object.__setattr__(compiled, "__dict__", module.__dict__)
    object.__setattr__(compiled, "_runtime", Runtime(module, options, hints, chosen(options)))
    _reclaim_forward(compiled)
    return compiled


def _reclaim_forward(compiled: Any) -> None:
    """Offloading wraps a module's bound `forward` and keeps it on the instance, where it would hide ours."""
    plain, attributes = compiled.uncompiled_class.forward, vars(compiled)
    held = [name for name in ("forward", "_old_forward") if getattr(attributes.get(name), "__func__", None) is plain]
    attributes |= dict.fromkeys(held, types.MethodType(type(compiled).forward, compiled))
    if "forward" in attributes and not held:
        notice_once(f"{type(compiled).__name__} runs uncompiled, because its forward was replaced before compiling.")


@functools.cache
def _compiled_class(kind: Any) -> Any:
    @functools.wraps(kind.forward)  # pipelines read its signature
    def forward(self: CompiledModule, *args: Any, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    members = {"__slots__": ("_runtime",), "forward": forward, "uncompiled_class": kind}
    # `from_pipe` compares a component's exact class with the one it expects.
    alike: dict[str, Any] = {
        "__eq__": lambda cls, other: other is cls or other is kind,
        "__hash__": lambda _: hash(kind),
    }
    alike["__call__"] = lambda _, /, *args, **kwargs: kind(*args, **kwargs)  # `type(module)(...)` makes a plain one
    return type("CompiledType", (type(kind),), alike)(kind.__name__, (CompiledModule, kind), names | members)
