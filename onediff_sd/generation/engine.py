"""One loaded, compiled model that turns requests into images. `generate`, `batch` and `serve` are fronts on it."""

import contextlib
import dataclasses
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, cast

import torch
from diffusers import DiffusionPipeline
from PIL import Image

from onediff_sd.compiler.options import OneflowCompileOptions
from onediff_sd.compiler.steady import one_image
from onediff_sd.errors import OneDiffError
from onediff_sd.generation import image_files, ip_adapter, jobs, model_loading, prompts, sampling, start_images
from onediff_sd.generation.loras import check_lora, set_loras
from onediff_sd.generation.model_options import FILE_OPTIONS, OTHER_OPTIONS, ModelOptions
from onediff_sd.generation.request import Request
from onediff_sd.generation.schedulers import checked_scheduler, scheduler_for
from onediff_sd.pipeline import graph_folder
from onediff_sd.pipeline.compiling import compiled_parts, oneflow_compile
from onediff_sd.pipeline.host import keep_host_ahead
from onediff_sd.pipeline.placement import usable_device
from onediff_sd.pipeline.step_cache import check_cacheable, enable_step_cache
from onediff_sd.quant.selection import denoiser_of
from onediff_sd.utils.memory import explaining_out_of_memory

StepCallback = Callable[[int, int], None]  # takes the steps done, and the steps in all


