"""Reads an HTTP body, JSON or a multipart form, into one kind of dict. A form's files become bytes."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import Request as HttpRequest
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser

from onediff_sd.serve.errors import ApiError
from onediff_sd.utils.types import JsonObject

UPLOAD_SECONDS = 60  # a body that trickles in holds a place in the queue
MAX_FORM_PARTS = 100
MAX_JSON_VALUES = 100_000  # far over any request's; millions would take gigabytes, and stall every other client


async def read(http: HttpRequest, max_mb: int) -> JsonObject:
    is_form = http.headers.get("content-type", "").lower().startswith("multipart/form-data")
    reader = _read_form if is_form else _read_json
    try:
        return await asyncio.wait_for(reader(http, max_mb), UPLOAD_SECONDS)
    except asyncio.TimeoutError:
        raise ApiError(f"The body took over {UPLOAD_SECONDS} s to arrive.", status=408, code="timeout") from None


async def _chunks(http: HttpRequest, max_mb: int) -> AsyncGenerator[bytes, None]:
    too_large = ApiError(f"The body is over the limit of {max_mb} MiB.", status=413, code="request_too_large")
    room = max_mb * 2**20
    if int(http.headers.get("content-length", 0)) > room:
        raise too_large
    async for chunk in http.stream():
        room -= len(chunk)
        if room < 0:
            raise too_large
        yield chunk


async def _read_json(http: HttpRequest, max_mb: int) -> JsonObject:
    contents = b"".join([chunk async for chunk in _chunks(http, max_mb)])
    payload = _parse_json(contents, "The body")
    if not isinstance(payload, dict):
        raise ApiError('The body must be a JSON object, such as {"prompt": "a red star"}.')
    return payload


def _parse_json(contents: bytes, name: str) -> Any:
    if sum(map(contents.count, b",[{")) > MAX_JSON_VALUES:  # about one comes before each value, and base64 has none
        raise ApiError(f"{name} is over the limit of {MAX_JSON_VALUES:,} commas and opening brackets.")
    try:
        return json.loads(contents)
    except (RecursionError, ValueError) as error:
        detail = f": {error}" if isinstance(error, json.JSONDecodeError) else ""
        raise ApiError(f"{name} is not valid JSON{detail}.", code="invalid_json") from None


async def _read_form(http: HttpRequest, max_mb: int) -> JsonObject:
    parser = MultiPartParser(
        http.headers,
        _chunks(http, max_mb),
        max_files=MAX_FORM_PARTS,
        max_fields=MAX_FORM_PARTS,
        max_part_size=max_mb * 2**20,
    )
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError):
        raise ApiError(f"The body is not a valid multipart form of at most {MAX_FORM_PARTS} parts.") from None
    try:
        return await _form_fields(form)
    finally:
        await form.close()


async def _form_fields(form: FormData) -> JsonObject:
    parts = defaultdict(list)
    for name, value in form.multi_items():
        if value != "" or name == "prompt":  # any other field that is left blank is not given
            parts[name.removesuffix("[]")].append(value if isinstance(value, str) else await value.read())

    # OpenAI's client sends a list of objects as one list for each key.
    if urls := parts.pop("images[][image_url]", None):
        parts["images"] += urls
    names = parts.pop("loras[][name]", [])
    scales = parts.pop("loras[][scale]", [None] * len(names))
    if len(scales) != len(names):
        raise ApiError("In a form, give every LoRA a scale, or none.", "loras")

    fields: JsonObject = {name: values[0] if len(values) == 1 else values for name, values in parts.items()}
    if names:
        fields["loras"] = [{"name": name, "scale": scale} for name, scale in zip(names, scales)]
    elif isinstance(fields.get("loras"), str):
        fields["loras"] = _parse_json(fields["loras"].encode(errors="replace"), "loras")
    return fields
