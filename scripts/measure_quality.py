"""Measure how close a model's 8-bit images are to its float ones, on seeds and prompts that calibration did not see.

It prints the tables of docs/quantization.md. A DDPM runs under DDIM, which forgives less than its own scheduler.
"""

import argparse
import copy
import itertools
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import diffusers
import torch
from diffusers import DiffusionPipeline
from diffusers.models.attention import BasicTransformerBlock
from PIL.Image import Image
from torch import nn

import onediff_sd as od
from onediff_sd.quant.calibration.data_free import plan_without_calibration
from onediff_sd.quant.calibration.metrics import Pair, generate
from onediff_sd.quant.calibration.prompts import CHECK_PROMPTS, DEMO_PROMPTS, SHIPPED_PROMPTS, read_prompts
from onediff_sd.quant.calibration.runs import STEPS, accepts, calls_for, twin_of
from onediff_sd.quant.layers import quantized_copy

RECIPES = {
    "int8": "the default calibration",
    "few": "calibrated on four prompts, or eight samples",
    "data-free": "smoothed from the weights alone",
    "unsmoothed": "dynamic quantization without SmoothQuant",
    "fp8": "the default calibration in FP8",
}
SEED = 1
OUTLIER = 100  # times the other channels, as in Stable Diffusion


@dataclass(frozen=True)
class Work:
    pipe: DiffusionPipeline
    arguments: dict[str, Any] = field(default_factory=dict)  # to add to each call
    is_new_model: bool = False  # so it gets calibrations of its own


class Calibrations:
    """Those of one pipeline, each made when it is first needed."""

    def __init__(self, pipe: DiffusionPipeline, model: str, file: str | None = None) -> None:
        self._pipe = pipe
        self._prompts = read_prompts(DEMO_PROMPTS if model == "demo" else SHIPPED_PROMPTS)
        self._made: dict[str, od.Calibration] = {"int8": od.Calibration.load(file)} if file else {}

    def get(self, recipe: str) -> od.Calibration:
        if recipe not in self._made:
            self._made[recipe] = self._make(recipe)
        return self._made[recipe]

    def _make(self, recipe: str) -> od.Calibration:
        pipe = self._pipe
        takes_prompts = accepts(pipe, "prompt")
        few = {"prompt": self._prompts[:4]} if takes_prompts else {"batch_size": 8}
        match recipe:
            case "int8":
                return od.calibrate(pipe, prompt=self._prompts) if takes_prompts else od.calibrate(pipe)
            case "few":
                return od.calibrate(pipe, **few)
            case "data-free":
                first_steps = calls_for(pipe, few | {"num_inference_steps": 2})[0]
                return plan_without_calibration(pipe.unet, lambda: twin_of(pipe)(**first_steps))
            case "unsmoothed":
                return self.get("int8").without_input_ranges()
        return self.get("int8")


def resized(pipe: DiffusionPipeline, height: float, width: float) -> Work:
    side = pipe.unet.config.sample_size * pipe.vae_scale_factor
    return Work(pipe, {"height": int(side * height), "width": int(side * width)})


def img2img(pipe: DiffusionPipeline) -> Work:
    return Work(diffusers.AutoPipelineForImage2Image.from_pipe(pipe), {"image": an_image(pipe), "strength": 0.75})


def lora(pipe: DiffusionPipeline, share: float) -> Work:
    """Of rank 4, changing each attention projection and resnet convolution by that share of its norm."""
    from peft import LoraConfig  # an extra

    unet = copy.deepcopy(pipe.unet)
    targets = ["to_q", "to_k", "to_v", "to_out.0", "conv1", "conv2"]
    unet.add_adapter(LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    for layer in unet.modules():
        if hasattr(layer, "lora_B"):
            size = layer.get_delta_weight("default").norm() / layer.weight.norm()
            layer.lora_B["default"].weight.mul_(share / size)
    return Work(twin_of(pipe, unet))


def controlnet(pipe: DiffusionPipeline) -> Work:
    """A copy of the UNet's encoder, with random weights where a new ControlNet has zeros."""
    net = diffusers.ControlNetModel.from_unet(pipe.unet).to(pipe.device, pipe.dtype).eval()
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d) and not layer.weight.any():
            layer.reset_parameters()
    controlled = diffusers.AutoPipelineForText2Image.from_pipe(pipe, controlnet=net)
    return Work(controlled, {"image": an_image(pipe), "controlnet_conditioning_scale": 0.25})


def fine_tune(pipe: DiffusionPipeline) -> Work:
    """Every parameter is off by a tenth, at random."""
    unet = copy.deepcopy(pipe.unet)
    for parameter in unet.parameters():
        parameter.mul_(1 + 0.1 * torch.randn_like(parameter))
    return Work(twin_of(pipe, unet))


def outliers(pipe: DiffusionPipeline) -> Work:
    """Two channels after each LayerNorm and GEGLU grow, and the weights that read them shrink to match."""
    unet = copy.deepcopy(pipe.unet)
    for block in unet.modules():
        if isinstance(block, BasicTransformerBlock):
            geglu, _, last = block.ff.net
            for writer, readers in [
                (block.norm1, [block.attn1.to_q, block.attn1.to_k, block.attn1.to_v]),
                (block.norm2, [block.attn2.to_q]),
                (block.norm3, [geglu.proj]),
                (geglu.proj, [last]),  # its first half is the one that the gate multiplies
            ]:
                writer.weight[:2] *= OUTLIER
                writer.bias[:2] *= OUTLIER
                for reader in readers:
                    reader.weight[:, :2] /= OUTLIER
    return Work(twin_of(pipe, unet), is_new_model=True)


