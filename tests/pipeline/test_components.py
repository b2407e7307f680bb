"""Another VAE, and ControlNets, from folders and single files."""

import diffusers
import pytest
import torch

import onediff_sd as od
from onediff_sd.pipeline.components import load_controlnet
from tests import models
from tests.single_files import original_layout, prefixed, save_configs, save_weights, unet_weights, vae_weights


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """One model as a folder, and as a single file that has no VAE."""
    folder = tmp_path_factory.mktemp("components")
    pipe = models.sd_pipeline()
    pipe.vae.register_to_config(scaling_factor=0.3)
    pipe.save_pretrained(folder / "model")
    weights = {name: x for name, x in original_layout(pipe).items() if not name.startswith("first_stage_model.")}
    save_weights(weights, folder / "no_vae.safetensors")
    save_configs(pipe, folder / "configs")
    return folder


def other_vae(**config):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    return diffusers.AutoencoderKL(block_out_channels=(32,) * 4, **blocks, **config)


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def load(model, **options):
    return od.load_pipeline(model, bits=16, device="cpu", **options)


def with_early_names(vae):
    names = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    weights = vae.state_dict()
    for present, early in names.items():
        weights = {name.replace(present, early): x for name, x in weights.items()}
    return weights


@pytest.mark.parametrize(
    "layout",
    [
        lambda vae: vae_weights(vae) | {"loss.logvar": torch.zeros(()), "model_ema.decay": torch.zeros(())},
        lambda vae: prefixed("first_stage_model.", vae_weights(vae)),
        lambda vae: vae.state_dict(),
        with_early_names,
    ],
    ids=["original", "in a checkpoint", "diffusers", "early diffusers"],
)
def test_a_vae_file_takes_the_models_scaling_factor(files, tmp_path, layout):
    vae = other_vae()
    loaded = load(files / "model", vae=save_weights(layout(vae), tmp_path / "vae.safetensors")).vae
    assert_same_weights(loaded, vae)
    assert (loaded.config.scaling_factor, loaded.config.norm_num_groups) == (0.3, 32)


def test_a_checkpoint_without_a_vae_needs_one(files, tmp_path, caplog):
    model = {"model": files / "no_vae.safetensors", "config": files / "configs"}
    with pytest.raises(od.OneDiffError, match=r"holds no VAE.*--vae"):
        load(**model)
    vae = other_vae()
    assert load(**model, vae=vae).vae is vae
    vae.save_pretrained(tmp_path)
    assert_same_weights(load(**model, vae=tmp_path).vae, vae)
    assert "made for another family" in caplog.text
    assert load(**model, vae=files / "model").vae.config.scaling_factor == 0.3


def test_what_is_no_vae_for_the_model(files, tmp_path):
    flux = other_vae(latent_channels=16, use_quant_conv=False, use_post_quant_conv=False)
    for source, cause in {
        save_weights(vae_weights(flux), tmp_path / "ae.safetensors"): "16 latent channels, but the model needs 4",
        files / "model" / "unet": "not a VAE: its config.json names the class UNet2DConditionModel",
        tmp_path / "missing.safetensors": "There is no VAE at",
    }.items():
        with pytest.raises(od.OneDiffError, match=cause):
            load(files / "model", vae=source)


@pytest.mark.parametrize("xl", [False, True])
@pytest.mark.parametrize("layout", ["folder", "diffusers", "original", "prefixed"])
def test_a_controlnet(tmp_path, device, layout, xl):
    unet = models.unet(**models.XL if xl else {})
    net = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4, 8, 12, 16))
    net.load_state_dict({name: torch.randn_like(x) for name, x in net.state_dict().items()})
    if layout == "folder":
        net.save_pretrained(tmp_path)
        source = tmp_path
    else:
        weights = net.state_dict() if layout == "diffusers" else unet_weights(net)
        prefix = "control_model." if layout == "prefixed" else ""
        source = save_weights(prefixed(prefix, weights), tmp_path / "net.safetensors")
    loaded = load_controlnet(source, torch.float16, device, unet)
    assert_same_weights(loaded, net.to(device, torch.float16))
    assert (loaded.config.attention_head_dim, loaded.config.norm_num_groups, loaded.training) == (2, 4, False)


def test_what_is_no_controlnet_for_the_model(files, tmp_path):
    weights = unet_weights(models.controlnet())
    lost = {name: x for name, x in weights.items() if name != "zero_convs.1.0.bias"}
    for tensors, unet, cause in [
        (weights, models.unet(**models.XL), "does not fit the model: its cross_attention_dim is 32, not 64"),
        (weights | {"difference": torch.zeros(1)}, None, "stored as a difference"),
        (weights | {"task_embedding": torch.zeros(1)}, None, "ControlNet Union"),
        (lost, models.unet(), "no weights for controlnet.controlnet_down_blocks.1.bias"),
        (models.unet().state_dict(), None, "is not a ControlNet"),
    ]:
        with pytest.raises(od.OneDiffError, match=cause):
            load_controlnet(save_weights(tensors, tmp_path / "net.safetensors"), torch.float32, "cpu", unet)
