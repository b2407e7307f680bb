"""One module of a packed model: its config, and a file with its weights as they run."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

import accelerate
import diffusers
import torch
import transformers
from diffusers import ModelMixin
from diffusers.models.modeling_utils import no_init_weights
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import CLIPTextConfig, PreTrainedModel, initialization

from onediff_sd.errors import OneDiffError
from onediff_sd.kernels.int8 import Int8Weight
from onediff_sd.pipeline.models import model_file
from onediff_sd.pipeline.tensor_files import read_tensors
from onediff_sd.quant.derived_layers import keep_8_bits_when_fused
from onediff_sd.quant.layers import FORMATS
from onediff_sd.quant.selection import layers_of
from onediff_sd.quant.weights.rounding import laid_out
from onediff_sd.quant.weights.tensor import QuantizedWeight, install, ordinary_tensors

FIELDS = ("values", "scale", "gain")  # of an `Int8Weight`, each stored as a tensor
CPU = torch.device("cpu")
REPACK = "Pack the float model again."


def weights_name(subfolder: str, format: str) -> str:
    """A variant of its own, so that plain `from_pretrained` fails instead of generating noise."""
    return Path(subfolder, f"diffusion_pytorch_model.{format}.safetensors").as_posix()


def packed_format(names: Collection[str], subfolder: str) -> str | None:
    """None unless the only weights in this folder are packed ones. `names` are a model's files."""
    prefix = Path(subfolder, "diffusion_pytorch_model").as_posix()
    weights = [name for name in names if name.startswith(prefix)]
    return next((format for format in FORMATS if weights == [weights_name(subfolder, format)]), None)


def format_held(module: nn.Module) -> str | None:
    """None for a module that has no 8-bit layer."""
    held = {weight.int8.values.dtype for weight in module.parameters() if isinstance(weight, QuantizedWeight)}
    return next((format for format, dtype in FORMATS.items() if dtype in held), None)


def write_part(module: ModelMixin, folder: Path, format: str) -> None:
    floats: dict[str, Tensor] = {}
    rounded: dict[str, Tensor] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if isinstance(tensor, QuantizedWeight):
            rounded |= {f"{name}.{field}": getattr(tensor.int8, field) for field in FIELDS}
        else:
            floats[name] = tensor.detach()
    module.save_config(folder)
    tensors = in_source_type(floats) | rounded
    save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, folder / weights_name("", format))


def in_source_type(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Back in 16 bits, if they were only widened as they were loaded. No value changes."""
    widened = [tensor for tensor in tensors.values() if tensor.dtype == torch.float32]
    if widened:
        largest = max(widened, key=Tensor.numel)
        for dtype in (torch.bfloat16, torch.float16):
            if _fits(largest, dtype):
                return {name: x.to(dtype) if _fits(x, dtype) else x for name, x in tensors.items()}
    return dict(tensors)


def _fits(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype == torch.float32 and torch.equal(tensor.to(dtype).float(), tensor)


@ordinary_tensors()
def read_part(
    model: str,
    subfolder: str,
    format: str,
    dtype: torch.dtype,
    *,
    device: torch.device = CPU,
    dynamic_layers: Collection[str] | None = None,
    **options: object,
) -> ModelMixin:
    """The floats of its 8-bit weights never exist. None in `dynamic_layers` stands for all."""
    config_name = Path(subfolder, "config.json").as_posix()
    config = model_file(model, config_name, **options)
    weights = model_file(model, weights_name(subfolder, format), **options)
    if config is None or weights is None:
        raise OneDiffError(f"{model} lacks {config_name} or {weights_name(subfolder, format)}. {REPACK}")
    try:
        settings = json.loads(config.read_bytes())
        stored = read_tensors(weights, device)
        with accelerate.init_empty_weights(include_buffers=False), no_init_weights():
            module = getattr(diffusers, settings["_class_name"]).from_config(settings)
        layers = {name: layer for name, layer in layers_of(module).items() if f"{name}.weight.values" in stored}
        rounded = {}
        for name in layers:
            was_static = dynamic_layers is not None and name not in dynamic_layers
            rounded[name] = QuantizedWeight.holding(_pop_weight(stored, name, format, was_static), dtype)
        state = {name: _cast(module, name, tensor, dtype) for name, tensor in stored.items()}
        state |= {f"{name}.weight": weight for name, weight in rounded.items()}
        module.load_state_dict(state, assign=True)
    except (AttributeError, KeyError, OSError, RuntimeError, SafetensorError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise OneDiffError(f"Cannot load the packed {subfolder or 'part'} of {model}: {str(error)[:300]}") from error
    for name, layer in layers.items():
        install(layer, rounded[name])
    keep_8_bits_when_fused(module)
    return module.eval()


@ordinary_tensors()
def read_clip(weights: Path, class_name: str, dtype: torch.dtype, device: torch.device) -> PreTrainedModel | None:
    """A CLIP text encoder that is stored in `dtype`, several times as fast as by `from_pretrained` and `to`.

    None unless its weights and its config match exactly. `from_pretrained` then makes do, or says what is wrong.
    """
    try:
        stored = read_tensors(weights, device)
        config = CLIPTextConfig.from_json_file(weights.with_name("config.json"))
        config.dtype = dtype
        with accelerate.init_empty_weights(include_buffers=False), initialization.no_init_weights():
            module = getattr(transformers, class_name)(config)
        if not hasattr(module, "text_model"):  # most files still have this level, which the class has dropped
            stored = {name.removeprefix("text_model."): tensor for name, tensor in stored.items()}
        module.load_state_dict(stored, assign=True)
    except (OSError, RuntimeError, SafetensorError, StrictDataclassError, TypeError, ValueError):
        return None
    return module.eval()


@ordinary_tensors()
def to_floats(module: nn.Module) -> None:
    """Give each 8-bit layer the floats that its weight stands for."""
    for layer in layers_of(module).values():
        if isinstance(layer.weight, QuantizedWeight):
            floats = layer.weight.floats()
            layer.register_parameter("weight", None)  # or the floats would be quantized as they are assigned
            layer.weight = nn.Parameter(floats)


def _cast(module: ModelMixin, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As `from_pretrained` does, which keeps such parts as Wan's time embedding in float32."""
    if not tensor.is_floating_point():
        return tensor
    stays_wide = not set(name.split(".")).isdisjoint(module._keep_in_fp32_modules or ())
    return tensor.to(torch.float32 if stays_wide else dtype)


def _pop_weight(stored: dict[str, Tensor], name: str, format: str, was_static: bool) -> Int8Weight:
    values, scale, gain = (stored.pop(f"{name}.weight.{field}") for field in FIELDS)
    if values.dtype != FORMATS[format] or (*scale.shape, *gain.shape) != values.shape[:2]:
        raise OneDiffError(f"The packed weight of {name} is damaged. {REPACK}")
    # The gain of a layer that was packed as static holds its input scale too, which float16 may not fit.
    step = gain.float().min() if was_static else 1
    return laid_out(Int8Weight(values, scale.float() * step, gain.float() / step, static=False))
