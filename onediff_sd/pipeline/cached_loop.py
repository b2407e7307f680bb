"""Puts the calls of one denoising loop through a step cache, by hooks that last as long as the loop."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from onediff_sd.compiler.steady import is_vouched_for
from onediff_sd.compiler.step_caching import Step, caching
from onediff_sd.compiler.step_forecast import StepCache
from onediff_sd.errors import notice_once
from onediff_sd.pipeline.graph_folder import DENOISERS
from onediff_sd.utils.types import Args, Kwargs

# The arguments in which a denoiser takes a ControlNet's outputs, in their order: a UNet's, Flux's and SD3's.
RESIDUALS = (
    "down_block_additional_residuals",
    "mid_block_additional_residual",
    "controlnet_block_samples",
    "controlnet_single_block_samples",
    "block_controlnet_hidden_states",
)
PROMPTS = ("encoder_hidden_states", "pooled_projections", "added_cond_kwargs")  # the last holds an image prompt too


class Branch(NamedTuple):
    """A step may call a module twice: for each half of guidance, or for each stage of Heun's method."""

    module: nn.Module
    ordinal: int  # among the module's calls in one step


class Conditions(NamedTuple):
    """What a call was given that usually stays the same for a whole image."""

    prompts: list[Tensor]
    versions: list[int]  # of the prompts, as they were then
    sizes_and_scales: list[object]

    def hold_in(self, later: "Conditions") -> bool:
        if self.sizes_and_scales != later.sizes_and_scales or self.versions != _versions(self.prompts):
            return False
        # Comparing values waits for the GPU, so it is only for copies, and for prompts that are made anew each step.
        return all(old is new or old.equal(new) for old, new in zip(self.prompts, later.prompts))


_running: ContextVar["CachedLoop | None"] = ContextVar("running", default=None)


