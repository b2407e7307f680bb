"""Finds a pipeline's denoiser and its layers."""

from torch import nn

from onediff_sd.compiler.weights import acts_on_its_own
from onediff_sd.errors import OneDiffError
from onediff_sd.quant.weights.tensor import QuantizedWeight

Layer = nn.Linear | nn.Conv2d


def denoiser_of(pipe: object) -> nn.Module:
    return getattr(pipe, denoiser_name(pipe))


def denoiser_name(pipe: object) -> str:
    for name in ("unet", "transformer"):
        if isinstance(getattr(pipe, name, None), nn.Module):
            return name
    raise OneDiffError(
        f"Expected a pipeline with a `unet` or a `transformer`, but this {type(pipe).__name__} has none."
    )


def layers_of(module: nn.Module, prefix: str = "") -> dict[str, Layer]:
    """Every Linear and Conv2d, under the path it has when no adapter wraps it."""
    module = without_adapters(module)
    if isinstance(module, Layer):
        return {prefix[:-1]: module}
    children = (layers_of(child, f"{prefix}{name}.") for name, child in module.named_children())
    return {name: layer for layers in children for name, layer in layers.items()}


def without_adapters(module: nn.Module) -> nn.Module:
    inner = module._modules.get("base_layer")
    return module if inner is None else without_adapters(inner)


def channel_axis(layer: Layer) -> int:
    """Of the layer's input."""
    return -3 if isinstance(layer, nn.Conv2d) else -1


def require_own_weights(layers: dict[str, Layer]) -> None:
    """Refuse layers whose weights are no longer those of the checkpoint."""
    for name, layer in layers.items():
        if isinstance(layer.weight, QuantizedWeight):
            raise OneDiffError(
                f"{name} already runs at 8 bits, and rounding it again would lose quality. "
                "Start from the float model: `load_pipeline(model, bits=16)`."
            )
        if acts_on_its_own(layer.weight):
            raise OneDiffError(f"{name} is quantized already, as a {type(layer.weight).__name__}. Start from floats.")
        if layer.weight.is_meta:
            raise OneDiffError(f"{name} has no weights in memory. Calibrate and quantize before offloading the model.")
