"""Lowers a graph to PyTorch's core ops with symbolic sizes, and has AOTInductor package it."""

import io
import shlex
import sysconfig
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import SymInt, Tensor, fx
from torch._dynamo.source import ConstantSource
from torch._inductor import aot_compile
from torch._inductor.exc import CppCompileError, InductorError, InvalidCxxCompiler
from torch._inductor.package import package_aoti
from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from onediff_sd.backends.inductor.package import Fixed, plain_tensors
from onediff_sd.backends.inductor.pieces import Piece
from onediff_sd.errors import OneDiffError
from onediff_sd.utils.types import Args, Kwargs

NEEDS = "\nIt needs a C++ compiler, and for a GPU the CUDA toolkit. The default backend needs neither."

CONTRACTION = "cpp.enable_floating_point_contract_flag"

_building = threading.Lock()  # Inductor's settings are the whole process's


def build(
    piece: Piece,
    fixed: list[Fixed],
    inputs: list[Tensor],
    device: torch.device,
    settings: Mapping[str, object],
) -> tuple[str, bytes]:
    """The guards on the integers in `fixed` and on the inputs' sizes, and the package's archive."""
    unknown = settings.keys() - torch._inductor.list_options()
    if unknown:
        raise OneDiffError(f"Inductor has no option {unknown.pop()!r}; torch._inductor.list_options() names them.")

    def forward(*tensors: Tensor) -> tuple[Tensor, ...]:
        remaining = iter(tensors)
        arguments = [_whole(like, remaining) for like in fixed]
        interpreter = _Interpreter(fx.GraphModule({}, piece.graph))
        return tuple(interpreter.run(*arguments, *remaining))

    examples = _Examples(device)
    with _building:
        with FakeTensorMode(shape_env=examples.shape_env):
            for argument in fixed:
                examples.add_fixed(argument)
            for tensor, node in zip(inputs, piece.inputs):
                examples.add_input(tensor, node)
        lowered = make_fx(forward, tracing_mode="symbolic")(*examples.tensors)
        options = {**_defaults(piece, examples.sizes), **settings, "aot_inductor.package": True}
        archive = _compile(lowered, examples.tensors, _without_local_paths(options))
    return examples.guards(), archive


class _Examples:
    """Fake tensors to trace with, and their sizes, in the order in which a package takes them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.shape_env = ShapeEnv(duck_shape=False)  # sizes that are equal now may differ later
        self.tensors: list[Tensor] = []
        self.sizes: list[int | SymInt] = []

    def add_fixed(self, argument: Fixed) -> None:
        if isinstance(argument, int):
            length = self._size(argument, varies=True)
            self.tensors.append(torch.empty(length, dtype=torch.uint8, device=self.device))
            return
        for x in plain_tensors(argument):
            self.tensors.append(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device))

    def add_input(self, x: Tensor, node: fx.Node) -> None:
        # A size that varies was captured as an expression. With no captured shape, any may vary.
        varies = [isinstance(size, str) for size in node.meta.get("shape", ())] or [True] * x.ndim
        shape = list(map(self._size, x.shape, varies))
        self.tensors.append(torch.empty(shape, dtype=x.dtype, device=x.device))

    def guards(self) -> str:
        """All that tracing and compiling have assumed of the sizes."""
        sizes: list[Any] = self.sizes
        return self.shape_env.produce_guards_expression(sizes, ignore_static=False) or "True"

    def _size(self, example: int, varies: bool) -> int | SymInt:
        size: int | SymInt = example
        if varies and example > 1:  # PyTorch specializes on 0 and 1
            source = ConstantSource(f"n{len(self.sizes) + 1}")
            symbol = self.shape_env.create_symbol(example, source, DimDynamic.DYNAMIC)
            size = self.shape_env.create_symintnode(symbol, hint=example)
        self.sizes.append(size)
        return size


def _compile(module: fx.GraphModule, examples: list[Tensor], options: Kwargs) -> bytes:
    try:
        files: Any = aot_compile(module, tuple(examples), options=options)
    except (InductorError, InvalidCxxCompiler) as error:
        # As RuntimeErrors, they would be blamed on a graph file.
        cause = getattr(error, "inner_exception", error)
        advice = NEEDS if isinstance(cause, CppCompileError | InvalidCxxCompiler) else ""
        raise OneDiffError(f"Inductor could not build a package: {error}{advice}") from error
    archive = io.BytesIO()
    # Loading needs no sources, and they end with the compile command, which is full of local paths.
    package_aoti(archive, [file for file in files if not str(file).endswith(".cpp")])
    return archive.getvalue()


def _defaults(piece: Piece, sizes: list[int | SymInt]) -> dict[str, object]:
    return {
        # A timestep that skips its rounding to bfloat16 is another timestep.
        # In the blocks, rounding only costs time.
        "emulate_precision_casts": not piece.repeated,
        # It fails on a UNet's symbolic strides.
        "layout_optimization": all(isinstance(size, int) for size in sizes),
        # That code only launches kernels, and is slow to optimize.
        "aot_inductor.compile_wrapper_opt_level": "O0",
    }


def _without_local_paths(options: Kwargs) -> Kwargs:
    """The C++ compiler writes its sources' paths into error messages and line tables.

    Not every PyTorch has an option for more flags, so these follow one that ends up in each command as it is.
    A cache folder of the user's choice is left out: Inductor keeps 300 MB of precompiled headers for each set of flags.
    """
    folders = (Path(torch.__file__).parents[1], sysconfig.get_path("include"), default_cache_dir())
    flags = shlex.join(f"-ffile-prefix-map={folder}=." for folder in folders)
    contraction = options.get(CONTRACTION, torch._inductor.config.cpp.enable_floating_point_contract_flag)
    return options | {CONTRACTION: f"{contraction} {flags}"}


def _whole(like: Fixed, tensors: Iterator[Tensor]) -> Fixed:
    """One of the graph's arguments, from the tensors that a package takes for it."""
    if isinstance(like, int):
        return next(tensors).shape[0]
    if is_traceable_wrapper_subclass(like):
        names, context = like.__tensor_flatten__()
        inner = {name: next(tensors) for name in names}
        return like.__tensor_unflatten__(inner, context, like.shape, like.stride())
    return next(tensors)


class _Interpreter(fx.Interpreter):
    def call_function(self, target: Any, args: Args, kwargs: Kwargs) -> object:
        if target is torch.ops.aten.linear.default:
            target = torch._C._nn.linear  # an unpatched `F.linear`, which torchao's tensors override
        return target(*args, **kwargs)
