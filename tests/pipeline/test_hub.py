"""The real hub client, against a mock on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler
from huggingface_hub import constants, hf_api
from safetensors.torch import save

import onediff_sd as od
from onediff_sd.pipeline.calibration_files import own_calibration
from onediff_sd.pipeline.models import DEMO
from tests import models
from tests.generation.test_engine import PHOTO, save_image_encoder
from tests.scenarios.twins import notices
from tests.single_files import original_layout, save_weights

COMMIT = "a" * 40
DDIM = {"clip_sample": False, "set_alpha_to_one": False}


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
        is_gated = self.server.gated and name
        self.send_response(401 if is_gated else self.server.status if body else 404)
        if is_gated or not body:
            self.send_header("X-Error-Code", "GatedRepo" if is_gated else "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.server.asked.add(name)
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = tmp_path / "model"
    for variant in (None, "fp16"):
        models.sd_pipeline().save_pretrained(folder, variant=variant)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = files_of(folder)
        server.status = 200
        server.gated = False
        server.asked = set()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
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


def test_a_gated_repository_is_named(hub):
    hub.gated = True
    with pytest.raises(od.OneDiffError, match="a/b is gated"):
        load()


def test_a_cached_model_loads_when_the_hub_fails(hub):
    expected = load().unet.state_dict()
    hub.status = 403
    with notices() as given:
        torch.testing.assert_close(load().unet.state_dict(), expected)
    assert "cached files are used" in given[0]


def test_an_ip_adapter_and_its_encoder_come_from_a_repository(hub, tmp_path):
    adapter = models.ip_adapter(models.unet())
    save_image_encoder(tmp_path / "ip" / "models" / "image_encoder")
    weights = save({f"{part}.{name}": tensor for part in adapter for name, tensor in adapter[part].items()})
    (tmp_path / "ip" / "models" / "ip.safetensors").write_bytes(weights)
    hub.files = files_of(tmp_path / "ip")

    def generate(ip_adapter):
        engine = od.Engine(tmp_path / "model", bits=16, device="cpu", compile=False, ip_adapter=ip_adapter)
        return engine.generate("a star", steps=1, width=32, height=32, ip_adapter_image=PHOTO)

    hub.status = 429
    with pytest.raises(od.OneDiffError, match=r"^The hub is limiting the rate"):
        generate("a/b/models/ip.safetensors")
    hub.status = 200
    with pytest.raises(od.OneDiffError, match="There is no file a/b/ip"):
        generate("a/b/ip.safetensors")
    assert np.array_equal(generate("a/b/models/ip.safetensors"), generate(tmp_path / "ip/models/ip.safetensors"))


@pytest.mark.parametrize(("spread", "prediction", "size"), [(0.05, "epsilon", 64), (0.15, "v_prediction", 96)])
def test_a_single_file_without_a_config_needs_only_a_tokenizer(hub, tmp_path, spread, prediction, size):
    """The model has the published ones' groups and heads, which no tensor tells."""
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"] * 2, "up_block_types": ["CrossAttnUpBlock2D"] * 2}
    sizes = {"block_out_channels": (32, 32), "norm_num_groups": 32, "attention_head_dim": 1}
    pipe = models.sd_pipeline(use_linear_projection=True, **blocks, **sizes)
    pipe.vae = type(pipe.vae).from_config(pipe.vae.config, block_out_channels=[32] * 4, norm_num_groups=32)
    pipe.text_encoder.config.update({"num_attention_heads": 1, "hidden_act": "gelu"})
    pipe.text_encoder = type(pipe.text_encoder)(pipe.text_encoder.config).eval()
    pipe.scheduler = DDIMScheduler.from_config(pipe.scheduler.config, prediction_type=prediction, **DDIM)
    pipe.unet.up_blocks[-1].attentions[-1].transformer_blocks[0].norm1.bias.data.normal_(std=spread)
    pipe.vae.register_to_config(scaling_factor=0.18215)
    hub.files = {name.replace("tokenizer/", "tokenizer_2/"): x for name, x in hub.files.items()}

    path = save_weights(original_layout(pipe), tmp_path / "sd2.safetensors")
    engine = od.Engine(path, bits=16, device="cpu", compile=False)
    call = {"width": 32, "height": 32}
    (image,) = engine.generate("a star", steps=2, timestep_spacing="leading", **call)
    expected = pipe("a star", num_inference_steps=2, generator=torch.manual_seed(1), **call).images[0]
    assert abs(np.asarray(image, int) - expected).max() <= 1
    assert engine.pipe.unet.config.sample_size == size
    assert {name.partition("/")[0] for name in hub.asked} == {"", "model_index.json", "tokenizer_2"}


def test_the_calibration_of_a_part_is_fetched_with_the_models(hub):
    hub.files |= {path.name: path.read_bytes() for path in DEMO.glob("calibrate_info*")}
    assert list(od.Calibration.load(own_calibration("a/b", token=False)).parts) == ["vae_decoder"]
