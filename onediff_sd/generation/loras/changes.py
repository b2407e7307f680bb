"""Turns an adapter file into changes of a pipeline's weights, each by its trainer's formula."""

import functools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from onediff_sd.compiler.adapters import Change, Dense, Hadamard, Kronecker, LowRank, Tucker, Update
from onediff_sd.compiler.weights import int8_of
from onediff_sd.errors import OneDiffError, notice_once
from onediff_sd.generation.embeddings import Embedding
from onediff_sd.generation.loras.files import PEFT_PREFIX, Source
from onediff_sd.generation.loras.names import Names, Target
from onediff_sd.kernels.int8 import values_of
from onediff_sd.utils.types import JsonObject

# SSD-1B, Vega and BK-SDM are the full UNet without some of these layers, and take its LoRAs.
PRUNABLE = re.compile(r"[._]transformer_blocks[._]\d|mid_block[._](attentions|resnets)|middle_block[._]\d")


class Place(NamedTuple):
    """Where a parameter is in its component."""

    path: tuple[str, ...]
    name: str

    def __str__(self) -> str:
        return ".".join((*self.path, self.name))


@dataclass(eq=False)
class Adapter:
    """A file made ready for one pipeline."""

    changes: dict[str, dict[Place, Change]]  # by the component's name first
    embeddings: dict[str, Embedding]
    device: torch.device  # where it is merged
    held_on: torch.device | None  # where all its factors are now

    def all_changes(self) -> list[Change]:
        return [change for by_place in self.changes.values() for change in by_place.values()]

    @functools.cached_property
    def nbytes(self) -> int:
        sizes = {id(tensor): tensor.nbytes for change in self.all_changes() for tensor in change.tensors()}
        return sum(sizes.values())

    def follow(self, model_device: torch.device) -> None:
        """While the model is not on the adapter's device, the factors wait on the host."""
        device = self.device if model_device == self.device else torch.device("cpu")
        if device == self.held_on:
            return
        self.held_on = None  # should a move fail
        for change in self.all_changes():
            _move(change, device)
        self.held_on = device


def _move(holder: Change | Update, device: torch.device) -> None:
    """The tensors are replaced: a view whose `.data` was moved would still keep its base's memory."""
    for name, part in vars(holder).items():
        if isinstance(part, Update):
            _move(part, device)
        elif isinstance(part, Tensor) and part.device != device:
            setattr(holder, name, part.to(device))


class Misfit(Exception):
    """Says how a layer of the file differs from the model's."""


def read_adapter(source: Source, components: Mapping[str, nn.Module | None], device: torch.device) -> Adapter:
    contents = source.read(device)
    names = Names(components, contents.layers)
    adapter = Adapter(changes={}, embeddings=contents.embeddings, device=device, held_on=device)
    absent = []
    for name, tensors in contents.layers.items():
        try:
            targets = names.find(name)
            if targets is None:
                absent.append(name)
                continue
            for target, parameter, change in _changes(tensors, targets, _alpha(name, tensors, contents.settings)):
                adapter.changes.setdefault(target.component, {})[Place(target.path, parameter)] = change
        except Misfit as misfit:
            raise _misfit(source, f"{name} {misfit}") from None
        except torch.OutOfMemoryError:
            raise
        except KeyError as error:
            raise OneDiffError(f"The LoRA {source} is damaged: {name} lacks its {error} tensor.") from error
        except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError, re.error) as error:
            raise OneDiffError(f"The LoRA {source} is damaged at {name}: {error}.") from error
    _check_absent(source, absent, fits_a_unet="unet" in adapter.changes)
    if not adapter.changes and not adapter.embeddings:
        raise _misfit(source, "It names none of the pipeline's layers")
    return adapter


def _check_absent(source: Source, absent: list[str], fits_a_unet: bool) -> None:
    for name in absent:
        if not (fits_a_unet and PRUNABLE.search(name)):
            raise _misfit(source, f"{name} is not a layer of this model")
    if absent:
        notice_once(
            f"The LoRA {source} was made for a deeper UNet: {len(absent)} of its layers, such as {absent[0]}, "
            "are not in this one. The others are applied."
        )


def _misfit(source: Source, detail: str) -> OneDiffError:
    return OneDiffError(f"The LoRA {source} does not fit this model; was it made for another architecture? {detail}.")


def _alpha(name: str, tensors: Mapping[str, Tensor], settings: JsonObject) -> float:
    """The factor on a layer's update: its own alpha over its own rank."""
    if "alpha" not in tensors and not settings:
        return 1.0
    downs = ("down", "hada_w1_b", "lokr_w2_b", "lokr_w1_b")
    rank = next((tensors[role].shape[0] for role in downs if role in tensors), None)
    if "alpha" in tensors and rank:  # LyCORIS ignores the alpha of a LoKr that has no low-rank side
        factor = (float(tensors["alpha"]) or rank) / rank
    else:
        factor = _peft_alpha(name.removeprefix(PEFT_PREFIX), rank, settings) if settings else 1.0
    if not math.isfinite(factor):
        raise ValueError(f"its alpha is {factor}")
    return factor