WORK: dict[str, Callable[[DiffusionPipeline], Work]] = {
    "plain": Work,
    "outliers": outliers,
    "lora": lambda pipe: lora(pipe, 0.1),
    "strong-lora": lambda pipe: lora(pipe, 0.3),
    "four-steps": lambda pipe: Work(pipe, {"num_inference_steps": 4}),
    "size": lambda pipe: resized(pipe, 0.75, 1.25),
    "twice-the-size": lambda pipe: resized(pipe, 2, 2),
    "guidance": lambda pipe: Work(pipe, {"guidance_scale": 12}),
    "img2img": img2img,
    "controlnet": controlnet,
    "fine-tune": fine_tune,
}


def an_image(pipe: DiffusionPipeline) -> Image:
    return pipe("a purple star on sand", num_inference_steps=STEPS).images[0]


def unseen_prompts(model: str) -> list[str]:
    if model != "demo":
        return read_prompts(CHECK_PROMPTS)
    seen = read_prompts(DEMO_PROMPTS)
    choices = [sorted(set(words)) for words in zip(*map(str.split, seen))]
    prompts = [prompt for prompt in map(" ".join, itertools.product(*choices)) if prompt not in seen]
    return random.Random(SEED).sample(prompts, len(prompts))


def batches(pipe: DiffusionPipeline, args: argparse.Namespace) -> list[dict[str, Any]]:
    sizes = [min(args.batch, args.images - done) for done in range(0, args.images, args.batch)]
    if not accepts(pipe, "prompt"):
        return [{"batch_size": size} for size in sizes]
    prompts = itertools.cycle(unseen_prompts(args.model))
    return [{"prompt": list(itertools.islice(prompts, size))} for size in sizes]


def print_rows(name: str, work: Work, calibrations: Calibrations, args: argparse.Namespace) -> None:
    pipe = work.pipe
    calls = [{"num_inference_steps": STEPS} | batch | work.arguments for batch in batches(pipe, args)]
    expected = generate(twin_of(pipe), calls, args.seed, "float")
    first_psnrs: list[float] = []
    for recipe in args.recipes:
        calibration = calibrations.get(recipe)
        unet = quantized_copy(pipe.unet, calibration, "fp8" if recipe == "fp8" else "int8")
        actual = generate(twin_of(pipe, od.oneflow_compile(unet) if args.compile else unet), calls, args.seed, recipe)
        pairs = [Pair.of("", before, after) for (_, before), (_, after) in zip(expected, actual)]
        psnrs = [pair.psnr for pair in pairs]
        cells = [
            name,
            recipe,
            f"{weight_share(pipe.unet, calibration):.0%}",
            mean(psnrs),
            f"{min(psnrs):.1f}",
            f"{statistics.fmean(pair.ssim for pair in pairs):.4f}",
            mean([own - other for own, other in zip(psnrs, first_psnrs)]) if first_psnrs else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        first_psnrs = first_psnrs or psnrs


def weight_share(unet: diffusers.ModelMixin, calibration: od.Calibration) -> float:
    return sum(unet.get_submodule(name).weight.numel() for name in calibration.layers) / unet.num_parameters()


def mean(values: list[float]) -> str:
    """With its standard error."""
    return f"{statistics.fmean(values):.1f} ± {statistics.pstdev(values) / len(values) ** 0.5:.1f}"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="demo, a folder or a hub id; its denoiser must be a UNet")
    add("--calibration", help="a file for int8, fp8 and unsmoothed; by default the model is calibrated anew")
    recipes = "; ".join(f"{name}: {meaning}" for name, meaning in RECIPES.items())
    add("--recipes", nargs="+", choices=RECIPES, default=["int8", "few"], help=recipes)
    add(
        "--work",
        nargs="+",
        choices=WORK,
        default=["plain"],
        help="most need an SD or SDXL pipeline",
    )
    add("--images", type=int, default=48)
    add("--batch", type=int, default=48)
    add("--seed", type=int, default=SEED, help="of the images and the random weights; calibration uses 0")
    add("--compile", action="store_true", help="the 8-bit UNet")
    add("--device", help="default: cuda in float16 if there is one, else cpu in float32")
    args = parser.parse_args()

    pipe = od.load_pipeline(args.model, bits=16, device=args.device)
    if isinstance(pipe, diffusers.DDPMPipeline):
        pipe = diffusers.DDIMPipeline(pipe.unet, pipe.scheduler)
    shared = Calibrations(pipe, args.model, args.calibration)
    print(f"{args.model}: {args.images} images against {pipe.dtype} on {pipe.device}\n")
    print("| Work | Recipe | At 8 bits | Mean PSNR, dB | Worst | Mean SSIM | Above the first recipe |")
    print("|---|---|---|---|---|---|---|")
    for name in args.work:
        torch.manual_seed(args.seed)
        work = WORK[name](pipe)
        print_rows(name, work, Calibrations(work.pipe, args.model) if work.is_new_model else shared, args)


if __name__ == "__main__":
    main()
