"""The demo model as one checkpoint in the original layout, through diffusers' real converter."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from diffusers.loaders.single_file_utils import fetch_diffusers_config
from safetensors.torch import save_file

import onediff_sd as od
from onediff_sd.pipeline.models import DEMO, OWN_CALIBRATION
from tests.cli.common import assert_red_shape_on_snow, pixels

GENERATE = ("generate", "--prompt", "a red star on snow", "--steps", 8, "--warmup", 0, "--compile", "false")
# Patterns and their replacements, in order. The demo's UNet has one layer to a block, and its VAE four blocks.
UNET_NAMES = {
    r"(resnets\.\d)\.norm1": r"\1.in_layers.0",
    r"(resnets\.\d)\.conv1": r"\1.in_layers.2",
    r"(resnets\.\d)\.norm2": r"\1.out_layers.0",
    r"(resnets\.\d)\.conv2": r"\1.out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    r"down_blocks\.(\d)\.resnets\.0": lambda m: f"input_blocks.{2 * int(m[1]) + 1}.0",
    r"down_blocks\.(\d)\.attentions\.0": lambda m: f"input_blocks.{2 * int(m[1]) + 1}.1",
    r"down_blocks\.(\d)\.downsamplers\.0\.conv": lambda m: f"input_blocks.{2 * int(m[1]) + 2}.0.op",
    r"mid_block\.resnets\.(\d)": lambda m: f"middle_block.{2 * int(m[1])}",
    r"mid_block\.attentions\.0": "middle_block.1",
    r"up_blocks\.(\d)\.resnets\.(\d)": lambda m: f"output_blocks.{2 * int(m[1]) + int(m[2])}.0",
    r"up_blocks\.(\d)\.attentions\.(\d)": lambda m: f"output_blocks.{2 * int(m[1]) + int(m[2])}.1",
    r"up_blocks\.(\d)\.upsamplers\.0": lambda m: f"output_blocks.{2 * int(m[1]) + 1}.2",
}
VAE_NAMES = {
    "conv_shortcut": "nin_shortcut",
    "conv_norm_out": "norm_out",
    "group_norm": "norm",
    "to_out.0": "proj_out",
    "to_([qkv])": r"\1",
    r"down_blocks\.(\d)\.resnets": r"down.\1.block",
    r"down_blocks\.(\d)\.downsamplers\.0": r"down.\1.downsample",
    r"mid_block\.resnets\.(\d)": lambda m: f"mid.block_{int(m[1]) + 1}",
    r"mid_block\.attentions\.0": "mid.attn_1",
    r"up_blocks\.(\d)\.resnets": lambda m: f"up.{3 - int(m[1])}.block",
    r"up_blocks\.(\d)\.upsamplers\.0": lambda m: f"up.{3 - int(m[1])}.upsample",
}


def renamed(module, prefix, names):
    weights = {}
    for name, weight in module.state_dict().items():
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        weights[prefix + name] = weight[..., None, None] if ".attn_1." in name and weight.ndim == 2 else weight
    return weights


def original_layout(pipe):
    return (
        renamed(pipe.unet, "model.diffusion_model.", UNET_NAMES)
        | renamed(pipe.vae, "first_stage_model.", VAE_NAMES)
        | renamed(pipe.text_encoder, "cond_stage_model.transformer.text_model.", {r"^text_model\.": ""})
    )


@pytest.fixture
def demo(in_an_empty_folder):
    """Writes `one.safetensors`. diffusers takes its configs from the hub, or from a folder of the repository's name."""
    pipe = od.load_pipeline("demo", bits=16, device="cpu")
    save_file(weights := original_layout(pipe), "one.safetensors")
    configs = fetch_diffusers_config(weights)["pretrained_model_name_or_path"]
    shutil.copytree(DEMO, configs, ignore=shutil.ignore_patterns("*.safetensors", OWN_CALIBRATION))
    return pipe


