"""The device and the dtype that a model is loaded to."""

import torch

from onediff_sd.errors import OneDiffError
from onediff_sd.pipeline.models import INDEX, read_config

DTYPES = ("float16", "bfloat16", "float32")


def usable_device(device: torch.device | str | None) -> torch.device:
    """By default CUDA, else the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise OneDiffError(f"{device!r} is not a device. Choose cpu, cuda or cuda:N.") from None
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator and accelerator.type == chosen.type else 0
    if chosen.type != "cpu" and (chosen.index or 0) >= count:
        raise OneDiffError(f"There is no {chosen}: PyTorch sees {count} such devices. Choose another.")
    return chosen


def float_dtype(dtype: torch.dtype | str) -> torch.dtype:
    """diffusers would take float32 in place of anything that it does not know."""
    if isinstance(dtype, str) and dtype in DTYPES:
        return getattr(torch, dtype)
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise OneDiffError(f"{dtype!r} is not a float dtype. Choose from: {', '.join(DTYPES)}.")
    return dtype


def default_dtype(model: str, device: torch.device, **options: object) -> torch.dtype:
    """For a model that will run on `device`. Transformers such as Qwen-Image overflow float16."""
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if "transformer" in read_config(model, INDEX, **options) else torch.float16