def _peft_alpha(name: str, rank: int | None, settings: JsonObject) -> float:
    component, _, layer = name.partition(".")
    prefix = f"{component}."  # a pipeline's file has settings for each of its components
    if f"{prefix}r" not in settings:
        prefix = ""
        layer = name

    def for_layer(patterns: str, default: Any) -> Any:
        values = dict(settings.get(prefix + patterns) or {})
        return next((values[key] for key in values if _peft_pattern(key).fullmatch(layer)), default)

    alpha = for_layer("alpha_pattern", settings.get(f"{prefix}lora_alpha", settings.get(f"{prefix}alpha")))
    rank = rank or for_layer("rank_pattern", settings.get(f"{prefix}r"))
    if alpha is None or rank is None:
        return 1.0
    return alpha / (math.sqrt(rank) if settings.get(f"{prefix}use_rslora") else rank)


@functools.lru_cache(maxsize=4096)  # a config may have one for each layer, which is more than `re` keeps
def _peft_pattern(key: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({key})")


def _changes(
    tensors: Mapping[str, Tensor], targets: list[Target], alpha: float
) -> Iterator[tuple[Target, str, Change]]:
    """For each parameter that one layer of the file changes: the model's layer, the parameter's name, the change."""
    if not targets:
        return
    if tensors.keys() - {"diff_b", "alpha"}:
        yield from _shared_out(_weight_change(tensors, alpha), targets, "weight")
    if "diff_b" in tensors:
        yield from _shared_out(Change(Dense(tensors["diff_b"])), targets, "bias")
    elif "up_bias" in tensors:
        yield from _shared_out(Change(Dense(tensors["up_bias"]), alpha), targets, "bias")


def _weight_change(tensors: Mapping[str, Tensor], alpha: float) -> Change:
    if "diff" in tensors:
        return Change(Dense(tensors["diff"]))
    if "dora_scale" in tensors:  # LyCORIS has norms of either channels, and only the shape tells which
        magnitude = tensors["dora_scale"]
        by_input = magnitude.ndim > 1 and len(magnitude) == 1 and magnitude.numel() > 1
        return Change(_update(tensors), alpha, magnitude, axis=int(by_input))
    return Change(_update(tensors), alpha, tensors.get("magnitude"))


def _update(tensors: Mapping[str, Tensor]) -> Update:
    roles = " ".join(tensors)
    if "hada_" in roles:
        return Hadamard.of(tensors)
    if "lokr_" in roles:
        return Kronecker.of(tensors)
    up = tensors["up"].flatten(1)
    down = tensors["down"]
    if "mid" in tensors:
        return Tucker(up.T, tensors["mid"], down.flatten(1))
    if up.shape[1] != down.shape[0]:
        raise ValueError(f"its factors have the ranks {up.shape[1]} and {len(down)}")
    return LowRank(up, down)


def _shared_out(change: Change, targets: list[Target], name: str) -> Iterator[tuple[Target, str, Change]]:
    """Gives each layer its rows of a change that was trained on them all as one, such as Flux's `qkv`."""
    shapes = [_shape_of(target.layer, name) for target in targets]
    counts = [shape[0] for shape in shapes]
    change = _fitted(change, (sum(counts), *shapes[0][1:]))
    if len(targets) == 1 and not targets[0].swapped:
        yield targets[0], name, change
        return
    if change.axis == 1 and len(targets) > 1:
        raise Misfit("is a DoRA with norms over several of the model's layers, which cannot be applied")
    for target, rows in zip(targets, torch.arange(sum(counts), device=change.tensors()[0].device).split(counts)):
        index = rows.roll(len(rows) // 2) if target.swapped else rows
        part = replace(change, update=change.update.rows(index))
        if change.magnitude is not None and change.axis == 0:
            part.magnitude = change.magnitude.flatten()[index]
        yield target, name, part


def _shape_of(layer: nn.Module, name: str) -> tuple[int, ...]:
    parameter = layer._parameters.get(name)
    if parameter is None:
        raise Misfit(f"changes a {name}, and the model's layer has none")
    return tuple(values_of(int8_of(parameter) or parameter).shape)  # an 8-bit parameter itself is slow to answer


def _fitted(change: Change, shape: tuple[int, ...]) -> Change:
    """Checks the change's size. A 1x1 convolution and a linear layer may stand for each other."""
    update = change.update
    size = update.size()
    if size != (shape[0], math.prod(shape[1:])):
        raise Misfit(f"is for a {size[0]} x {size[1]} weight, and the model's is {list(shape)}")
    if change.magnitude is not None and change.magnitude.numel() != shape[change.axis]:
        raise Misfit(f"has {change.magnitude.numel()} DoRA magnitudes for {shape[change.axis]} channels")
    if isinstance(update, LowRank) and update.down.shape[1:] != shape[1:]:
        return replace(change, update=LowRank(update.up, update.down.reshape(-1, *shape[1:])))
    return change
