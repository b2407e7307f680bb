"""Lowers a graph to PyTorch's core ops with symbolic sizes, and has AOTInductor package it."""

import io
import threading
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._dynamo.source import ConstantSource
from torch._inductor import aot_compile
from torch._inductor.exc import CppCompileError, InductorError, InvalidCxxCompiler
from torch._inductor.package import package_aoti
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from onediff_sd.backends.inductor.pieces import Piece
from onediff_sd.errors import OneDiffError

NEEDS = "\nIt needs a C++ compiler, and for a GPU the CUDA toolkit. The default backend needs neither."

_building = threading.Lock()  # Inductor's settings are the whole process's


def build(
    piece: Piece, fixed: list[Any], inputs: list[Tensor], device: torch.device, settings: Mapping[str, Any]
) -> tuple[str, bytes]:
    """What it assumed of the integers in `fixed` and of the inputs' sizes, and the package."""
    if unknown := settings.keys() - torch._inductor.list_options():
        raise OneDiffError(f"Inductor has no option {unknown.pop()!r}; torch._inductor.list_options() names them.")
    shape_env, sizes = ShapeEnv(duck_shape=False), list[Any]()

    def symbol(example: int, varies: bool = True) -> Any:
        sizes.append(example)
        if varies and example > 1:
            expression = shape_env.create_symbol(example, ConstantSource(f"n{len(sizes)}"), DimDynamic.DYNAMIC)
            sizes[-1] = shape_env.create_symintnode(expression, hint=example)
        return sizes[-1]

    def fakes(argument: Any) -> list[Tensor]:
        if isinstance(argument, int):
            return [torch.empty(symbol(argument), dtype=torch.uint8, device=device)]
        if is_traceable_wrapper_subclass(argument):
            return [fake for name in argument.__tensor_flatten__()[0] for fake in fakes(getattr(argument, name))]
        return [torch.empty_strided(argument.shape, argument.stride(), dtype=argument.dtype, device=argument.device)]

    def forward(*tensors: Tensor) -> tuple[Any, ...]:
        rest = iter(tensors)
        return tuple(_Interpreter(fx.GraphModule({}, piece.graph)).run(*(_whole(like, rest) for like in fixed), *rest))

    with _building:
        with FakeTensorMode(shape_env=shape_env):
            examples = [fake for argument in fixed for fake in fakes(argument)]
            for x, node in zip(inputs, piece.inputs):
                varies = [isinstance(size, str) for size in node.meta.get("shape", ())] or [True] * x.ndim
                examples.append(torch.empty([*map(symbol, x.shape, varies)], dtype=x.dtype, device=x.device))
        lowered = make_fx(forward, tracing_mode="symbolic")(*examples)
        options = {**_defaults(piece, sizes), **settings, "aot_inductor.package": True}
        try:
            files: Any = aot_compile(lowered, tuple(examples), options=options)
        except (InductorError, InvalidCxxCompiler) as error:  # as RuntimeErrors, they would be blamed on a graph file
            of_tools = isinstance(getattr(error, "inner_exception", error), CppCompileError | InvalidCxxCompiler)
            raise OneDiffError(f"Inductor could not build a package: {error}{NEEDS * of_tools}") from error
        package_aoti(archive := io.BytesIO(), files)
    return shape_env.produce_guards_expression(sizes, ignore_static=False) or "True", archive.getvalue()


def _defaults(piece: Piece, sizes: list[Any]) -> dict[str, Any]:
    return {
        # A timestep that skips its rounding to bfloat16 is another timestep. In the blocks, rounding only costs time.
        "emulate_precision_casts": not piece.repeated,
        "layout_optimization": all(isinstance(size, int) for size in sizes),  # it fails on a UNet's symbolic strides
        "aot_inductor.compile_wrapper_opt_level": "O0",  # that code only starts kernels, and is slow to optimize
    }


def _whole(like: Any, tensors: Any) -> Any:
    """One of the graph's arguments, from the tensors that a package takes for it."""
    if isinstance(like, int):
        return next(tensors).shape[0]
    if is_traceable_wrapper_subclass(like):
        names, context = like.__tensor_flatten__()
        return like.__tensor_unflatten__({name: next(tensors) for name in names}, context, like.shape, like.stride())
    return next(tensors)


class _Interpreter(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return (F.linear if target is torch.ops.aten.linear.default else target)(*args, **kwargs)  # torchao awaits that
