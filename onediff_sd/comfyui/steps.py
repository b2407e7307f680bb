"""Step caching under ComfyUI's samplers, which tell a model its noise level but not its step."""

from collections import Counter
from collections.abc import Callable, Hashable

from torch import Tensor, nn

from onediff_sd.compiler.step_forecast import StepCache
from onediff_sd.compiler.step_schedule import levels_of
from onediff_sd.errors import notice_once
from onediff_sd.utils.types import Kwargs

ROUNDING = 1e-5  # relative. Second-order ancestral samplers reach the next level by arithmetic.


class CachedSteps:
    def __init__(self, denoiser: nn.Module, interval: int, is_flow: Callable[[], bool]) -> None:
        """`is_flow` is asked in each run, since a later node may change how the model is sampled."""
        self._denoiser = denoiser
        self._interval = interval
        self._is_flow = is_flow
        self._cache: StepCache | None = None
        self._index = 0
        self._has_skipped = False  # in this run, which may take several caches
        self._calls: Counter[Hashable] = Counter()  # in this step, by their prompts

    def step(self, options: Kwargs, latents: Tensor, call: Callable[[], Tensor]) -> Tensor:
        """Makes one call of the denoiser, with these `transformer_options`."""
        if not {"sample_sigmas", "sigmas", "uuids"} <= options.keys():
            return call()
        schedule = options["sample_sigmas"].tolist()
        index = step_index(schedule, options["sigmas"].max().item())
        if self._cache is None or index < self._index:  # some samplers go back to more noise
            levels = levels_of(schedule[:-1], is_flow=self._is_flow())
            self._cache = StepCache(len(levels), lambda: levels, self._interval)
        if index != self._index:
            self._calls.clear()
        self._index = index
        prompts = tuple(options["uuids"])
        self._calls[prompts] += 1
        branch = (prompts, self._calls[prompts])
        with self._cache.step(self._denoiser, index, branch, latents) as step:
            output = call()
        self._has_skipped |= step.skipped
        return self._cache.corrected(index, branch, latents, output)

    def finish(self) -> None:
        if self._cache and not self._cache.can_gain:
            notice_once(f"There are too few steps for a cache_interval of {self._interval}, so all ran in full.")
        elif self._cache and not self._has_skipped:
            notice_once("cache_interval saved nothing: that needs a UNet or a transformer that runs as one graph.")
        self._cache = None
        self._index = 0
        self._has_skipped = False
        self._calls.clear()


def step_index(schedule: list[float], sigma: float) -> int:
    """A noise level between two of the schedule's belongs to the step that starts at the higher."""
    return sum(level * (1 + ROUNDING) >= sigma for level in schedule[1:-1])
