"""Measure how close a model's 8-bit images are to its float ones, on seeds and prompts that calibration did not see.

It prints the tables of docs/quantization.md. A model without a calibration file is calibrated first.
"""

import argparse
import copy
import itertools
import random
import statistics
from collections.abc import Callable
from typing import Any

import diffusers
import torch

import onediff_sd as od
from onediff_sd.pipeline import models
from onediff_sd.quant.calibration.metrics import Pair, generate
from onediff_sd.quant.calibration.prompts import CHECK_PROMPTS, DEMO_PROMPTS, read_prompts
from onediff_sd.quant.calibration.runs import STEPS, accepts, twin_of
from onediff_sd.quant.layers import quantized_copy

RECIPES = ("int8", "fp8", "run-time")  # the last is int8 with neither smoothing nor static ranges
SEED = 1

# A pipeline to generate with, and what to add to its call.
Work = tuple[Any, dict[str, Any]]


def other_size(pipe: Any) -> Work:
    side = pipe.unet.config.sample_size * pipe.vae_scale_factor
    return pipe, {"height": side * 3 // 4, "width": side * 5 // 4}


def img2img(pipe: Any) -> Work:
    return diffusers.AutoPipelineForImage2Image.from_pipe(pipe), {"image": an_image(pipe), "strength": 0.75}


def lora(pipe: Any) -> Work:
    """Of rank 4, changing each attention projection and resnet convolution by a tenth of its norm."""
    from peft import LoraConfig  # an extra

    unet, targets = copy.deepcopy(pipe.unet), ["to_q", "to_k", "to_v", "to_out.0", "conv1", "conv2"]
    unet.add_adapter(LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    for layer in unet.modules():
        if hasattr(layer, "lora_B"):
            size = layer.get_delta_weight("default").norm() / layer.weight.norm()
            layer.lora_B["default"].weight.mul_(0.1 / size)
    return twin_of(pipe, unet), {}


def controlnet(pipe: Any) -> Work:
    """A copy of the UNet's encoder, with random weights where a new ControlNet has zeros."""
    net = diffusers.ControlNetModel.from_unet(pipe.unet).to(pipe.device, pipe.dtype).eval()
    for layer in net.modules():
        if isinstance(layer, torch.nn.Conv2d) and not layer.weight.any():
            layer.reset_parameters()
    controlled = diffusers.AutoPipelineForText2Image.from_pipe(pipe, controlnet=net)
    return controlled, {"image": an_image(pipe), "controlnet_conditioning_scale": 0.25}


def fine_tune(pipe: Any) -> Work:
    """Every parameter is off by a tenth, at random."""
    unet = copy.deepcopy(pipe.unet)
    for parameter in unet.parameters():
        parameter.mul_(1 + 0.1 * torch.randn_like(parameter))
    return twin_of(pipe, unet), {}


WORK: dict[str, Callable[[Any], Work]] = {
    "plain": lambda pipe: (pipe, {}),
    "size": other_size,
    "guidance": lambda pipe: (pipe, {"guidance_scale": 12}),
    "img2img": img2img,
    "lora": lora,
    "controlnet": controlnet,
    "fine-tune": fine_tune,
}


def an_image(pipe: Any) -> Any:
    return pipe("a purple star on sand", num_inference_steps=STEPS).images[0]


def unseen_prompts(model: str) -> list[str]:
    if model != "demo":
        return read_prompts(CHECK_PROMPTS)
    seen = read_prompts(DEMO_PROMPTS)
    choices = [sorted(set(words)) for words in zip(*map(str.split, seen))]
    prompts = [prompt for prompt in map(" ".join, itertools.product(*choices)) if prompt not in seen]
    return random.Random(SEED).sample(prompts, len(prompts))


def batches(pipe: Any, args: argparse.Namespace) -> list[dict[str, Any]]:
    sizes = [min(args.batch, args.images - done) for done in range(0, args.images, args.batch)]
    if not accepts(pipe, "prompt"):
        return [{"batch_size": size} for size in sizes]
    prompts = itertools.cycle(unseen_prompts(args.model))
    return [{"prompt": list(itertools.islice(prompts, size))} for size in sizes]


def print_rows(work: str, pipe: Any, calibration: od.Calibration, args: argparse.Namespace) -> None:
    torch.manual_seed(args.seed)
    pipe, extra = WORK[work](pipe)
    calls = [batch | extra | {"num_inference_steps": STEPS} for batch in batches(pipe, args)]
    expected = generate(twin_of(pipe), calls, args.seed, "float")
    first: list[float] = []
    for recipe in args.recipes:
        choice = (calibration.without_input_ranges(), "int8") if recipe == "run-time" else (calibration, recipe)
        unet = quantized_copy(pipe.unet, *choice)
        actual = generate(twin_of(pipe, od.oneflow_compile(unet) if args.compile else unet), calls, args.seed, recipe)
        pairs = [Pair.of("", before, after) for (_, before), (_, after) in zip(expected, actual)]
        psnr, ssim = [pair.psnr for pair in pairs], statistics.fmean(pair.ssim for pair in pairs)
        gain = mean([own - other for own, other in zip(psnr, first)]) if first else ""
        print(f"| {work} | {recipe} | {mean(psnr)} | {min(psnr):.1f} | {ssim:.4f} | {gain} |", flush=True)
        first = first or psnr


def mean(values: list[float]) -> str:
    """With its standard error."""
    return f"{statistics.fmean(values):.1f} ± {statistics.pstdev(values) / len(values) ** 0.5:.1f}"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="demo, a folder or a hub id; its denoiser must be a UNet")
    add("--calibration", help="default: the model's own")
    add("--recipes", nargs="+", choices=RECIPES, default=RECIPES[:2])
    add("--work", nargs="+", choices=WORK, default=["plain"], help="all but plain need an SD or SDXL pipeline")
    add("--images", type=int, default=48)
    add("--batch", type=int, default=48)
    add("--seed", type=int, default=SEED, help="of the images and the random weights; calibration uses 0")
    add("--compile", action="store_true", help="the 8-bit UNet")
    add("--device", help="default: cuda in float16 if there is one, else cpu in float32")
    args = parser.parse_args()

    pipe = od.load_pipeline(args.model, bits=16, device=args.device)
    path = args.calibration or models.model_file(args.model, models.OWN_CALIBRATION)
    calibration = od.Calibration.load(path) if path else od.calibrate(pipe)
    share = (
        sum(pipe.unet.get_submodule(name).weight.numel() for name in calibration.layers) / pipe.unet.num_parameters()
    )
    print(f"{args.model}: {args.images} images against {pipe.dtype} on {pipe.device}, {share:.0%} at 8 bits\n")
    print("| Work | Recipe | Mean PSNR, dB | Worst | Mean SSIM | Above the first recipe |\n|---|---|---|---|---|---|")
    for work in args.work:
        print_rows(work, pipe, calibration, args)


if __name__ == "__main__":
    main()
