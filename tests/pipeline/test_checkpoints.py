"""Whole models in one file, as people have them."""

import pytest
import torch

import onediff_sd as od
from tests import models
from tests.scenarios.twins import notices
from tests.single_files import original_layout, save_configs, save_weights

MARK = torch.zeros(0)
YAML = """
model:
  params:
    parameterization: "v"
    scale_factor: 0.25
    first_stage_config: {params: {ddconfig: {ch_mult: [1, 1, 2, 2]}}}
    unet_config:
      params: {in_channels: 4, out_channels: 4, model_channels: 16, channel_mult: [1, 2], num_res_blocks: 1,
               attention_resolutions: [2], transformer_depth: 1, context_dim: 32, num_heads: 4}
"""


def load(pipe, weights, folder, metadata=None, **options):
    path = save_weights(weights, folder / "one.safetensors", metadata)
    return od.load_pipeline(path, config=save_configs(pipe, folder / "configs"), bits=16, device="cpu", **options)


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


def test_the_arguments_of_from_single_file_win_over_the_file(tmp_path):
    pipe = models.sd_pipeline()
    averaged = torch.randn(16)
    weights = original_layout(pipe) | {"v_pred": MARK, "model_ema.diffusion_modelinput_blocks00bias": averaged}
    options = {"prediction_type": "epsilon", "scheduler_type": "ddim", "image_size": 64, "scaling_factor": 0.5}
    with notices() as given:
        loaded = load(pipe, weights, tmp_path, **options, extract_ema=True, use_safetensors=True)
    assert not given
    assert type(loaded.scheduler).__name__ == "DDIMScheduler"
    assert loaded.scheduler.config.prediction_type == "epsilon"
    assert (loaded.unet.config.sample_size, loaded.vae.config.scaling_factor) == (8, 0.5)
    assert torch.equal(loaded.unet.conv_in.bias, averaged)


def test_the_trainers_config_is_read(tmp_path):
    pipe = models.sd_pipeline()
    path = tmp_path / "trained.yaml"
    path.write_text(YAML)
    loaded = load(pipe, original_layout(pipe), tmp_path, original_config=path)
    assert loaded.scheduler.config.prediction_type == "v_prediction"
    assert (loaded.unet.config.attention_head_dim, loaded.vae.config.scaling_factor) == (4, 0.25)

    beside = path.rename(tmp_path / "one.yaml")
    assert load(pipe, original_layout(pipe), tmp_path).scheduler.config.prediction_type == "v_prediction"
    beside.write_text("a: b")
    with pytest.raises(od.OneDiffError, match="not a Stable Diffusion config"):
        load(pipe, original_layout(pipe), tmp_path, original_config=beside)
