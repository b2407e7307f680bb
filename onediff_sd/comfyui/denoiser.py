"""Takes a sampler's calls of a diffusion model to its compiled form."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils._pytree import tree_leaves

from onediff_sd.comfyui.options import PATCHES, Options, with_attention
from onediff_sd.comfyui.steps import CachedSteps
from onediff_sd.compiler.module import release
from onediff_sd.utils.types import Kwargs

FOR_THE_SAMPLER = ("wrappers", "callbacks")


class Denoiser(nn.Module):
    """A diffusion model without its wrappers, and without its habit of changing its arguments.

    `attention` is ComfyUI's function for PyTorch's SDPA. Its others do not fuse, and some of them
    choose their chunks by the memory that is free.
    """

    def __init__(self, model: nn.Module, attention: Callable[..., object]) -> None:
        super().__init__()
        self.model = model
        self.attention = attention

    def forward(self, arguments: Kwargs, transformer_options: Options) -> Any:
        arguments = arguments | {"transformer_options": with_attention(transformer_options, self.attention)}
        if control := arguments.get("control"):  # the model pops each residual as it adds it
            arguments["control"] = {name: list(x) if isinstance(x, list) else x for name, x in control.items()}
        model: Any = self.model
        return model._forward(**arguments)


class DenoiserWrapper:
    """A wrapper of the kind `DIFFUSION_MODEL`. The wrappers that were added after it run around it too."""

    def __init__(
        self, denoiser: Any, can_run: Callable[[], bool], is_flow: Callable[[], bool], cache_interval: int
    ) -> None:
        """`denoiser` is a compiled `Denoiser`."""
        self.denoiser = denoiser
        self._is_running = False
        self._last_patches: list[int] | None = None  # by id
        self._can_run = can_run
        self._steps = CachedSteps(denoiser, cache_interval, is_flow) if cache_interval > 1 else None

    def __call__(self, executor: Any, *args: object, **kwargs: object) -> object:
        model = self.denoiser.model
        is_replaced = executor.class_obj is not model or "_forward" in vars(model)
        if is_replaced or not self._can_run():
            return executor(*args, **kwargs)
        innermost = functools.partial(self._run, inspect.signature(executor.original))
        later = executor.wrappers[executor.idx + 1 :]
        return executor.new_class_executor(innermost, model, later).execute(*args, **kwargs)

    def finish(self, *_: object) -> None:
        """At the end of a sampler's run, a cancelled one too."""
        self._is_running = False
        if self._steps:
            self._steps.finish()

    def _start(self, options: Options) -> None:
        """The compiler stops trying for one graph after failing twice, but other patches may allow one."""
        patches = list(map(id, tree_leaves([options.get(name) for name in PATCHES])))
        if patches != self._last_patches and self.denoiser.graph_stats().obstacle:
            release(self.denoiser)
        self._last_patches = patches
        self._is_running = True

    def _run(self, signature: inspect.Signature, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(signature.parameters, args)) | kwargs
        options = arguments.pop("transformer_options", {})
        options = {name: value for name, value in options.items() if name not in FOR_THE_SAMPLER}
        if not self._is_running:
            self._start(options)
        latents = arguments[next(iter(signature.parameters))]
        call = functools.partial(self.denoiser, arguments, options)
        return self._steps.step(options, latents, call) if self._steps else call()
