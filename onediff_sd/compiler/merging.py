"""Writes many weights at once. For an adapter's hundreds of layers, a launch each would take longer than the work."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onediff_sd.compiler.adapters import Change, LowRank
from onediff_sd.kernels.int8 import Int8Weight, Weight, values_of
from onediff_sd.kernels.merge_lora import Factors, Merge, merge_loras

Changes = list[tuple[Change, float]]  # each with its share, such as the weight that the user gave its file


class Write(NamedTuple):
    """`out` is to hold `weight` with these changes. Both are floats, or both are 8-bit and rounded without bias."""

    out: Weight
    weight: Weight
    changes: Changes


def write_all(writes: Sequence[Write]) -> None:
    written: list[Tensor] = []
    targets: list[Tensor] = []
    sources: list[Tensor] = []
    merges = []
    for out, weight, changes in writes:
        parts = _parts(out)
        written += parts
        if not changes:
            targets += parts
            sources += _parts(weight)
        elif loras := _factors(changes):
            merges.append(Merge(out, weight, loras))
        else:
            _merge_densely(out, weight, changes)
    _copy_all(targets, sources)
    for out, _, changes in writes:
        if not changes and isinstance(out, Int8Weight):
            out.update_sums()
    merge_loras(merges)
    # A kernel's write advances no version, and the copies that a compiled module holds watch the versions.
    torch.autograd.graph.increment_version(written)


def clone_all(weights: Sequence[Weight]) -> list[Weight]:
    sources = [part for weight in weights for part in _parts(weight)]
    clones = list(map(torch.empty_like, sources))
    _copy_all(clones, sources)
    parts = iter(clones)
    return [
        Int8Weight(next(parts), next(parts), weight.gain, weight.static, weight.input_means)
        if isinstance(weight, Int8Weight)
        else next(parts)
        for weight in weights
    ]


def _parts(weight: Weight) -> list[Tensor]:
    return [weight.values, weight.scale] if isinstance(weight, Int8Weight) else [weight]


def _factors(changes: Changes) -> list[Factors]:
    """Empty unless all are plain LoRAs."""
    loras = []
    for change, share in changes:
        update = change.update
        if not isinstance(update, LowRank) or change.magnitude is not None:
            return []
        up = update.up if update.up.ndim == 2 else update.up.flatten(1)
        loras.append(Factors(up, update.down, change.strength * share))
    return loras


def _merge_densely(out: Any, weight: Weight, changes: Changes) -> None:
    values = values_of(weight)
    delta = torch.zeros(values.shape, dtype=torch.float32, device=values.device)
    for change, share in changes:
        delta.add_(change.delta(weight, delta), alpha=share)
    out.copy_(weight.plus(delta) if isinstance(weight, Int8Weight) else delta.add_(weight))


def _copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    dtypes = [target.dtype for target in targets]
    for dtype in set(dtypes):  # PyTorch joins the copies of one type
        chosen = [other is dtype for other in dtypes]
        torch._foreach_copy_(list(compress(targets, chosen)), list(compress(sources, chosen)))
