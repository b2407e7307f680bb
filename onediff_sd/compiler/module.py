"""The compiled module: the same object as far as its user can tell, with a faster `forward`."""

import functools
import os
import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, SupportsIndex, TypeVar, cast

import torch
from torch import nn

from onediff_sd.backends import backend_class
from onediff_sd.compiler import saving
from onediff_sd.compiler.hints import Hints, Obstacle
from onediff_sd.compiler.options import OneflowCompileOptions
from onediff_sd.compiler.partial import Attempts, Parts
from onediff_sd.compiler.runtime import Compiler, Runtime, Uncompiled
from onediff_sd.errors import CaptureError, GraphFileError, notice_once
from onediff_sd.utils.files import check_writable
from onediff_sd.utils.types import Args, Kwargs

Module = TypeVar("Module", bound=nn.Module)


@dataclass(frozen=True)
class GraphStats:
    captures: list[str]  # the reason for each capture made in this process
    rebinds: int  # how often a graph was given its weights, the first time included
    shapes: list[list[tuple[int, ...]]]  # the input shapes of each CUDA graph now held
    builds: int  # the kernels or packages built or loaded
    graphs: int  # those captured or loaded
    obstacle: str | None  # why it last ran in parts; None once it is one graph again


class Compiled:
    """All that a compiled module has besides the plain one's state."""

    def __init__(self, module: nn.Module, compiler: Compiler) -> None:
        self.module = module
        self.compiler = compiler
        self.runtime = Runtime(module, compiler)
        self.whole = Attempts(self.runtime)
        self.parts = Parts(module, compiler)
        self.obstacle: Obstacle | None = None
        self.calls = 0
        self._file: Path | None = None  # for `options.graph_file`, from the first call on

    def forward(self, args: Args, kwargs: Kwargs) -> object:
        self.calls += 1
        if self.compiler.options.graph_file is None:
            return self._run(args, kwargs)
        with self.compiler.lock:
            path = self._file = self._file or self._open_file()
            before = self._contents()
        result = self._run(args, kwargs)
        with self.compiler.lock:
            if self._contents() != before:
                try:
                    saving.save(self.runtime, path)
                except GraphFileError as error:  # such as in a read-only folder; the result is good all the same
                    notice_once(str(error))
        return result

    def _run(self, args: Args, kwargs: Kwargs) -> object:
        name = type(self.module).__name__
        in_python = functools.partial(type(self.module).forward, self.module, *args, **kwargs)
        try:
            with self.compiler.lock:
                result = self.whole(args, kwargs)
                if self.obstacle:
                    self.parts.release()
                self.obstacle = None
                return result
        except Uncompiled as reason:
            if reason.args:
                notice_once(f"{name} runs uncompiled, which is slower, because {reason}.")
        except Obstacle as obstacle:
            if self.compiler.options.fullgraph:
                raise CaptureError(f"Cannot compile {name} as one graph, because {obstacle}.") from None
            in_python = functools.partial(self._run_in_parts, in_python, obstacle.with_traceback(None))
        return in_python()  # outside the handlers, so that an error of the module's own stands alone

    def _run_in_parts(self, forward: Callable[[], object], obstacle: Obstacle) -> object:
        try:
            with self.parts.compiled(self.runtime.last_view):
                result = forward()
        except Exception:  # the call was at fault, and not the module
            with self.compiler.lock:
                self.compiler.captures.refusals = []
                self.whole = Attempts(self.runtime)
                self.parts.release()
            raise
        with self.compiler.lock:
            self.whole.ran_in_python()
        self.notice(obstacle)
        return result

    def notice(self, obstacle: Obstacle) -> None:
        """Later tries may word one cause otherwise, so the first wording for a place stays."""
        if self.obstacle is None or self.obstacle.place != obstacle.place:
            self.obstacle = obstacle
        where = f"{obstacle.place} and the modules around it" if obstacle.place else "its own forward"
        name = type(self.module).__name__
        notice_once(f"{name} runs {where} uncompiled, because {self.obstacle}. The rest stays compiled.")

    def release_if_changed(self) -> None:
        if self.obstacle or (self.runtime.last_view and not self.runtime.is_current()):
            self.whole.release()
        self.parts.release()

    def stats(self) -> GraphStats:
        runtimes = [self.runtime, *(attempts.runtime for attempts in self.parts.attempts.values())]
        held = [shapes for runtime in runtimes for _, (shapes, _) in runtime.cuda_graphs.recordings]
        captures = self.compiler.captures
        return GraphStats(
            captures=list(captures.reasons),
            rebinds=self.compiler.rebinds,
            shapes=[[tuple(shape) for shape in shapes] for shapes in held],
            builds=len(self.compiler.backend.built),
            graphs=len(captures.graphs),
            obstacle=str(self.obstacle) if self.obstacle else None,
        )

    def _open_file(self) -> Path:
        options = self.compiler.options
        path = saving.path_for(str(options.graph_file), self.runtime)
        if path.exists():
            saving.load(self.runtime, path, options.graph_file_device, run_warmup=False)
        else:
            check_writable(path)
        return path

    def _contents(self) -> tuple[int, int]:
        return len(self.compiler.captures.reasons), len(self.compiler.backend.built)


