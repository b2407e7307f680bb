import json
import os
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file

import onediff_sd as od
from onediff_sd.kernels.int8 import Int8Weight
from onediff_sd.pipeline.packing import pack
from onediff_sd.quant.layers import FORMATS
from tests import models
from tests.quant.common import CONV, calibration, int8_layers, step

PACKED = Path("packed")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def image(pipe):
    return pipe("a star", 32, 32, 2, generator=torch.Generator().manual_seed(1), output_type="pt").images


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("format", FORMATS)
def test_generates_what_the_float_model_and_its_file_generate(format, device, monkeypatch):
    models.sd_pipeline().save_pretrained("model")
    mixed = od.Calibration(calibration().layers | {CONV: calibration().without_input_ranges().layers[CONV]})
    pack(od.load_pipeline("model", bits=16, device=device), mixed, PACKED, format)
    expected = image(od.load_pipeline("model", calibration=mixed, format=format, device=device))
    monkeypatch.delattr(Int8Weight, "dequantize")  # so no float weight is ever made
    pipe = od.load_pipeline(PACKED, device=device)
    assert torch.equal(image(pipe), expected)
    assert sorted(int8_layers(pipe.unet)) == sorted(mixed.layers)
    assert pipe.unet.get_submodule(CONV).weight.int8.values.dtype == FORMATS[format]


@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16, torch.float32])
def test_floats_keep_the_sources_type(source):
    models.sd_pipeline().to(dtype=source).save_pretrained("model")
    floats = od.load_pipeline("model", bits=16, device="cpu")
    pack(floats, calibration(), PACKED)
    for path in PACKED.rglob("*.safetensors"):
        plain = [tensor for name, tensor in load_file(path).items() if ".weight." not in name]
        assert {tensor.dtype for tensor in plain if tensor.is_floating_point()} == {source}
    assert torch.equal(image(od.load_pipeline(PACKED, device="cpu")), image(od.quantize(floats, calibration())))


def test_gives_floats_on_request_and_never_to_plain_diffusers():
    pack(models.sd_pipeline(), calibration(), PACKED)
    unet = od.load_pipeline(PACKED, bits=16, device="cpu").unet
    assert not int8_layers(unet)
    assert models.relative_error(step(unet), step(models.unet())) < 0.03
    with pytest.raises(OSError, match="no file named"):
        diffusers.DiffusionPipeline.from_pretrained(PACKED)


def test_replaces_only_a_packed_model_and_only_whole(monkeypatch):
    pipe = models.sd_pipeline()
    PACKED.mkdir()
    pack(pipe, calibration(), PACKED)
    pack(pipe, calibration(), PACKED, "fp8")
    assert [path.name for path in PACKED.glob("unet/*.safetensors")] == ["diffusion_pytorch_model.fp8.safetensors"]
    before = contents(".")

    def full_disk(*args):
        raise OSError("No space left on device")

    monkeypatch.setattr(pipe.vae, "save_pretrained", full_disk)
    with pytest.raises(od.OneDiffError, match="No space left"):
        pack(pipe, calibration(), PACKED)
    assert contents(".") == before
    (PACKED / "unet" / "notes.txt").write_text("mine")
    for folder, cause in ((PACKED, "holds unet/notes.txt"), (PACKED / "vae", "holds config"), (Path(), "working")):
        with pytest.raises(od.OneDiffError, match=cause):
            pack(pipe, calibration(), folder)


def test_holds_no_local_path_and_has_the_modes_of_the_umask(tmp_path):
    pipe = models.sd_pipeline()
    text = pipe.text_encoder.config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision)
    checker = diffusers.pipelines.stable_diffusion.StableDiffusionSafetyChecker(config)
    pipe.register_modules(safety_checker=checker, feature_extractor=transformers.CLIPImageProcessor())
    pipe.save_pretrained("model")
    # Older transformers wrote such keys, and newer ones carry them along.
    tokenizer_config = Path("model/tokenizer/tokenizer_config.json")
    paths = dict.fromkeys(["name_or_path", "special_tokens_map_file"], str(tmp_path / "elsewhere"))
    tokenizer_config.write_text(json.dumps(json.loads(tokenizer_config.read_text()) | paths))
    pipe = od.load_pipeline(tmp_path / "model", bits=16, device="cpu")

    umask = os.umask(0o027)
    try:
        pack(pipe, calibration(), PACKED)
    finally:
        os.umask(umask)
    files = contents(PACKED)
    assert [path for path, data in files.items() if bytes(tmp_path) in data or bytes(models.DEMO) in data] == []
    assert {path.stat().st_mode & 0o777 for path in files} == {0o640}
    assert PACKED.stat().st_mode & 0o777 == 0o750
    shutil.rmtree("model")
    assert od.load_pipeline(PACKED, device="cpu").safety_checker is not None


def test_what_cannot_be_loaded():
    pack(models.sd_pipeline(), calibration(), PACKED)
    with pytest.raises(od.OneDiffError, match="packed as int8"):
        od.load_pipeline(PACKED, format="fp8", device="cpu")
    with pytest.raises(od.CalibrationError, match="packed with its calibration"):
        od.load_pipeline(PACKED, calibration=calibration())
    (PACKED / "unet" / "diffusion_pytorch_model.int8.safetensors").write_bytes(b"cut short")
    with pytest.raises(od.OneDiffError, match="Cannot load the packed unet"):
        od.load_pipeline(PACKED)
    (PACKED / "packed.json").write_text("{}")
    with pytest.raises(od.OneDiffError, match="damaged or from another release"):
        od.load_pipeline(PACKED)
