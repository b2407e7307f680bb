"""A real server process, and calls to it."""

import base64
import contextlib
import http.client
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from safetensors.torch import save_file

from tests import models
from tests.batch.common import wait_for
from tests.cli.common import ROOT

GENERATIONS = "/v1/images/generations"
EDITS = "/v1/images/edits"
TINY = ["--model", "model", "--bits", "16", "--device", "cpu", "--lora_dir", "loras", "--steps", "1"]


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def images(self):
        assert self.status == 200, self.text
        return [decoded(entry["b64_json"]) for entry in self.json["data"]]


class Server:
    def __init__(self, process, log, key=None):
        self.process = process
        self.log = log
        self.key = key
        self.port = int(self.wait_for(lambda: re.search(r"Listening on \S+:(\d+)", log.read_text()))[1])

    def wait_for(self, condition):
        try:
            return wait_for(condition, self.process)
        except AssertionError:
            raise AssertionError(self.log.read_text()) from None

    def wait_until_ready(self):
        self.wait_for(lambda: "Ready" in self.log.read_text())

    def send(self, path, body=None, headers=None):
        """Returns the open connection. A dict is sent as JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        key = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        contents = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, contents, key | (headers or {}))
        return connection

    def call(self, path, body=None, headers=None):
        return answer(self.send(path, body, headers))

    def generate(self, prompt="a star", **fields):
        return self.call(GENERATIONS, {"prompt": prompt, **fields})

    def metric(self, name):
        found = re.search(rf"^{re.escape(name)} (\S+)$", self.call("/metrics").text, re.M)
        return float(found[1]) if found else 0


def answer(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read().decode())


@contextlib.contextmanager
def started(folder, *flags, module="onediff_sd", key=None):
    """It listens when this returns, and may still be loading."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "ONEDIFF_API_KEY": key or ""}
    env.pop("TRITON_INTERPRET", None)
    log = Path(folder, "log")
    command = [sys.executable, "-m", module, "serve", "--port", "0", *map(str, flags)]
    with log.open("w") as file, subprocess.Popen(command, cwd=folder, env=env, stdout=file, stderr=file) as process:
        try:
            yield Server(process, log, key)
        finally:
            process.kill()


def write_tiny_model(folder):
    """What `TINY` names: a model of 64x64 images, two LoRAs for it, and two that it cannot use."""
    pipe = models.sd_pipeline(sample_size=8)
    pipe.save_pretrained(folder / "model")
    loras = folder / "loras"
    loras.mkdir()
    for seed, name in enumerate(["ink", "oil"]):
        save_file(models.lora(pipe.unet, ("to_v", "conv2"), size=1, seed=seed), loras / f"{name}.safetensors")
    save_file(models.lora(models.unet(cross_attention_dim=16), ("attn2.to_k",)), loras / "foreign.safetensors")
    (loras / "cut.safetensors").write_bytes((loras / "ink.safetensors").read_bytes()[:-100])


def decoded(b64_json):
    return Image.open(io.BytesIO(base64.b64decode(b64_json)))


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def distance(first, second):
    """In levels of 255, at the pixel that differs most."""
    return np.abs(np.asarray(first).astype(int) - np.asarray(second)).max()