class CompiledModule:
    """Mixed into the module's class. An instance shares the plain module's `__dict__`, so both always agree."""

    __slots__ = ()
    uncompiled_class: ClassVar[Any]
    _compiled: Compiled

    def save_graph(self, path: str | os.PathLike[str]) -> None:
        """Write the graphs captured so far and their kernels to a file. It holds no weights."""
        with self._compiled.compiler.lock:
            saving.save(self._compiled.runtime, path)

    def load_graph(
        self, path: str | os.PathLike[str], device: torch.device | str | None = None, run_warmup: bool = True
    ) -> None:
        """Take graphs and kernels from a file. `device`, if given, must be where the module is."""
        with self._compiled.compiler.lock:
            saving.load(self._compiled.runtime, path, device, run_warmup)

    def graph_stats(self) -> GraphStats:
        """What compiling has done so far."""
        with self._compiled.compiler.lock:
            return self._compiled.stats()

    def _call_impl(self, *args: object, **kwargs: object) -> Any:
        """A `forward` on the instance hides ours. It may wrap ours, or the plain one if it was put there first."""
        call = super()._call_impl  # type: ignore[misc]
        if "forward" not in vars(self) or _reclaim_forward(self):
            return call(*args, **kwargs)
        compiled = self._compiled
        calls = compiled.calls
        with compiled.parts.compiled(compiled.runtime.last_view):
            result = call(*args, **kwargs)
        if compiled.calls == calls and compiled.parts.attempts:
            compiled.notice(Obstacle("had its forward replaced before compiling"))
        return result

    def _apply(self, *args: object, **kwargs: object) -> object:
        """`.to()` and its kin come through here."""
        with self._compiled.compiler.lock:
            super()._apply(*args, **kwargs)  # type: ignore[misc]
            self._compiled.release_if_changed()
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        compiler = self._compiled.compiler
        return compile_module, (self._compiled.module, compiler.options, compiler.hints, compiler.backend.name)


def compile_module(
    module: Module, options: OneflowCompileOptions | None, hints: Hints, backend: str | None = None
) -> Module:
    if not isinstance(module, nn.Module):
        raise TypeError(f"Only an nn.Module can be compiled, not a {type(module).__name__}.")
    earlier = module._compiled.compiler if isinstance(module, CompiledModule) else None
    if options is None:
        options = earlier.options if earlier else OneflowCompileOptions()
    if not isinstance(options, OneflowCompileOptions):
        raise TypeError(f"options must be a OneflowCompileOptions, not a {type(options).__name__}.")
    chosen = backend_class(backend)
    if earlier and (backend is None or isinstance(earlier.backend, chosen)):
        earlier.options = earlier.backend.options = options
        return module
    plain = uncompiled(module)
    kind: Any = type(plain)
    compiled = object.__new__(_compiled_class(kind, hints.quicker_members))
    object.__setattr__(compiled, "__dict__", plain.__dict__)
    object.__setattr__(compiled, "_compiled", Compiled(plain, Compiler(options, hints, chosen(options))))
    _reclaim_forward(compiled)
    return compiled


def uncompiled(module: Module) -> Module:
    """The plain module that a compiled one was made from, and shares all its state with."""
    return cast(Module, module._compiled.module) if isinstance(module, CompiledModule) else module


def release(module: CompiledModule) -> None:
    """Let go of the module's weights and its CUDA graphs, for a caller that moves its layers one by one."""
    with module._compiled.compiler.lock:
        module._compiled.whole.release()
        module._compiled.parts.release()


def make_room_with(module: CompiledModule, making_room: Callable[[], AbstractContextManager[None]]) -> None:
    """Its backend enters that context around each build that takes much memory."""
    module._compiled.compiler.backend.making_room = making_room


def _reclaim_forward(compiled: Any) -> bool:
    """Has the instance's `forward` lead to ours where it can. Returns whether none is left in the way."""
    attributes = vars(compiled)
    own = (compiled.uncompiled_class.forward, type(compiled).forward)
    if getattr(attributes.get("forward"), "__func__", None) in own:  # a library has put it back
        del attributes["forward"]
    if getattr(attributes.get("_old_forward"), "__func__", None) is own[0]:  # offloading wraps this
        attributes["_old_forward"] = types.MethodType(own[1], compiled)
    wrapped = getattr(attributes.get("_old_forward"), "__self__", None)
    return "forward" not in attributes or ("_hf_hook" in attributes and wrapped is compiled)


@functools.cache
def _compiled_class(kind: Any, quicker_members: Callable[[type], dict[str, object]]) -> Any:
    @functools.wraps(kind.forward)  # pipelines read its signature
    def forward(self: CompiledModule, *args: object, **kwargs: object) -> object:
        return self._compiled.forward(args, kwargs)

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    members = {"__slots__": ("_compiled",), "forward": forward, "uncompiled_class": kind} | quicker_members(kind)
    # `from_pipe` compares a component's exact class with the one it expects.
    alike: dict[str, Any] = {
        "__eq__": lambda cls, other: other is cls or other is kind,
        "__hash__": lambda _: hash(kind),
    }
    alike["__call__"] = lambda _, /, *args, **kwargs: kind(*args, **kwargs)  # `type(module)(...)` makes a plain one
    return type("CompiledType", (type(kind),), alike)(kind.__name__, (CompiledModule, kind), names | members)
