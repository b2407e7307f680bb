import json

import pytest
import torch

import onediff_sd as od
from tests import models
from tests.quant.common import CONV, int8_layers

QUICK = {"prompt": "a star", "check_prompts": ["a ring"], "num_inference_steps": 1, "height": 32, "width": 32}


def test_it_quantizes_a_compiled_pipeline_as_onediffs_scripts_do(caplog):
    def latents(pipe):
        size = {"height": 32, "width": 32, "output_type": "latent"}
        return pipe("a moon", num_inference_steps=1, generator=torch.manual_seed(5), **size).images

    pipe = od.compile_pipe(models.sd_pipeline(), ignores=["text_encoder", "vae"])
    assert od.quantize_pipe(pipe, ignores=[], quant_type="int8_dynamic", **QUICK) is pipe
    assert CONV in int8_layers(pipe.unet)
    assert "uncompiled" not in caplog.text
    assert 0 < models.relative_error(latents(pipe), latents(models.sd_pipeline())) < 0.05


def test_a_config_keeps_its_worst_layers_in_float(tmp_path):
    path = tmp_path / "layers.json"
    path.write_text(json.dumps({"mid_block.resnets.1.conv2": {"ssim": 0.5}, CONV: {"ssim": 0.9}}))
    pipe = od.quantize_pipe(models.sd_pipeline(), path, 50, **QUICK)
    assert list(int8_layers(pipe.unet)) == [CONV]


def test_what_leaves_the_pipeline_in_float(tmp_path):
    pipe = models.sd_pipeline()
    od.quantize_pipe(pipe, ignores=["unet"])
    with pytest.raises(od.OneDiffError, match="Choose int8_dynamic"):
        od.quantize_pipe(pipe, quant_type="int4_weightonly")
    (tmp_path / "list.json").write_text("[]")
    with pytest.raises(od.CalibrationError, match="Cannot read"):
        od.quantize_pipe(pipe, tmp_path / "list.json")
    assert not int8_layers(pipe.unet)
