"""The real hub client, against a mock on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api

import onediff_sd as od
from tests import models

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files = self.server.files
        name = self.path.partition("/resolve/")[2].partition("/")[2]
        if name:
            body = files.get(name, b"")
        elif "/tree/" in self.path:
            tree = [{"type": "file", "path": path, "size": len(x), "oid": COMMIT} for path, x in files.items()]
            body = json.dumps(tree).encode()
        else:
            body = json.dumps({"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": x} for x in files]}).encode()
        self.send_response(self.server.status if body else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.server.asked.add(name)
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = tmp_path / "model"
    for variant in (None, "fp16"):
        models.sd_pipeline().save_pretrained(folder, variant=variant)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {x.relative_to(folder).as_posix(): x.read_bytes() for x in folder.rglob("*.*")}
        server.status = 200
        server.asked = set()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def load(**options):
    return od.load_pipeline("a/b", bits=16, device="cpu", token=False, **options)


@pytest.mark.parametrize(
    ("dtype", "fp16_format", "ending"),
    [("float32", "safetensors", ""), ("float16", "safetensors", ".fp16"), ("float16", "bin", "")],
)
def test_only_the_right_weights_are_fetched(hub, dtype, fp16_format, ending):
    hub.files = {name.replace("fp16.safetensors", f"fp16.{fp16_format}"): x for name, x in hub.files.items()}
    load(dtype=dtype, unet=models.unet())
    expected = {f"text_encoder/model{ending}.safetensors", f"vae/diffusion_pytorch_model{ending}.safetensors"}
    assert {name for name in hub.asked if name.endswith((".safetensors", ".bin"))} == expected


@pytest.mark.parametrize(("status", "cause"), [(429, "limiting the rate"), (503, "HTTP 503.*Try again")])
def test_a_failure_is_named(hub, status, cause):
    hub.status = status
    with pytest.raises(od.OneDiffError, match=cause):
        load()
