"""Chooses how much of each input channel's range to move into the weights that read it."""

import torch
from torch import Tensor

# At 1 every channel would fill the whole range, and so clip whenever it passes its largest calibrated value.
STRENGTHS = (0.2, 0.35, 0.5, 0.65, 0.8)
FLOOR = 1e-3  # of a layer's largest channel, so that a channel which stayed silent is not amplified without bound


def smoothing(largest: Tensor, power: Tensor, weight: Tensor) -> Tensor:
    """The factors with the least output error. They leave the input's largest value as it was.

    `largest` and `power` are each input channel's largest magnitude and mean square. `weight` is [out, in, taps].
    """
    sizes, energy = weight.abs().amax(2).float(), torch.linalg.vector_norm(weight, dim=(0, 2), dtype=torch.float32) ** 2
    inputs, weights = ((x / x.max()).clamp_min(FLOOR) for x in (largest, sizes.amax(0)))
    strengths = inputs.new_tensor(STRENGTHS)[:, None]
    factors = inputs**strengths / weights ** (1 - strengths)
    factors *= (inputs / factors).amax(1, keepdim=True)

    # Rounding adds noise in proportion to its step, which the other operand carries into the output.
    from_inputs = largest.max() ** 2 * (factors**2 * energy).sum(1)
    weight_steps = torch.stack([torch.linalg.vector_norm((sizes * choice).amax(1)) for choice in factors])
    from_weights = weight_steps**2 * weight.shape[2] * (power / factors**2).sum(1)
    return factors[(from_inputs + from_weights).argmin()]
