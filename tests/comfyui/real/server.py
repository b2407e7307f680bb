"""Starts the caller's ComfyUI on loopback, and runs workflows on it over HTTP."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
NODE_FOLDER = ROOT / "custom_nodes" / "onediff_sd_nodes"
TIMEOUT = 600  # seconds


class Node:
    """An input that is a `Node` is linked to its first output, and a pair `(node, index)` to another."""

    def __init__(self, kind, **inputs):
        self.kind = kind
        self.inputs = inputs

    def add_to(self, workflow):
        """Equal nodes get one id, so that ComfyUI's cache works as it does for a user."""
        inputs = {}
        for name, value in self.inputs.items():
            link = (value, 0) if isinstance(value, Node) else value
            inputs[name] = [link[0].add_to(workflow), link[1]] if isinstance(link, tuple) else value
        entry = {"class_type": self.kind, "inputs": inputs}
        known = [key for key, other in workflow.items() if other == entry]
        key = known[0] if known else str(len(workflow))
        workflow[key] = entry
        return key


class Server:
    def __init__(self, port, log):
        self._url = f"http://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._log = log
        self.runs = itertools.count()

    def log(self):
        return self._log.read_text(errors="replace")

    def request(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, {"Content-Type": "application/json"})
        try:
            with self._opener.open(request, timeout=TIMEOUT) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            pytest.fail(f"ComfyUI refused {path}: {error.read().decode()}")

    def submit(self, **reported):
        workflow = {}
        Node("report", run=next(self.runs), **reported).add_to(workflow)
        return self.request("/prompt", {"prompt": workflow})["prompt_id"]

    def outcome(self, prompt):
        return wait_for(lambda: self.request(f"/history/{prompt}").get(prompt))

    def report(self, **reported):
        outcome = self.outcome(self.submit(**reported))
        assert outcome["status"]["status_str"] == "success", self.log()[-6000:]
        (output,) = outcome["outputs"].values()
        return output["report"][0]


def wait_for(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, "ComfyUI took too long"
        time.sleep(0.1)
    return result


def prepare_folder(base):
    """All that ComfyUI writes goes there, and the caller's own custom nodes stay out."""
    for name in ("custom_nodes", "frontend", "models/loras", "user"):
        (base / name).mkdir(parents=True)
    (base / "custom_nodes" / NODE_FOLDER.name).symlink_to(NODE_FOLDER)
    (base / "custom_nodes" / "miniatures").symlink_to(Path(__file__).with_name("miniatures"))


@contextlib.contextmanager
def serving(base):
    checkout = Path(os.environ.get("COMFYUI", "")).resolve()
    if not (checkout / "comfy" / "model_patcher.py").is_file():
        pytest.fail("These tests need a checkout of ComfyUI: make test-comfyui COMFYUI=path", pytrace=False)
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    command = [
        os.environ.get("COMFYUI_PYTHON") or sys.executable,
        str(checkout / "main.py"),
        "--cpu",
        "--disable-api-nodes",
        "--disable-auto-launch",
        "--listen=127.0.0.1",
        f"--port={port}",
        f"--base-directory={base}",
        f"--front-end-root={base / 'frontend'}",
        f"--database-url=sqlite:///{base / 'user' / 'comfyui.db'}",
        "--cache-lru=100",
    ]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    environment.pop("TRITON_INTERPRET", None)
    log = base / f"server-{port}.log"
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output, env=environment) as process:
        server = Server(port, log)
        try:
            wait_for(lambda: process.poll() is not None or f"127.0.0.1:{port}" in server.log())
            assert process.poll() is None, server.log()[-6000:]
            assert server.request("/object_info/OneDiffSDModel"), server.log()[-6000:]
            yield server
        finally:
            process.terminate()
