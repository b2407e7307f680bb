"""Whole models in one file, as people have them."""

import pytest
import torch

import onediff_sd as od
from tests import models
from tests.single_files import original_layout, save_configs, save_weights

MARK = torch.zeros(0)


def load(pipe, weights, folder, metadata=None):
    path = save_weights(weights, folder / "one.safetensors", metadata)
    return od.load_pipeline(path, config=save_configs(pipe, folder / "configs"), bits=16, device="cpu")


def pruned():
    depths = {"transformer_layers_per_block": [1, [2]], "reverse_transformer_layers_per_block": [[3, 1], 1]}
    return models.sdxl_pipeline(mid_block_type="UNetMidBlock2D", **depths)


@pytest.mark.parametrize(
    ("build", "configured", "old", "new"),
    [
        (models.sd_pipeline, None, ".text_model.", "."),
        (models.inpainting_pipeline, models.sd_pipeline, "", ""),
        (models.sd21_pipeline, None, "", ""),
        (models.sd21_pipeline, None, "cond_stage_model.", "conditioner.embedders.0."),  # SD-Turbo
        (models.sdxl_pipeline, None, ".text_projection", ".text_projection.weight"),
        (pruned, models.sdxl_pipeline, "", ""),
        (models.refiner_pipeline, None, "", ""),
    ],
)
def test_every_weight_arrives(tmp_path, build, configured, old, new):
    pipe = build()
    weights = {name.replace(old, new): x for name, x in original_layout(pipe).items()}
    weights |= {name: x.T for name, x in weights.items() if name.endswith("text_projection.weight")}
    loaded = load((configured or build)(), weights, tmp_path)
    assert type(loaded) is type(pipe)
    for name, part in pipe.components.items():
        if isinstance(part, torch.nn.Module):
            torch.testing.assert_close(getattr(loaded, name).state_dict(), part.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("markers", "stated", "setting", "value"),
    [
        ({}, "v", "prediction_type", "v_prediction"),
        ({"v_pred": MARK}, "epsilon", "prediction_type", "v_prediction"),
        ({"ztsnr": MARK}, "v", "rescale_betas_zero_snr", True),
        ({"edm_vpred.sigma_max": torch.tensor(120.0)}, "", "sigma_data", 1.0),
        ({"edm_mean": torch.ones(4), "edm_std": torch.ones(4)}, "", "sigma_data", 0.5),
    ],
)
def test_the_file_sets_the_scheduler(tmp_path, markers, stated, setting, value):
    pipe = models.sdxl_pipeline()
    loaded = load(pipe, original_layout(pipe) | markers, tmp_path, {"modelspec.prediction_type": stated})
    assert loaded.scheduler.config[setting] == value


@pytest.mark.parametrize("lost", ["middle_block.1.proj_in.bias", "decoder.up.1.block.0.conv1.weight", "0.mlp.fc1.bias"])
def test_a_missing_tensor_is_an_error(tmp_path, lost):
    pipe = models.sd_pipeline()
    with pytest.raises(od.OneDiffError, match="is incomplete"):
        load(pipe, {name: x for name, x in original_layout(pipe).items() if not name.endswith(lost)}, tmp_path)


def test_quantized_files_are_refused_by_name(tmp_path):
    (tmp_path / "a.gguf").write_bytes(b"GGUF\3\0\0\0")
    save_weights({"model.diffusion_model.scaled_fp8": MARK}, tmp_path / "a.safetensors")
    for name, cause in (("a.gguf", "is a GGUF"), ("a.safetensors", "scaled FP8")):
        with pytest.raises(od.OneDiffError, match=cause):
            od.load_pipeline(tmp_path / name, bits=16)
