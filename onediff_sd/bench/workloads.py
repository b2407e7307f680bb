"""What a server does between images: another LoRA, another size, and a long life."""

import functools
import itertools

from diffusers import UNet2DConditionModel

from onediff_sd.bench.architectures import step_arguments
from onediff_sd.bench.memory import reserved_mb
from onediff_sd.bench.timing import milliseconds, seconds

RANK = 32
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
SIDES = (1, 7 / 8, 3 / 4, 5 / 8, 1 / 2)  # of the native one


def figures(unet: UNet2DConditionModel, steps: int) -> dict[str, float]:
    return _sizes(unet) | _loras(unet, steps) | {"captures": len(unet.graph_stats().captures)}


def _sizes(unet: UNet2DConditionModel) -> dict[str, float]:
    calls = [step_arguments(unet, 2, 0, side=int(unet.config.sample_size * side)) for side in SIDES]
    firsts = [seconds(unet.device, functools.partial(unet, **arguments)) for arguments in calls]
    result = {"new_size_s": max(firsts[1:])}
    rotation = itertools.cycle(calls)
    for name, times in (("after_100_steps_mb", 100), ("after_1000_steps_mb", 900)):
        seconds(unet.device, lambda: unet(**next(rotation)), times)
        result[name] = reserved_mb()
    return result


def _loras(unet: UNet2DConditionModel, steps: int) -> dict[str, float]:
    from peft import LoraConfig  # an extra

    arguments = step_arguments(unet, 2, 0)
    names = itertools.cycle("ab")

    def switch() -> None:
        unet.set_adapters([next(names)])
        unet(**arguments)

    plain = milliseconds(unet.device, lambda: unet(**arguments), steps)
    for name in "ab":
        unet.add_adapter(LoraConfig(r=RANK, target_modules=ATTENTION, init_lora_weights=False), name)
    switching = milliseconds(unet.device, switch, 1)
    adapted = milliseconds(unet.device, lambda: unet(**arguments), steps)
    unet.unload_lora()
    return {"lora_switch_s": switching / 1e3, "lora_step_ratio": adapted / plain}
