"""What a server does between pictures: another LoRA, another size, and a long life."""

import gc
import itertools
from collections.abc import Callable
from typing import Any

import torch

from onediff_sd.bench.architectures import step_arguments
from onediff_sd.bench.timing import milliseconds, seconds

RANK = 32
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
SIDES = (1, 7 / 8, 3 / 4, 5 / 8, 1 / 2)  # of the native one


def figures(make_pipeline: Callable[[], Any], steps: int) -> dict[str, float]:
    """Memory is what PyTorch has reserved on the GPU."""
    at_first = _reserved_mb()
    pipe = make_pipeline()
    result = _sizes(pipe.unet) | _loras(pipe.unet, steps)
    result["captures"] = len(pipe.unet.graph_stats().captures)
    del pipe
    gc.collect()
    torch.cuda.empty_cache()
    return result | {"left_after_del_mb": _reserved_mb() - at_first}


def _sizes(unet: Any) -> dict[str, float]:
    calls = [step_arguments(unet, 2, 0, side=int(unet.config.sample_size * side)) for side in SIDES]
    firsts = [seconds(unet.device, lambda: unet(**arguments)) for arguments in calls]  # noqa: B023
    result, rotation = {"new_size_s": max(firsts[1:])}, itertools.cycle(calls)
    for name, times in (("after_100_steps_mb", 100), ("after_1000_steps_mb", 900)):
        seconds(unet.device, lambda: unet(**next(rotation)), times)
        result[name] = _reserved_mb()
    return result


def _loras(unet: Any, steps: int) -> dict[str, float]:
    from peft import LoraConfig  # an extra

    arguments, names = step_arguments(unet, 2, 0), itertools.cycle("ab")

    def switch() -> None:
        unet.set_adapters([next(names)])
        unet(**arguments)

    plain = milliseconds(unet.device, lambda: unet(**arguments), steps)
    for name in "ab":
        unet.add_adapter(LoraConfig(r=RANK, target_modules=ATTENTION, init_lora_weights=False), name)
    with_lora = {"lora_switch_s": milliseconds(unet.device, switch, 1) / 1e3}
    return with_lora | {"lora_step_ratio": milliseconds(unet.device, lambda: unet(**arguments), steps) / plain}


def _reserved_mb() -> float:
    return torch.cuda.memory_reserved() / 2**20
