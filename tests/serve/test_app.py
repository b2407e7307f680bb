import asyncio
import gc
import weakref

import pytest
from fastapi import Request as HttpRequest
from PIL import Image

from onediff_sd.errors import OneDiffError
from onediff_sd.serve.app import Api
from onediff_sd.serve.config import Config
from onediff_sd.serve.errors import ApiError


class FailingWorker:
    count = 1

    def __init__(self, kind):
        self.kind = kind

    async def generate(self, body):
        upload = Image.new("RGB", (8, 8))
        self.upload = weakref.ref(upload)
        raise self.kind("It failed.")


async def post(api):
    messages = asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": b'{"prompt": "a"}'})
    return await api.generations(HttpRequest({"type": "http", "headers": []}, messages.get))


@pytest.mark.parametrize(("kind", "status"), [(ApiError, 400), (OneDiffError, 400), (KeyError, 500)])
def test_a_failed_request_frees_its_uploads_without_the_garbage_collector(kind, status):
    api = Api(Config("demo"), api_key=None)
    api.workers = FailingWorker(kind)
    gc.disable()
    try:
        assert asyncio.run(post(api)).status_code == status
        assert api.workers.upload() is None
    finally:
        gc.enable()
