"""`torch.compile` for a model of repeated blocks, so that one compiled body serves them all.

Only an instance's `forward` is replaced. Its class, its hooks and its `state_dict` stay as they are.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import FailOnRecompileLimitHit, InvalidBackend, UncapturedHigherOrderOpError, Unsupported
from torch._inductor import list_mode_options
from torch.utils._pytree import tree_map_only

from onediff_sd.compiler.module import CompiledModule, Module
from onediff_sd.errors import CaptureError, OneDiffError
from onediff_sd.regional.repeated_blocks import Blocks, find_blocks

Forward = Callable[..., object]

# What each of our wrappers wraps.
_plain: weakref.WeakKeyDictionary[Forward, Forward] = weakref.WeakKeyDictionary()


def compile_blocks(
    model: Module,
    blocks: Blocks | None = None,
    *,
    hierarchical: bool = False,
    swapping: bool = False,
    backend: str | Forward = "inductor",
    mode: str | None = None,
    options: dict[str, object] | None = None,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    cache_size_limit: int | None = None,
) -> Module:
    """Compile the model's repeated blocks in place, and return it. A second call replaces the first.

    `blocks` are blocks, lists of them, classes or class names; by default they are found. `hierarchical` makes one
    graph of the whole model, in which each kind of block is compiled once if gradients are off. `swapping` leaves
    Linear layers uncompiled, for blocks whose weights move between CPU and GPU each step. `cache_size_limit` is how
    often one function may be compiled. The rest are `torch.compile`'s.
    """
    _check_model(model)
    if dynamic not in (True, False, None):
        raise OneDiffError(f"dynamic is True, False or None, not {dynamic!r}.")
    fullgraph = fullgraph or hierarchical
    if swapping and fullgraph:
        raise OneDiffError(
            "Swapped blocks run their Linear layers uncompiled, so they cannot be one graph. "
            f"Leave out {'hierarchical' if hierarchical else 'fullgraph'}."
        )
    chosen = find_blocks(model, blocks)
    if hierarchical:
        for block in chosen:
            _check_mark(block)
    compiler = _compiler(
        _dynamo_settings(hierarchical, cache_size_limit),
        backend=backend,
        mode=mode,
        options=options,
        dynamic=dynamic,
        fullgraph=fullgraph,
    )
    # Blocks must share their wrappers, to share their compiled code.
    marked = functools.cache(_marked)
    uncompiled = functools.cache(_uncompiled)
    _wrap(model, compiler if hierarchical else None)
    for block in chosen:
        for layer in block.modules():
            if _is_linear(layer):
                _wrap(layer, uncompiled if swapping else None)
        _wrap(block, marked if hierarchical else compiler)
    return model


def _is_linear(layer: nn.Module) -> bool:
    """Adapters' and other libraries' 8-bit layers are known only by their names."""
    return isinstance(layer, nn.Linear) or type(layer).__name__.endswith("Linear")


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise OneDiffError(f"compile_blocks takes a module, such as pipe.transformer, not a {type(model).__name__}.")
    if isinstance(model, CompiledModule):
        raise OneDiffError(f"This {type(model).__name__} is already compiled by oneflow_compile. Give the plain one.")


def _check_mark(block: nn.Module) -> None:
    forward = getattr(block, _forward_name(block))
    if hasattr(forward, "__marked_compile_region_fn__") and hasattr(forward, "__wrapped__"):
        raise OneDiffError(
            f"{type(block).__name__}.forward has a decorator over nested_compile_region, so its mark cannot be "
            "replaced. Take nested_compile_region out: compile_blocks marks the block itself."
        )


def _dynamo_settings(hierarchical: bool, cache_size_limit: int | None) -> dict[str, object]:
    """They hold only while our compiled code is called."""
    settings: dict[str, object] = {
        # Otherwise each new shape of a tensor attribute compiles again.
        "force_nn_module_property_static_shapes": False,
        # Otherwise a layer's hooks would be those that it had in the block compiled first.
        "skip_nnmodule_hook_guards": False,
    }
    if hierarchical:
        # Once sizes vary, a norm's epsilon would be a symbol, which regions refuse.
        settings["specialize_float"] = True
    if cache_size_limit is not None:
        if cache_size_limit < 1:
            raise OneDiffError(f"cache_size_limit must be at least 1, not {cache_size_limit}.")
        total_limit = max(cache_size_limit, torch._dynamo.config.accumulated_recompile_limit)
        settings |= {"recompile_limit": cache_size_limit, "accumulated_recompile_limit": total_limit}
    return settings


def _compiler(settings: dict[str, object], **arguments: Any) -> Callable[[Forward], Forward]:
    try:
        compile = torch.compile(**arguments)
        compile(lambda: None)  # checks the arguments, before the model is touched
        inductor_options = arguments["options"] or list_mode_options(arguments["mode"] or "default")
    except (InvalidBackend, RuntimeError) as error:
        raise OneDiffError(f"torch.compile refuses these arguments: {error}") from error
    replays = arguments["backend"] == "cudagraphs" or inductor_options.get("triton.cudagraphs")
    # The next replay of a CUDA graph overwrites its results.
    finish = _own_memory if replays else _usual_strides
    # Buffers are taken for weights whatever the settings say, unless they are named here.
    buffers = "" if arguments["dynamic"] is False else r".*\._buffers\["
    config: Any = torch.compiler.config
    sources = f"{config.dynamic_sources},{buffers}"

    @functools.cache
    def compiler(forward: Forward) -> Forward:
        compiled = compile(forward)

        def call(*args: object, **kwargs: object) -> object:
            try:
                with torch._dynamo.config.patch(settings), config.patch(dynamic_sources=sources):
                    result = compiled(*args, **kwargs)
            except (Unsupported, UncapturedHigherOrderOpError) as error:
                raise CaptureError(f"This model cannot be compiled as one graph: {error}") from error
            except FailOnRecompileLimitHit as error:
                raise OneDiffError(
                    "This model has been compiled as often as cache_size_limit allows; PyTorch's warning says what "
                    "changed. Raise the limit, or leave out hierarchical and fullgraph."
                ) from error
            return tree_map_only(Tensor, finish, result)

        return _as_wrapper(call, forward)

    return compiler


def _marked(forward: Forward) -> Forward:
    unmarked = getattr(forward, "__marked_compile_region_fn__", forward)  # its author may have marked it too

    def call(*args: object, **kwargs: object) -> object:
        # Inductor gets a region's gradients wrong, and complex tensors fail its backward pass.
        if torch.is_grad_enabled():
            return unmarked(*args, **kwargs)
        return _region(unmarked, *args, **kwargs)

    return _as_wrapper(call, forward)


@torch.compiler.nested_compile_region
def _region(forward: Forward, /, *args: object, **kwargs: object) -> object:
    """A function among the arguments makes Dynamo read every block, and then merge equal bodies.

    Otherwise torch 2.13 skips the later blocks: it misses changes to them, and may give them the first one's weights.
    """
    results = forward(*args, **kwargs)
    # A region's results may not share memory, as the two of a Flux block do.
    return tree_map_only(Tensor, _own_memory, results)


def _own_memory(result: Tensor) -> Tensor:
    return result.clone(memory_format=torch.contiguous_format if result.ndim == 3 else torch.preserve_format)


def _usual_strides(result: Tensor) -> Tensor:
    """Flux's blocks return slices of a sequence, for whose strides the next block would compile again."""
    is_slice = result.ndim == 3 and result.stride(0) > result.shape[1] * result.shape[2]
    return result.flatten().view_as(result) if is_slice else result  # no copy for a batch of one


def _uncompiled(forward: Forward) -> Forward:
    return _as_wrapper(torch.compiler.disable(forward), forward)


def _as_wrapper(wrapper: Forward, forward: Forward) -> Forward:
    _plain[wrapper] = forward
    return functools.update_wrapper(wrapper, forward, updated=())  # pipelines read the signature


def _forward_name(module: nn.Module) -> str:
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"  # inside accelerate's offloading


def _wrap(module: nn.Module, wrapper: Callable[[Forward], Forward] | None) -> None:
    """Put `wrapper` around the module's forward, in place of any of ours. A copy of the module uses its own weights."""
    name = _forward_name(module)
    forward = getattr(module, name)
    function = forward.__func__ if inspect.ismethod(forward) else forward
    if wrapper is None and function not in _plain:
        return
    function = _plain.get(function, function)
    if wrapper is not None:
        function = wrapper(function)
    if inspect.ismethod(forward):
        function = types.MethodType(function, forward.__self__)
    setattr(module, name, function)
