import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

import onediff_sd as od
from onediff_sd.pipeline.models import DEMO, check_model
from tests import models
from tests.quant.common import calibration, int8_layers, step, store_as_integers


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    models.sd_pipeline().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(autouse=True)
def folder(saved, tmp_path, monkeypatch):
    """A float model called `model`."""
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(saved, "model"))


def error(pipe):
    return models.relative_error(step(pipe.unet).cpu(), step(models.unet()))


def test_the_demo_generates_what_its_float_model_does(device):
    pipes = [od.load_pipeline("demo", bits=bits, device=device) for bits in (8, 16)]
    assert [bool(int8_layers(pipe.unet)) for pipe in pipes] == [True, False]
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    assert pipes[0].unet.dtype == pipes[0].text_encoder.dtype == dtype
    request = {"prompt": "a red star on snow", "num_inference_steps": 8, "output_type": "pt"}
    images = [pipe(**request, generator=torch.Generator().manual_seed(1)).images for pipe in pipes]
    assert models.relative_error(*images) < 0.1


def test_plain_diffusers_generates_with_the_demo():
    pipes = [diffusers.StableDiffusionPipeline.from_pretrained(DEMO), od.load_pipeline("demo", bits=16, device="cpu")]
    request = {"prompt": "a red star on snow", "num_inference_steps": 2, "output_type": "pt"}
    assert torch.equal(*(pipe(**request, generator=torch.Generator().manual_seed(1)).images for pipe in pipes))


def test_a_missing_calibration_names_both_cures(folder):
    folder.rename("my model")
    with pytest.raises(od.CalibrationError, match=r"`onediff-sd quantize --model 'my model'`.*--bits 16"):
        od.load_pipeline("my model")
    assert error(od.load_pipeline("my model", bits=16, device="cpu")) < 1e-6


@pytest.mark.parametrize("stored", [torch.int8, torch.float16])
def test_a_model_stored_as_integers(folder, stored):
    weights = store_as_integers(models.unet(), calibration().layers, stored).state_dict()
    save_file(weights, folder / "unet" / "diffusion_pytorch_model.safetensors")
    with pytest.raises(od.CalibrationError, match="stores weights as integers"):
        od.load_pipeline(folder, bits=16)
    calibration().without_input_ranges().save(folder / "calibrate_info.txt")
    int8, floats = (od.load_pipeline(folder, bits=bits) for bits in (8, 16))
    assert (len(int8_layers(int8.unet)), int8_layers(floats.unet)) == (len(calibration().layers), [])
    assert error(floats) < error(int8) < 0.05


def test_from_quantized_takes_the_fp16_variant(folder):
    weights = folder / "unet" / "diffusion_pytorch_model.safetensors"
    save_file({name: w.half() for name, w in load_file(weights).items()}, weights.with_suffix(".fp16.safetensors"))
    weights.unlink()
    calibration().save(folder / "calibrate_info.txt")
    kind = diffusers.StableDiffusionImg2ImgPipeline
    pipe = od.QuantPipeline.from_quantized(kind, folder, torch_dtype=torch.bfloat16)
    assert (type(pipe), pipe.unet.dtype) == (kind, torch.bfloat16)
    assert len(int8_layers(pipe.unet)) > 0
    assert error(pipe) < 0.06


@pytest.mark.parametrize("argument", ["dtype", "torch_dtype"])
def test_a_dtype_by_its_name(argument):
    pipe = od.load_pipeline("demo", device="cpu", **{argument: "bfloat16"})
    assert pipe.unet.dtype == pipe.vae.dtype == pipe.text_encoder.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("", "no model_index"),
        ("nowhere", "There is no model"),
        ("./nowhere", "There is no model"),
        ("a/missing.safetensors", "There is no model"),
        ("model/unet", "no model_index"),
        ("model/model_index.json", "not a .safetensors file"),
    ],
)
def test_a_missing_model(model, cause):
    with pytest.raises(od.OneDiffError, match=cause):
        check_model(model)


def test_a_damaged_model(folder):
    with pytest.raises(od.OneDiffError, match="not a whole SD"):
        od.load_pipeline(weights := folder / "unet" / "diffusion_pytorch_model.safetensors", bits=16)
    weights.write_bytes(b"cut short")
    for model, cause in ((weights, "damaged or cut short"), (folder, "Cannot load the model")):
        with pytest.raises(od.OneDiffError, match=cause):
            od.load_pipeline(model, bits=16)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bits": 4}, "Choose 8 or 16"),
        ({"format": "int4"}, "Choose int8 or fp8"),
        ({"format": "fp8", "bits": 16}, "cannot go with 16"),
        ({"dtype": "half precision"}, "not a float dtype. Choose from: float16"),
        ({"dtype": torch.int8}, "not a float dtype"),
        ({"device": "gpu"}, "not a device"),
        ({"device": "cuda:99"}, "no cuda:99"),
        ({"device": "mps:9"}, "no mps:9"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(od.OneDiffError, match=cause):
        od.load_pipeline("demo", **options)


def test_a_model_that_a_killed_save_had_moved_aside_is_found(tmp_path):
    partial = tmp_path / f".{'0' * 32}.partial"
    (partial / "new").mkdir(parents=True)
    (partial / "old" / "packed").mkdir(parents=True)
    (partial / "old" / "packed" / "model_index.json").write_text("{}")
    check_model(str(tmp_path / "packed"))
    assert (tmp_path / "packed" / "model_index.json").is_file()
    assert not partial.exists()
