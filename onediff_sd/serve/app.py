"""The HTTP routes. They are the same for one worker in this process and for many on Ray."""

import asyncio
import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any, Protocol

import prometheus_client
from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from onediff_sd.serve import access, body, lora_folder, payloads
from onediff_sd.serve.body import Body
from onediff_sd.serve.config import Config
from onediff_sd.serve.errors import ApiError, as_api_error
from onediff_sd.serve.metrics import Metrics
from onediff_sd.serve.worker import Reply

CLIENT_LEFT = 499  # nginx's status for it; only the metrics see it
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}


class Workers(Protocol):
    """Where the images are generated."""

    count: int

    async def is_healthy(self) -> bool: ...

    async def generate(self, body: Body) -> Reply: ...


class Api:
    """`app` answers from the start. It is unavailable until `workers` is set."""

    def __init__(self, config: Config, api_key: str | None) -> None:
        self.workers: Workers | None = None
        self._config = config
        self._api_key = api_key
        self._created = int(time.time())
        self._accepted = 0
        self._metrics = Metrics(config.batch_size)
        self._metrics.queue_length.set_function(lambda: self._accepted)

        self.app = FastAPI(openapi_url=None, exception_handlers={ApiError: _on_error, HTTPException: _on_error})
        self.app.post("/v1/images/generations")(self.generations)
        self.app.post("/v1/images/edits")(self.edits)
        self.app.get("/v1/models")(self.models)
        self.app.get("/v1/models/{name:path}")(self.model)
        self.app.get("/health")(self.health)
        self.app.get("/metrics")(self.metrics)

    async def generations(self, http: HttpRequest) -> Response:
        return await self._answer(http, needs_image=False)

    async def edits(self, http: HttpRequest) -> Response:
        return await self._answer(http, needs_image=True)

    async def models(self, http: HttpRequest) -> Response:
        access.check(http.headers, self._api_key)
        return _json({"object": "list", "data": [self._model_entry()]})

    async def model(self, http: HttpRequest, name: str) -> Response:
        access.check(http.headers, self._api_key)
        if name != self._config.model_name:
            raise body.unknown_model(self._config)
        return _json(self._model_entry())

    async def health(self) -> Response:
        if not await self._ready_workers().is_healthy():
            raise ApiError("No worker is running.", status=503, code="unavailable")
        return _json({"status": "ok"})

    async def metrics(self, http: HttpRequest) -> Response:
        access.check(http.headers, self._api_key)
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    def _model_entry(self) -> dict[str, object]:
        return {
            "id": self._config.model_name,
            "object": "model",
            "created": self._created,
            "owned_by": "onediff-sd",
            "loras": lora_folder.names(self._config.lora_dir),
        }

    def _ready_workers(self) -> Workers:
        if self.workers is None:
            raise ApiError("The model is still loading.", status=503, code="unavailable")
        return self.workers

    async def _answer(self, http: HttpRequest, needs_image: bool) -> Response:
        try:
            response = await self._generate(http, needs_image)
        except ClientDisconnect:
            response = Response(status_code=CLIENT_LEFT)
        except Exception as error:  # noqa: BLE001 (uvicorn would log its traceback)
            response = _error_response(as_api_error(error))
        self._metrics.requests.labels(response.status_code).inc()
        return response

    async def _generate(self, http: HttpRequest, needs_image: bool) -> Response:
        accepted_at = time.perf_counter()
        limits = self._config.limits
        access.check(http.headers, self._api_key)
        workers = self._ready_workers()
        with self._place_in_queue(limits.max_queue * workers.count):  # before the body takes any memory
            parsed = body.parse(await payloads.read(http, limits.max_body_mb), self._config)
            if needs_image and "image" not in parsed.fields:
                raise body.missing("image")
            reply = await _while_connected(http, asyncio.create_task(workers.generate(parsed)), limits.max_seconds)
        self._metrics.record(reply, time.perf_counter() - accepted_at)
        fields = {
            "created": int(time.time()),
            "model": self._config.model_name,
            "size": reply.size,
            "output_format": parsed.output_format,
        }
        return _json_with_images(fields, reply)

    @contextlib.contextmanager
    def _place_in_queue(self, places: int) -> Iterator[None]:
        if self._accepted >= places:
            raise ApiError(f"The queue of {places} requests is full.", status=429, code="rate_limit_exceeded")
        self._accepted += 1
        try:
            yield
        finally:
            self._accepted -= 1


async def _while_connected(http: HttpRequest, generating: asyncio.Task[Reply], seconds: float) -> Reply:
    leaving = asyncio.ensure_future(http.receive())  # after the body, the only message is that the client has gone
    both: list[asyncio.Future[Any]] = [generating, leaving]
    try:
        done, _ = await asyncio.wait(both, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    finally:
        generating.cancel()
        leaving.cancel()
    if generating in done:
        return generating.result()
    if leaving in done:
        raise ClientDisconnect
    raise ApiError(f"The request was not done within the limit of {seconds} s.", status=504, code="timeout")


async def _on_error(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # the router's 404 and 405
        response = _error_response(ApiError(f"{error.detail}.", status=error.status_code, code="unknown_url"))
        response.headers.update(error.headers or {})
        return response
    return _error_response(as_api_error(error))


def _error_response(error: ApiError) -> Response:
    return _json(error.to_json(), error.status)


def _json(contents: object, status: int = 200) -> Response:
    return Response(json.dumps(contents), status, ERROR_HEADERS.get(status), media_type="application/json")


def _json_with_images(fields: dict[str, object], reply: Reply) -> Response:
    """Base64 needs no escaping, and an encoder would take milliseconds to find that out."""
    parts = [json.dumps(fields).removesuffix("}").encode(), b', "data": [']
    for image, seed in zip(reply.images, reply.seeds):
        parts += [b'{"seed": %d, "b64_json": "' % seed, image.b64_json, b'"}', b", "]
    parts[-1] = b"]}"
    return Response(b"".join(parts), media_type="application/json")