class CachedLoop:
    """Other threads may call the same modules meanwhile. Their calls pass these hooks untouched."""

    def __init__(self, parts: Mapping[str, nn.Module], cache: StepCache) -> None:
        self._denoisers = [part for name, part in parts.items() if name in DENOISERS]
        self._controlnets = [part for name, part in parts.items() if name.startswith("controlnet")]
        self._cache = cache
        self._index = 0
        self._calls: Counter[nn.Module] = Counter()  # in this step
        self._conditions: dict[Branch, Conditions] = {}
        self._is_unread: list[bool] = []  # for each output of a ControlNet, whether a cached step does without it
        self._residuals: dict[Branch, dict[int, Tensor]] = {}  # those outputs, from the last full step
        self._call = contextlib.ExitStack()  # open from the hook before a call to the one after it
        self._step = Step()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if not self._cache.can_gain:
            notice_once(f"Step caching gains nothing in {self._cache.steps} steps, so all of them run in full.")
            yield
            return
        with contextlib.ExitStack() as stack:
            stack.callback(_running.reset, _running.set(self))
            stack.callback(self._release)
            for module in self._denoisers + self._controlnets:
                stack.enter_context(module.register_forward_pre_hook(self._before, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._after, with_kwargs=True, prepend=True))
            yield
        if self._index >= self._cache.steps and not self._cache.skipped_calls:
            notice_once(f"Step caching skipped nothing, because {self._why_nothing_was_skipped()}.")

    def advance(self, steps: int) -> None:
        self._index += steps
        self._calls.clear()

    def _before(self, module: nn.Module, *inputs: Any) -> None:
        if _running.get() is not self:
            return
        self._call.close()  # if the pipeline went on after an error
        branch = Branch(module, self._calls[module])
        args, kwargs = inputs
        latents = _latents(args, kwargs)
        self._forget_if_changed(branch, latents, kwargs)
        if module in self._denoisers:
            self._step = self._call.enter_context(self._cache.step(module, self._index, branch, latents))
        elif self._residuals.get(branch) and self._denoiser_will_skip():
            self._call.enter_context(caching(module, Step(dropped_outputs=tuple(self._residuals[branch]))))

    def _after(self, module: nn.Module, *inputs_and_output: Any) -> Any:
        if _running.get() is not self:
            return None
        args, kwargs, output = inputs_and_output
        self._call.close()
        branch = Branch(module, self._calls[module])
        self._calls[module] += 1
        if module in self._controlnets:
            return self._with_all_residuals(branch, output)
        if self._step.feature:
            self._is_unread = [path in self._step.unread for path in _residual_paths(kwargs)]
        return self._corrected(branch, _latents(args, kwargs), output)

    def _corrected(self, branch: Branch, latents: Tensor, output: Any) -> Any:
        """Only a lone prediction: of several tensors, we cannot tell which the sampler adds up."""
        leaves, structure = tree_flatten(output)
        if len(leaves) != 1:
            return output
        return tree_unflatten([self._cache.corrected(self._index, branch, latents, leaves[0])], structure)

    def _denoiser_will_skip(self) -> bool:
        branches = (Branch(module, self._calls[module]) for module in self._denoisers)
        return any(self._cache.will_skip(self._index, branch) for branch in branches)

    def _with_all_residuals(self, branch: Branch, output: Any) -> Any:
        """Pipelines add and pad a ControlNet's outputs, some in place. So copies of the last ones fill the gaps."""
        leaves, structure = tree_flatten(output)
        kept = self._residuals.get(branch, {})
        if any(leaves[index] is None for index in kept):
            filled = [kept[index].clone() if index in kept else leaf for index, leaf in enumerate(leaves)]
            return tree_unflatten(filled, structure)
        if len(leaves) == len(self._is_unread):
            self._residuals[branch] = {i: leaf.clone() for i, leaf in enumerate(leaves) if self._is_unread[i]}
        return output

    def _forget_if_changed(self, branch: Branch, latents: Tensor, kwargs: Kwargs) -> None:
        """The compiler notices new weights and settings. These are changes in the arguments."""
        prompts = [x for x in tree_leaves([kwargs.get(name) for name in PROMPTS]) if isinstance(x, Tensor)]
        if not is_vouched_for(branch.module):  # a user's write may advance no version
            prompts = [prompt.clone() for prompt in prompts]
        watched = [latents, prompts, kwargs.get("conditioning_scale")]
        sizes_and_scales = [x.shape if isinstance(x, Tensor) else x for x in tree_leaves(watched)]
        now = Conditions(prompts, _versions(prompts), sizes_and_scales)
        last = self._conditions.get(branch)
        if last and not last.hold_in(now):
            self._cache.forget()
        self._conditions[branch] = now

    def _release(self) -> None:
        """A pipeline holds its progress bar while it decodes, which is when memory is scarcest."""
        self._call.close()
        self._cache.forget()
        self._residuals.clear()
        self._conditions.clear()
        self._step = Step()

    def _why_nothing_was_skipped(self) -> str:
        if not self._cache.has_had_feature:
            return "the denoiser does not run as one compiled graph, or has no deep part to leave out"
        return "the denoiser's weights, settings or inputs changed from step to step"


def _latents(args: Args, kwargs: Kwargs) -> Tensor:
    """Every denoiser takes them first, under one name or another."""
    given = [*args[:1], kwargs.get("sample"), kwargs.get("hidden_states"), kwargs]
    return next(leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor))


def _versions(tensors: list[Tensor]) -> list[int]:
    """A write in place raises a tensor's version. One made in inference mode has none."""
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def _residual_paths(kwargs: Kwargs) -> list[str]:
    """As the compiler names them."""
    paths: list[str] = []
    for name in filter(kwargs.__contains__, RESIDUALS):
        is_sequence = isinstance(kwargs[name], list | tuple)
        paths += [f"{name}.{index}" for index in range(len(kwargs[name]))] if is_sequence else [name]
    return paths
