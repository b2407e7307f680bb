"""An `Engine` that answers bodies. It is the same in the server's own process and in a replica on Ray."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from onediff_sd.errors import OneDiffError, log
from onediff_sd.generation.engine import Engine
from onediff_sd.generation.model_options import ModelOptions
from onediff_sd.generation.request import Request, nth_seed
from onediff_sd.serve import images
from onediff_sd.serve.batcher import Batcher, Generated
from onediff_sd.serve.body import Body, check_size
from onediff_sd.serve.config import Config
from onediff_sd.serve.errors import ApiError
from onediff_sd.serve.safety import SafetyChecker
from onediff_sd.serve.warmup import warmup_requests
from onediff_sd.utils.types import Kwargs

DECODING_THREADS = 4  # each may hold a few copies of the largest upload


class Encoded(NamedTuple):
    b64_json: bytes
    batch_size: int
    queue_seconds: float


class Reply(NamedTuple):
    images: list[Encoded]
    seeds: list[int]
    size: str
    new_captures: int  # since this worker's last reply


class Worker:
    """It is warm once constructed."""

    count = 1  # of workers, as `Workers` asks

    def __init__(self, engine: Engine, config: Config, on_gpu_failure: Callable[[], None]) -> None:
        self._engine = engine
        self._limits = config.limits
        self._decoding = ThreadPoolExecutor(DECODING_THREADS, "onediff_sd-decode")
        requests = warmup_requests(engine, config)
        engine.keep_cuda_graphs(len(requests) + config.batch_size)  # room for a second size beside the warm one
        checker = SafetyChecker(engine) if config.safety_checker else None
        self._batcher = Batcher(engine, config.batch_size, checker, on_gpu_failure)
        try:
            self._warm_up(requests)
        except BaseException:
            self.close()
            raise
        self._reported_captures = self._batcher.captures

    def _warm_up(self, requests: list[Request]) -> None:
        """On the batcher's thread, since cuDNN and cuBLAS keep their plans and workspaces by thread."""
        for request in requests:
            try:
                generated = [future.result() for future in self._batcher.submit(request, is_private=False)]
            except ApiError as error:
                raise OneDiffError(f"The warm-up failed. {error}") from None
            if generated[0].batch_size < request.num_images:  # or every full batch would fail, and be run again
                self._batcher.batch_size = request.num_images - 1
                log.warning("So the batch size is lowered to %d.", self._batcher.batch_size)

    def close(self) -> None:
        self._batcher.close()
        self._decoding.shutdown()

    async def is_healthy(self) -> bool:
        return not self._batcher.is_closed

    async def generate(self, body: Body) -> Reply:
        """Cancel it to drop the request."""
        if images.has_uploads(body.fields):
            request = await asyncio.wrap_future(self._decoding.submit(self._with_uploads, body.fields))
        else:
            request = self._resolve(body.fields)
        futures = self._batcher.submit(request)
        try:
            encoded = await asyncio.gather(*(_encode(future, body) for future in futures))
        finally:
            for future in futures:
                future.cancel()
        new_captures = self._batcher.captures - self._reported_captures
        self._reported_captures += new_captures
        seeds = [nth_seed(request.seed, index) for index in range(request.num_images)]
        return Reply(encoded, seeds, f"{request.width}x{request.height}", new_captures)

    def _resolve(self, fields: Kwargs) -> Request:
        request = self._engine.resolve(Request(**fields))
        assert request.width and request.height
        check_size(request.width, request.height, self._limits)
        return request

    def _with_uploads(self, encoded: Kwargs) -> Request:
        """Small files can decode to gigabytes, so what can be refused without their pixels is, first."""
        self._engine.resolve(Request(**images.with_blank_uploads(encoded)))
        fields = images.decode_uploads(encoded, self._limits.max_upload_pixels)
        request = self._resolve(fields)
        if "ip_adapter_image" in fields:
            small = images.fitted_to_encoder(fields["ip_adapter_image"], self._engine.pipe.feature_extractor)
            request = dataclasses.replace(request, ip_adapter_image=small)
        return images.fitted(request)


async def _encode(future: Future[Generated], body: Body) -> Encoded:
    generated = await asyncio.wrap_future(future)
    if generated.is_flagged:
        raise ApiError("The safety checker blocked an image.", code="moderation_blocked")
    contents = await asyncio.to_thread(images.to_base64, generated.image, body.output_format, body.output_compression)
    return Encoded(contents, generated.batch_size, generated.queue_seconds)


@contextlib.contextmanager
def in_process(options: ModelOptions, config: Config, on_gpu_failure: Callable[[], None]) -> Iterator[Worker]:
    engine = Engine.from_options(options)
    if options.load_graph:
        engine.load_graphs()
    with contextlib.closing(Worker(engine, config, on_gpu_failure)) as worker:
        if options.save_graph:
            engine.save_graphs()
        yield worker
