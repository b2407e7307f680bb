"""Turns step caching on and off for a pipeline that is called as usual.

diffusers' pipelines wrap their denoising loop in `self.progress_bar`, which so tells us an image's start,
its number of steps, each step's end, and the image's end, however that comes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sized
from typing import TYPE_CHECKING, Any, cast

from torch import nn

from onediff_sd.compiler.step_forecast import POLICY, Policy, StepCache
from onediff_sd.errors import OneDiffError
from onediff_sd.pipeline.cached_loop import CachedLoop
from onediff_sd.pipeline.compiling import compiled_parts
from onediff_sd.pipeline.graph_folder import DENOISERS
from onediff_sd.pipeline.noise_levels import noise_levels
from onediff_sd.pipeline.overriding import override

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline
    from tqdm import tqdm

SETTINGS = "_step_cache"  # the pipeline's attribute for its interval and policy


def enable_step_cache(pipe: DiffusionPipeline, interval: int = 2) -> None:
    """Run one step in `interval` in full, and forecast the denoiser's deep part in the others. Images change a little.

    The denoiser must be compiled, before or after this. An interval of 1 turns caching off.
    """
    if isinstance(interval, bool) or not isinstance(interval, int) or interval < 1:
        raise OneDiffError(f"A step cache's interval is a whole number from 1 up, such as 2 or 3, not {interval!r}.")
    if interval == 1:
        disable_step_cache(pipe)
    else:
        enable_with_policy(pipe, interval, POLICY)


def disable_step_cache(pipe: DiffusionPipeline) -> None:
    """Images are again what they were before, bit for bit."""
    vars(pipe).pop(SETTINGS, None)


def enable_with_policy(pipe: DiffusionPipeline, interval: int, policy: Policy) -> None:
    if not hasattr(pipe, "progress_bar"):
        raise OneDiffError(f"Step caching needs a diffusers pipeline, and this is a {type(pipe).__name__}.")
    override(pipe, _pipeline_members)
    vars(pipe)[SETTINGS] = (interval, policy)


def check_cacheable(pipe: DiffusionPipeline) -> None:
    if not compiled_parts(pipe).keys() & DENOISERS:
        raise OneDiffError(
            "Step caching cuts the denoiser's compiled graph, and this denoiser is not compiled. "
            "Call compile_pipe first; with a command, leave compiling on."
        )


def _pipeline_members(kind: type[DiffusionPipeline]) -> dict[str, object]:
    def progress_bar(
        pipe: DiffusionPipeline, iterable: Iterable[object] | None = None, total: int | None = None
    ) -> object:
        steps = len(iterable) if isinstance(iterable, Sized) else total
        settings = vars(pipe).get(SETTINGS)
        if settings is None or not steps:
            return kind.progress_bar(pipe, iterable, total)
        check_cacheable(pipe)
        parts = cast(dict[str, nn.Module], compiled_parts(pipe))  # each is mixed into a module's class
        loop = CachedLoop(parts, StepCache(steps, lambda: noise_levels(pipe, steps), *settings))
        return _FollowedBar(kind.progress_bar(pipe, iterable, total), loop)

    return {"progress_bar": progress_bar}


class _FollowedBar:
    """A progress bar that tells the loop where it is. Pipelines enter and update theirs, or iterate over it."""

    def __init__(self, bar: tqdm[Any], loop: CachedLoop) -> None:
        self._bar = bar
        self._loop = loop
        self._entered: contextlib.ExitStack | None = None

    def __enter__(self) -> _FollowedBar:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._bar)
            stack.enter_context(self._loop.running())
            self._entered = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        assert self._entered
        self._entered.__exit__(*error)

    def __iter__(self) -> Iterator[object]:
        with contextlib.nullcontext() if self._entered else self._loop.running():
            for item in self._bar:
                yield item
                self._loop.advance(1)

    def update(self, n: int = 1) -> bool | None:
        self._loop.advance(n)
        return self._bar.update(n)

    def __getattr__(self, name: str) -> object:
        return getattr(self._bar, name)
