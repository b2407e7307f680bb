"""Tells whether a calibration was made for a module's weights.

Its weight scales are the largest magnitude in each row of each layer, so they are a fingerprint of the
weights, which every file has. Unlike a hash, it survives loading in another dtype or from another layout.
"""

from collections.abc import Mapping

import torch
from torch import nn

from onediff_sd.quant.calibration.file import Calibration, LayerCalibration
from onediff_sd.quant.layers import holds_integers
from onediff_sd.quant.selection import Layer, layers_of, require_own_weights

ROWS = 32  # that are compared in each layer
TOLERANCE = 2**-7  # twice the largest error of rounding to bfloat16
LEAST_STEP = 2**-24  # of float16, in which tiny weights lose more


def made_for(calibration: Calibration, module: nn.Module) -> bool:
    layers = layers_of(module)
    return _shapes_fit(calibration, layers) and all(
        _scales_match(line, layers[name]) for name, line in calibration.layers.items()
    )


def has_same_shapes(calibration: Calibration, module: nn.Module) -> bool:
    return _shapes_fit(calibration, layers_of(module))


def changed_layer(calibration: Calibration, module: nn.Module) -> str | None:
    """The first layer that was calibrated with other weights of the same shape, as a fine-tune has.

    A line without smoothing serves any weights, and integers have no scale but their line's.
    """
    layers = layers_of(module)
    for name, line in calibration.layers.items():
        layer = layers.get(name)
        if line.smoothing is None or layer is None or not _shape_fits(line, layer):
            continue
        require_own_weights({name: layer})
        if not (_scales_match(line, layer) or holds_integers(layer.weight)):
            return name
    return None


def _shapes_fit(calibration: Calibration, layers: Mapping[str, Layer]) -> bool:
    return all(name in layers and _shape_fits(line, layers[name]) for name, line in calibration.layers.items())


def _shape_fits(line: LayerCalibration, layer: Layer) -> bool:
    outputs, inputs = layer.weight.shape[:2]
    return len(line.weight_scales) == outputs and (line.smoothing is None or len(line.smoothing) == inputs)


def _scales_match(line: LayerCalibration, layer: Layer) -> bool:
    rows = slice(None, None, max(1, len(layer.weight) // ROWS))
    largest = layer.weight.detach()[rows].flatten(1).abs().amax(1).float().cpu()
    recorded = torch.tensor(line.weight_scales[rows], dtype=torch.float32) * 127
    return torch.allclose(largest, recorded, rtol=TOLERANCE, atol=LEAST_STEP)
