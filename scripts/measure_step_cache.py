"""Measure how close cached images are to uncached ones, beside plain steps of the same cost.

It prints the quality table of the manual's page on step caching. A DDPM runs under DDIM.
"""

import argparse
import itertools
import random
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
from diffusers import DiffusionPipeline
from torch import Tensor

import onediff_sd as od
from onediff_sd.compiler.step_forecast import POLICY, Policy
from onediff_sd.compiler.step_schedule import full_step_count, steps_of_the_same_cost
from onediff_sd.generation.schedulers import SCHEDULERS, scheduler_for
from onediff_sd.pipeline.step_cache import enable_with_policy
from onediff_sd.quant.calibration.prompts import CHECK_PROMPTS, DEMO_PROMPTS, read_prompts
from onediff_sd.quant.calibration.runs import accepts

SEED = 7  # the default policy was chosen on other seeds


@dataclass(frozen=True)
class Subject:
    pipe: DiffusionPipeline
    arguments: dict[str, Any]  # of the one call that makes all images
    seed: int

    def generate(self, steps: int, interval: int = 1, policy: Policy = POLICY) -> Tensor:
        """[images, height, width, 3], from 0 to 1."""
        enable_with_policy(self.pipe, interval, policy)
        if interval == 1:
            od.disable_step_cache(self.pipe)
        generator = torch.Generator().manual_seed(self.seed)
        output = self.pipe(**self.arguments, num_inference_steps=steps, generator=generator, output_type="np")
        return torch.from_numpy(output.images).float()


def load(model: str, bits: int, images: int, seed: int, device: str | None = None) -> Subject:
    pipe = od.load_pipeline(model, bits=bits, device=device)
    if isinstance(pipe, diffusers.DDPMPipeline):
        pipe = diffusers.DDIMPipeline(pipe.unet, pipe.scheduler)
    pipe.set_progress_bar_config(disable=True)
    od.compile_pipe(pipe, ignores=["vae", "text_encoder", "text_encoder_2"])
    arguments = {"prompt": prompts(model, images, seed)} if accepts(pipe, "prompt") else {"batch_size": images}
    return Subject(pipe, arguments, seed)


def prompts(model: str, count: int, seed: int) -> list[str]:
    if model != "demo":
        return list(itertools.islice(itertools.cycle(read_prompts(CHECK_PROMPTS)), count))
    choices = [sorted(set(words)) for words in zip(*map(str.split, read_prompts(DEMO_PROMPTS)))]
    every = [" ".join(words) for words in itertools.product(*choices)]
    shuffled = random.Random(seed).sample(every, len(every))
    return list(itertools.islice(itertools.cycle(shuffled), count))


def psnrs(actual: Tensor, expected: Tensor) -> Tensor:
    return -10 * (actual - expected).square().flatten(1).mean(1).log10()


def mean(values: Tensor) -> str:
    """With its standard error."""
    return f"{values.mean():.1f} ± {values.std() / len(values) ** 0.5:.1f}"


def policy(text: str) -> Policy:
    knee, power, moves, ridge, corrected = text.split(",")
    return Policy(float(knee), float(power), int(moves), float(ridge), int(corrected))


def print_rows(subject: Subject, steps: int, intervals: list[int], policies: list[Policy]) -> None:
    expected = subject.generate(steps)
    for interval in intervals:
        fewer = steps_of_the_same_cost(steps, interval)
        plain = psnrs(subject.generate(fewer), expected)
        for candidate in policies:
            cached = psnrs(subject.generate(steps, interval, candidate), expected)
            name = "default" if candidate == POLICY else ",".join(map(str, vars(candidate).values()))
            full = full_step_count(steps, interval)
            cells = [steps, interval, name, full, mean(cached), f"{cached.min():.1f}"]
            cells += [fewer, mean(plain), mean(cached - plain)]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="demo, a folder or a hub id")
    add("--steps", type=int, nargs="+", default=[30])
    add("--intervals", type=int, nargs="+", default=[2, 3])
    add("--policies", type=policy, nargs="+", default=[POLICY], metavar="KNEE,POWER,MOVES,RIDGE,CORRECTED")
    add("--scheduler", choices=SCHEDULERS, help="default: the model's own")
    add("--bits", type=int, choices=(8, 16), default=16)
    add("--images", type=int, default=384, help="all in one batch")
    add("--seed", type=int, default=SEED)
    add("--device", help="default: cuda in float16 if there is one, else cpu in float32")
    args = parser.parse_args()

    subject = load(args.model, args.bits, args.images, args.seed, args.device)
    pipe = subject.pipe
    if args.scheduler:
        pipe.scheduler = scheduler_for(pipe.scheduler, args.scheduler, max(args.steps), None)
    print(f"{args.model}: {args.images} images, {args.bits} bits, {type(pipe.scheduler).__name__}, {pipe.device}\n")
    print("| Steps | Interval | Policy | Full steps | PSNR, dB | Worst | Plain steps | Their PSNR | Gain |")
    print("|---|---|---|---|---|---|---|---|---|")
    for steps in args.steps:
        print_rows(subject, steps, args.intervals, args.policies)


if __name__ == "__main__":
    main()