class Engine:
    """Safe to call from any thread: requests take turns, and none leaves anything behind for the next.

    `options` are the model options of `onediff-sd generate`. With `save_graph`, each new capture is saved.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self.options = ModelOptions(os.fspath(model), **options)
        self.options.check()
        self.device = usable_device(self.options.device)
        with explaining_out_of_memory():
            self.pipe, calibration = model_loading.load(self.options, self.device)
        self.options = dataclasses.replace(self.options, calibration=calibration)
        self.dtype = denoiser_of(self.pipe).dtype
        self.settings = self._settings()
        self._own_scheduler = self.pipe.scheduler
        self._pipelines = {type(self.pipe).__name__: self.pipe}  # one for each job, around the same modules
        self._offloaded: DiffusionPipeline | None = None  # the one whose offloading hooks the modules have
        self._lock = threading.RLock()
        self._saved_captures = 0
        if self.options.load_graph:
            self.load_graphs()

    @classmethod
    def from_options(cls, options: ModelOptions) -> "Engine":
        """For a command, which chooses when to call `load_graphs` and `save_graphs`."""
        return cls(**vars(dataclasses.replace(options, load_graph=False, save_graph=False)))

    def generate(
        self, prompt: str | Request, *, on_step: StepCallback | None = None, **fields: Any
    ) -> list[Image.Image]:
        """The images of a `Request`, or of a prompt and the other fields of one.

        Each has in its `info` the text fields of its PNG. To cancel, raise any exception from `on_step`.
        """
        request = dataclasses.replace(prompt, **fields) if isinstance(prompt, Request) else Request(prompt, **fields)
        return self.generate_batch([request], on_step=on_step)[0]

    def generate_batch(
        self, requests: Sequence[Request], *, on_step: StepCallback | None = None
    ) -> list[list[Image.Image]]:
        """Each request's images, as it would get them alone, up to the rounding of its batch size.

        Those that fit together run as one batch. They have one `batch_key`, one size, and prompts of as many chunks.
        """
        resolved = [self.resolve(request) for request in requests]
        images: list[list[Image.Image]] = [[] for _ in requests]
        with self._lock:
            for indices in _grouped(range(len(resolved)), lambda index: resolved[index].batch_key()):
                with explaining_out_of_memory():
                    set_loras(self.pipe, resolved[indices[0]].loras)  # first, as a LoRA may bring new tokens
                for batch in _grouped(indices, lambda index: self.chunk_count(resolved[index])):
                    owners = [index for index in batch for _ in range(resolved[index].num_images)]
                    singles = [single for index in batch for single in resolved[index].one_for_each_image()]
                    for index, image in zip(owners, self._run(singles, on_step)):
                        images[index].append(image)
            if self.options.save_graph and self.count_captures() != self._saved_captures:
                self.save_graphs()
        return images

    def resolve(self, request: Request) -> Request:
        """The request with the model's own values filled in. Refuses at once one that this model cannot do."""
        if request.ip_adapter_image is not None and not ip_adapter.is_loaded(self.pipe):
            raise OneDiffError("An ip_adapter_image needs the model option --ip_adapter.")
        if request.cache_interval:
            check_cacheable(self.pipe)
        checked_scheduler(self._own_scheduler, request.scheduler, request.steps, request.timestep_spacing)
        return jobs.resolve(self.pipe, request)

    def chunk_count(self, request: Request) -> int:
        """The length of a resolved request's prompts. Padding one to another's length would change its image."""
        guided = jobs.is_guided(self.pipe, request)
        with self._lock:  # a tokenizer serves one thread at a time
            return prompts.chunk_count(self.pipe, request.prompt, request.negative_prompt, guided=guided)

    def load_graphs(self) -> None:
        """From `graph_dir`. A part that has no file there is compiled when it first runs."""
        with self._lock:
            graph_folder.load(compiled_parts(self.pipe), self.options.graph_dir)

    def save_graphs(self) -> None:
        """To `graph_dir`, for the parts that have run."""
        with self._lock:
            graph_folder.save(compiled_parts(self.pipe), self.options.graph_dir)
            self._saved_captures = self.count_captures()

    def keep_cuda_graphs(self, count: int) -> None:
        """Let each compiled part keep at least this many. Each size of image and of batch takes one."""
        options = OneflowCompileOptions(use_graph=self.options.graph)
        options.max_cached_graph_size = max(options.max_cached_graph_size, count)
        for part in compiled_parts(self.pipe).values():
            oneflow_compile(cast(torch.nn.Module, part), options=options)  # being compiled, it only takes the options

    def decode_without_cuda_graph(self) -> None:
        """For a single image. The decoder's launches then queue up behind the steps, which a recording waits for."""
        decoder = compiled_parts(self.pipe).get("vae.decoder")
        if isinstance(decoder, torch.nn.Module):
            oneflow_compile(decoder, options=OneflowCompileOptions(use_graph=False))

    def count_captures(self) -> int:
        """Those made in this process."""
        return sum(len(part.graph_stats().captures) for part in compiled_parts(self.pipe).values())

    def _run(self, requests: Sequence[Request], on_step: StepCallback | None) -> list[Image.Image]:
        """One call of a pipeline, for resolved requests of one image each."""
        first = requests[0]
        guided = jobs.is_guided(self.pipe, first)
        arguments = jobs.call_arguments(self.pipe, requests)
        if on_step:
            arguments["callback_on_step_end"] = _step_reporter(on_step)
        pipe = self._pipeline(jobs.pipeline_class(self.pipe, first))
        pipe.scheduler = scheduler_for(self._own_scheduler, first.scheduler, first.steps, first.timestep_spacing)
        enable_step_cache(pipe, first.cache_interval or 1)

        with explaining_out_of_memory(), self._running(pipe), torch.no_grad(), one_image():
            arguments |= ip_adapter.prepare(pipe, first, guided=guided)
            arguments |= prompts.encode_prompts(
                pipe,
                [request.prompt for request in requests],
                [request.negative_prompt for request in requests],
                guided=guided,
                clip_skip=first.clip_skip,
            )
            images = sampling.generate(pipe, [request.seed for request in requests], self.device, **arguments)
        for image, request in zip(images, requests):
            image_files.record(image, request, self.settings)
        return images

    def _pipeline(self, kind: type[DiffusionPipeline]) -> DiffusionPipeline:
        if kind.__name__ not in self._pipelines:
            pipe = jobs.build_pipeline(self.pipe, kind)
            pipe.set_progress_bar_config(disable=True)
            keep_host_ahead(pipe)
            self._pipelines[kind.__name__] = pipe
        return self._pipelines[kind.__name__]

    @contextlib.contextmanager
    def _running(self, pipe: DiffusionPipeline) -> Iterator[None]:
        """Whatever stops a call halfway, the next finds the modules as a whole call leaves them."""
        vae_dtype = next(pipe.vae.parameters()).dtype
        try:
            if self.options.offload and pipe is not self._offloaded:
                pipe.enable_model_cpu_offload(device=self.device)  # the order of the hooks is each pipeline's own
                self._offloaded = pipe
            yield
        except BaseException:
            self._offloaded = None
            if pipe.vae.dtype != vae_dtype:  # SDXL's pipelines widen it for a while
                pipe.vae.to(vae_dtype)
            pipe.maybe_free_model_hooks()
            raise

    def _settings(self) -> dict[str, object]:
        """What each image records of the model."""
        settings = {name: image_files.file_names(getattr(self.options, name)) for name in FILE_OPTIONS}
        settings |= {name: getattr(self.options, name) for name in OTHER_OPTIONS}
        return settings | {"device": str(self.device), "dtype": str(self.dtype)}


def check_files(request: Request) -> None:
    """Find a missing, foreign or oversized file, which takes no model."""
    for path, _ in request.loras:
        check_lora(path)
    for source in request.images:
        start_images.upright_size(source)


def _grouped(indices: Sequence[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    if len(indices) == 1:  # a key may take tokenizing
        return [list(indices)]
    groups = defaultdict(list)
    for index in indices:
        groups[key(index)].append(index)
    return list(groups.values())


def _step_reporter(on_step: StepCallback) -> Callable[..., dict[str, torch.Tensor]]:
    def report(pipe: DiffusionPipeline, index: int, *_: object) -> dict[str, torch.Tensor]:
        on_step(index + 1, pipe.num_timesteps)
        return {}

    return report
