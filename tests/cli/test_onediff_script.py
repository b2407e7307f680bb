"""A script that takes the steps of OneDiff's Enterprise examples needs only its imports changed."""

import numpy as np
import torch
from diffusers import StableDiffusionPipeline

from onediff_sd import (
    OneflowCompileOptions,
    enable_load_quantized_model,
    oneflow_compile,
    replace_sub_module_with_quantizable_module,
)
from tests.cli.common import assert_red_shape_on_snow
from tests.models import DEMO


def script(device, load):
    enable_load_quantized_model()
    table = {}
    for line in (DEMO / "calibrate_info.txt").read_text().splitlines():
        columns = line.split(" ")
        table[columns[0]] = [float(columns[1]), int(columns[2]), [float(scale) for scale in columns[3].split(",")]]

    dtype = torch.float16 if device.type == "cuda" else torch.float32
    pipe = StableDiffusionPipeline.from_pretrained(str(DEMO), torch_dtype=dtype, safety_checker=None)
    pipe.to(device)
    for name, info in table.items():
        replace_sub_module_with_quantizable_module(pipe.unet, name, info, False, False, 8)

    options = OneflowCompileOptions()
    options.use_graph = True
    pipe.text_encoder = oneflow_compile(pipe.text_encoder, options=options)
    pipe.unet = oneflow_compile(pipe.unet, options=options)
    pipe.vae.decoder = oneflow_compile(pipe.vae.decoder, options=options)
    if load:
        pipe.unet.load_graph("base_unet_compiled", run_warmup=True)
        pipe.vae.decoder.load_graph("base_vae_compiled", run_warmup=True)

    torch.manual_seed(1)
    image = pipe("a red star on snow", height=128, width=128, num_inference_steps=12).images[0]
    if not load:
        pipe.unet.save_graph("base_unet_compiled")
        pipe.vae.decoder.save_graph("base_vae_compiled")
    return np.asarray(image).astype(int)


def test_it_generates_the_prompt_and_the_same_again_from_its_graphs(device):
    first = script(device, load=False)
    assert_red_shape_on_snow(first)
    assert np.array_equal(script(device, load=True), first)
