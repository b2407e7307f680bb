"""Writes many weights at once. For an adapter's hundreds of layers, a launch each would take longer than the work."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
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
    copies = []
    merges = []
    for out, weight, changes in writes:
        if not changes:
            copies.append((out, weight))
        elif loras := _factors(changes):
            merges.append(Merge(out, weight, loras))
        else:
            _merge_densely(out, weight, changes)
    _copy_all(pair for out, weight in copies for pair in zip(_parts(out), _parts(weight)))
    for out, _ in copies:
        if isinstance(out, Int8Weight):
            out.update_sums()
    merge_loras(merges)
    # A kernel's write advances no version, and the copies that a compiled module holds watch the versions.
    torch.autograd.graph.increment_version([part for write in writes for part in _parts(write.out)])


def clone_all(weights: Sequence[Weight]) -> list[Weight]:
    sources = [_parts(weight) for weight in weights]
    clones = [[torch.empty_like(part) for part in parts] for parts in sources]
    _copy_all(pair for pairs in map(zip, clones, sources) for pair in pairs)
    return [
        Int8Weight(parts[0], parts[1], weight.gain, weight.static, weight.input_means)
        if isinstance(weight, Int8Weight)
        else parts[0]
        for weight, parts in zip(weights, clones)
    ]


def _parts(weight: Weight) -> list[Tensor]:
    return [weight.values, weight.scale] if isinstance(weight, Int8Weight) else [weight]


def _factors(changes: Changes) -> list[Factors]:
    """Empty unless all are plain LoRAs."""
    loras = []
    for change, share in changes:
        if not isinstance(change.update, LowRank) or change.magnitude is not None:
            return []
        loras.append(Factors(change.update.up.flatten(1), change.update.down, change.strength * share))
    return loras


def _merge_densely(out: Any, weight: Weight, changes: Changes) -> None:
    values = values_of(weight)
    delta = torch.zeros(values.shape, dtype=torch.float32, device=values.device)
    for change, share in changes:
        delta.add_(change.delta(weight, delta), alpha=share)
    out.copy_(weight.plus(delta) if isinstance(weight, Int8Weight) else delta.add_(weight))


def _copy_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    by_dtype = defaultdict(list)  # PyTorch joins the copies of one type
    for target, source in pairs:
        by_dtype[target.dtype].append((target, source))
    for group in by_dtype.values():
        targets, sources = zip(*group)
        torch._foreach_copy_(targets, sources)