@pytest.fixture
def offline(demo, monkeypatch, tmp_path):
    """The configs are in the folder `configs`, and nowhere else."""
    next(Path().glob("*/*/model_index.json")).parent.rename("configs")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_weight_arrives(demo, dtype):
    loaded = od.load_pipeline("one.safetensors", bits=16, device="cpu", dtype=dtype)
    assert type(loaded) is type(demo)
    for part in ("unet", "vae", "text_encoder"):
        expected = getattr(demo, part).to(dtype).state_dict()
        torch.testing.assert_close(getattr(loaded, part).state_dict(), expected, rtol=0, atol=0)


def test_it_generates_the_folders_image_at_8_bits(demo, command):
    for model, image in (("demo", "folder.png"), ("one.safetensors", "file.png")):
        done = command(*GENERATE, "--model", model, "--calibration", DEMO / OWN_CALIBRATION, "--saved_image", image)
        assert done.returncode == 0, done.stderr
    assert_red_shape_on_snow(pixels("file.png"))
    assert (pixels("file.png") == pixels("folder.png")).all()


def test_offline_it_is_quantized_and_generated_with_a_config(offline, command):
    model = ("--model", "one.safetensors", "--config", "configs")
    Path("prompts.txt").write_text("a red star on snow")
    prompts = ("--prompts", "prompts.txt")
    for job in (
        ("quantize", *prompts, "--check_prompts", "prompts.txt", "--steps", 4, "--min_psnr", 10),
        (*GENERATE, "--saved_image", "a.png"),
        ("batch", *prompts, "--steps", 8, "--compile", "false", "--output", "batch"),
    ):
        done = command(*job, *model)
        assert done.returncode == 0, done.stderr
    assert_red_shape_on_snow(pixels("a.png"))
    assert (pixels("a.png") == pixels(next(Path("batch").rglob("*.png")))).all()


def test_a_batch_knows_its_config_by_its_contents(offline, command):
    Path("prompts.txt").write_text("a red star on snow")
    job = ("batch", "--model", "one.safetensors", "--bits", 16, "--prompts", "prompts.txt", "--output", "batch")
    job += ("--steps", 1, "--compile", "false")
    assert command(*job, "--config", "configs").returncode == 0
    shutil.copytree("configs", "copy")
    scheduler = Path("configs/scheduler/scheduler_config.json")
    scheduler.write_text(scheduler.read_text().replace("epsilon", "v_prediction"))
    assert "another config" in command(*job, "--config", "configs").stderr
    assert "1 already there" in command(*job, "--config", "copy").stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "could not be fetched from the hub. Name a diffusers folder of the same architecture with --config"),
        (["--config", "./nowhere"], "./nowhere is not a diffusers folder"),
        (["--config", "configs/unet"], "configs/unet is not a diffusers folder"),
        (["--config", "configs", "--model", "demo"], "demo has its own configs"),
    ],
)
def test_a_missing_or_needless_config(offline, command, flags, cause):
    done = command(*GENERATE, "--model", "one.safetensors", "--bits", 16, "--saved_image", "a.png", *flags)
    assert done.returncode == 1
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("markers", "kind"), [((), "PNDM"), (("v_pred",), "PNDM"), (("v_pred", "ztsnr"), "EulerDiscrete")]
)
def test_markers_set_the_scheduler(demo, markers, kind):
    index = next(Path().glob("*/*/model_index.json"))
    index.write_text(index.read_text().replace("EulerDiscreteScheduler", "PNDMScheduler"))  # as SD 1.5 has
    save_file(original_layout(demo) | {name: torch.tensor([]) for name in markers}, "one.safetensors")
    scheduler = od.load_pipeline("one.safetensors", bits=16, device="cpu").scheduler
    assert type(scheduler).__name__ == f"{kind}Scheduler"
    assert scheduler.config.prediction_type == ("v_prediction" if markers else "epsilon")
    assert (scheduler.alphas_cumprod[-1] < 1e-6) == ("ztsnr" in markers)


@pytest.mark.parametrize("lost", ["middle_block.1.proj_in.bias", "decoder.up.1.block.0.conv1.weight", "0.mlp.fc1.bias"])
def test_a_missing_tensor_is_an_error(demo, lost):
    save_file({name: x for name, x in original_layout(demo).items() if not name.endswith(lost)}, "one.safetensors")
    with pytest.raises(od.OneDiffError, match=r"one\.safetensors is incomplete"):
        od.load_pipeline("one.safetensors", bits=16, device="cpu")
