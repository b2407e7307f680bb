import shutil
from dataclasses import replace
from pathlib import Path

import diffusers
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import onediff_sd as od
from onediff_sd.generation import fingerprints
from onediff_sd.pipeline.calibration_files import CalibrationSearch, calibration_path
from onediff_sd.quant.calibration.fingerprint import made_for
from onediff_sd.quant.calibration.statistics import measure
from tests import models
from tests.quant.common import calibration, int8_layers

OWN = Path("model/calibrate_info.txt")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A float model, and its calibration with the decoder's."""
    folder = tmp_path_factory.mktemp("model")
    pipe = models.sd_pipeline()
    pipe.save_pretrained(folder)
    decoder = measure(pipe.vae.decoder, lambda: pipe.vae.decode(torch.randn(1, 4, 4, 4)))
    return folder, replace(calibration(), parts={"vae_decoder": decoder})


@pytest.fixture(autouse=True)
def whole(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved[0], "model")
    return saved[1]


def found(model):
    return CalibrationSearch(model).find(models.unet()).path


def fine_tune(module):
    module.load_state_dict(models.fine_tuned(module))
    return module


def test_the_models_own_calibration_wins_and_says_so(caplog):
    calibration().save(calibration_path("model"))
    assert found("model") == found(f"{Path('model').resolve()}/") == calibration_path("model")
    calibration().save(OWN)
    assert found("model") == OWN
    assert f"wins over {calibration_path('model')}" in caplog.text


def test_no_two_models_share_a_path():
    for name in ("a/sd", "b/sd", "demo"):
        Path(name).mkdir(parents=True)
    names = ["a/sd", "b/sd", "c/sd", "c_sd", "C/sd", "demo", "./demo"]
    assert len({calibration_path(name) for name in names}) == len(names)
    assert {calibration_path(name).parent for name in names} == {Path("calibration")}


@pytest.mark.parametrize("dtypes", [[torch.float16], [torch.bfloat16], [torch.float16, torch.bfloat16]])
def test_the_fingerprint_survives_casts_but_not_a_small_merge(dtypes, device):
    unet = models.unet().to(device, memory_format=torch.channels_last)
    for dtype in dtypes:
        torch.nn.Module.to(unet, dtype)
    assert made_for(calibration(), unet)
    weight = unet.mid_block.attentions[0].transformer_blocks[0].attn1.to_v.weight
    weight.data += 0.03 * weight.std() * torch.randn_like(weight)
    assert not made_for(calibration(), unet)


@pytest.mark.parametrize("is_own", [True, False])
def test_a_replaced_model_is_refused_unless_the_file_is_named(is_own, caplog):
    path = OWN if is_own else calibration_path("model")
    calibration().save(path)
    fine_tune(models.unet()).save_pretrained("model/unet")
    with pytest.raises(od.CalibrationError, match=rf"(?s){path.name}, line 1: .* other weights.*--calibration"):
        od.load_pipeline("model")
    assert int8_layers(od.load_pipeline("model", calibration=path).unet)
    assert "was made for other weights" in caplog.text


def test_a_file_is_found_by_the_weights_past_a_stale_one_and_foreign_ones():
    stale = {name: replace(line, weight_scales=line.weight_scales * 2) for name, line in calibration().layers.items()}
    first = next(iter(stale))
    od.Calibration(stale).save(OWN)
    calibration().save(calibration_path("before the move"))
    od.Calibration(stale | {first: calibration().layers[first]}).save(calibration_path("sibling"))
    calibration_path("binary").write_bytes(b"\xff\xfe")
    assert found("model") == calibration_path("before the move")
    OWN.unlink()
    calibration_path("before the move").unlink()
    with pytest.raises(od.CalibrationError, match=r"has no calibrate_info\.txt"):
        found("model")


def test_a_model_that_was_moved_over_one_of_another_architecture_finds_its_file():
    od.Calibration({"no.such.layer": next(iter(calibration().layers.values()))}).save(calibration_path("model"))
    with pytest.raises(od.CalibrationError, match=r"no\.such\.layer is not a Linear"):
        od.load_pipeline("model")
    calibration().save(calibration_path("before the move"))
    assert found("model") == calibration_path("before the move")


def test_a_decoders_file_serves_only_its_own_vae(whole, caplog):
    whole.save(OWN)
    layers = set(whole.parts["vae_decoder"].layers)
    pipe = od.load_pipeline("model", format="fp8", device="cpu")
    assert set(int8_layers(pipe.vae.decoder)) == layers
    assert pipe.vae.decoder.get_submodule(min(layers)).weight.int8.values.dtype == torch.int8

    floats = od.load_pipeline("model", ignores=["vae"]).vae
    assert int8_layers(od.load_pipeline("model", vae=floats).vae) == []
    fine_tune(floats).save_pretrained("other")
    assert int8_layers(od.load_pipeline("model", vae="other").vae) == []
    assert "was made for another vae_decoder" in caplog.text
    with pytest.raises(od.OneDiffError, match="no part 'VAE'"):
        od.load_pipeline("model", ignores=["VAE"])


@pytest.mark.parametrize(("options", "rounded"), [({}, True), ({"vae_bits": 16}, False)])
def test_an_engine_applies_the_decoders_file_and_checks_a_new_controlnet(whole, options, rounded, device):
    whole.save(OWN)
    models.controlnet().save_pretrained("net")
    engine = od.Engine("model", controlnet="net", compile=False, device=str(device), **options)
    assert engine.options.calibration == OWN
    assert bool(int8_layers(engine.pipe.vae)) == rounded
    assert len(int8_layers(engine.pipe.controlnet)) > 10


@pytest.mark.filterwarnings("ignore:`upcast_vae`")
def test_sdxl_with_8_bit_parts_gives_the_same_images_offloaded_and_after_a_lora(device):
    pipe = models.sdxl_pipeline()
    pipe.save_pretrained("xl")
    diffusers.ControlNetModel.from_unet(pipe.unet, conditioning_embedding_out_channels=(8,) * 4).save_pretrained("net")
    save_file(models.lora(pipe.unet, ("to_q", "conv1")), "ink.safetensors")
    call = {"prompt": "a", "num_inference_steps": 1, "height": 32, "width": 32}
    decoder = measure(pipe.vae.decoder, lambda: pipe(**call))
    replace(od.calibrate(pipe, **call), parts={"vae_decoder": decoder}).save("xl/calibrate_info.txt")

    request = od.Request("a star", steps=1, seed=1, control_image=[Image.new("RGB", (32, 32))])
    images = []
    for offload in (False, True):
        engine = od.Engine("xl", controlnet="net", compile=False, device=str(device), dtype="float16", offload=offload)
        images += engine.generate(request)
        assert engine.generate(request, loras=[("ink.safetensors", 1)])[0].tobytes() != images[0].tobytes()
        images += engine.generate(request)
        assert set(int8_layers(engine.pipe.vae.decoder)) == set(decoder.layers)
        assert int8_layers(engine.pipe.controlnet)
    assert len({image.tobytes() for image in images}) == 1


def test_a_batch_knows_when_a_parts_file_has_changed(whole):
    whole.save(OWN)
    before = fingerprints.of_option("calibration", OWN)
    decoder = whole.parts["vae_decoder"]
    replace(whole, parts={"vae_decoder": decoder.without([min(decoder.layers)])}).save(OWN)
    assert fingerprints.of_option("calibration", OWN) != before
