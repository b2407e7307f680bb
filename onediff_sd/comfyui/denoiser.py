"""Takes a sampler's calls of a diffusion model to its compiled form."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from onediff_sd.comfyui.hints import Patched, family_of
from onediff_sd.comfyui.steps import CachedSteps

ATTENTION = "optimized_attention_override"
PATCHES = ("patches", "patches_replace", ATTENTION)
FOR_THE_SAMPLER = ("wrappers", "callbacks")

Options = dict[str, Any]  # ComfyUI's `transformer_options`


class Denoiser(nn.Module):
    """A diffusion model without its wrappers, and without its habit of changing its arguments.

    `attention` is ComfyUI's function for PyTorch's SDPA. Its others do not fuse, and some of them
    choose their chunks by the memory that is free.
    """

    def __init__(self, model: nn.Module, attention: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        self.attention = attention

    def forward(self, arguments: dict[str, Any], patched: Patched | None) -> Any:
        options = {ATTENTION: self._attend} | (patched.options if patched else {})
        arguments = arguments | {"transformer_options": options}
        if control := arguments.get("control"):  # the model pops each residual as it adds it
            arguments["control"] = {place: list(residuals) for place, residuals in control.items()}
        model: Any = self.model
        return model._forward(**arguments)

    def _attend(self, _chosen: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.attention(*args, **kwargs)


class DenoiserWrapper:
    """A wrapper of the kind `DIFFUSION_MODEL`. The wrappers that were added after it run around it too."""

    def __init__(self, denoiser: Denoiser, can_run: Callable[[], bool], cache_interval: int) -> None:
        self.denoiser = denoiser
        self._can_run = can_run
        self._steps = CachedSteps(denoiser, cache_interval) if cache_interval > 1 else None

    def __call__(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        model = self.denoiser.model
        is_replaced = executor.class_obj is not model or "_forward" in vars(model)
        if is_replaced or not self._can_run():
            return executor(*args, **kwargs)
        innermost = functools.partial(self._run, inspect.signature(executor.original))
        later = executor.wrappers[executor.idx + 1 :]
        return executor.new_class_executor(innermost, model, later).execute(*args, **kwargs)

    def finish(self, *_: object) -> None:
        """At the end of a sampler's run, a cancelled one too."""
        if self._steps:
            self._steps.finish()

    def _run(self, signature: inspect.Signature, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(signature.parameters, args)) | kwargs
        options = arguments.pop("transformer_options", {})
        with self._steps.step(options) if self._steps else contextlib.nullcontext():
            return self.denoiser(arguments, self._pruned(options))

    def _pruned(self, options: Options) -> Patched | None:
        """Most options differ from one call to the next, and each that is passed on becomes a guard."""
        if family_of(self.denoiser.model) and not any(options.get(name) for name in PATCHES):
            return None
        return Patched({name: value for name, value in options.items() if name not in FOR_THE_SAMPLER})
