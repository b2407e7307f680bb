"""Finds the layers that an adapter file names.

Kohya's layout joins a path with underscores, so all names are compared in that flat form. Original block names
go through diffusers' checkpoint converters: unlike its LoRA converters, they know every layer and need no tensors.
"""

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from diffusers import ModelMixin
from diffusers.loaders import single_file_utils as converters
from torch import Tensor, nn

from onediff_sd.quant.selection import without_adapters

DENOISERS = ("unet", "transformer")
TEXT_ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3")
T5 = ("text_encoder_3", "text_encoder_2")  # in SD3, in Flux
# How a flat name begins, and the components that it may then belong to.
PREFIXES = {
    re.compile(
        "(lora_)?(unet_|transformer_(?!blocks))|(lycoris|(model_)?diffusion_model|base_model_model)_|"
    ): DENOISERS,
    re.compile("(lora_te1?|text_encoder(?!_[23])|text_encoders_clip_l_transformer)_(text_model_)?"): ("text_encoder",),
    re.compile("(lora_te2|text_encoder_2|text_encoders_clip_g_transformer)_(text_model_)?"): ("text_encoder_2",),
    re.compile("(lora_te3|text_encoder_3|text_encoders_t5xxl_transformer)_"): T5,
}
KEPT_NAMES = 8192  # parsed ones: the files for one model mostly have the same
LDM_BLOCKS = ("input_blocks", "middle_block", "output_blocks")
PROBE_ROWS = 7 * 3072  # the Flux converter splits one layer at these sizes, and all others in halves or thirds


class Piece(NamedTuple):
    """One of the layers that diffusers makes of an original one. In order, they share out its rows."""

    name: str
    swapped: bool = False  # its halves, shift and scale, change places


class Target(NamedTuple):
    component: str
    path: tuple[str, ...]
    layer: nn.Module
    swapped: bool


class Names:
    def __init__(self, components: Mapping[str, nn.Module | None], names: Collection[str]) -> None:
        self._components = components
        self._layers = {name: _layers_of(module) for name, module in components.items() if module is not None}
        self._pieces: dict[str, dict[str, list[Piece]]] = {name: {} for name in self._layers}
        for denoiser in self._layers.keys() & DENOISERS:
            bare = {rest for name in names for component, rest in _readings(name) if component == denoiser}
            self._pieces[denoiser] = _original_names(components[denoiser], bare - self._layers[denoiser].keys())

    def find(self, name: str) -> list[Target] | None:
        """None if the model has no such layer, and an empty list if the pipeline does without it."""
        readings = [(component, rest) for component, rest in _readings(name) if component in self._components]
        for component, rest in readings:
            if component not in self._layers:
                continue
            layers = self._layers[component]
            pieces = self._pieces[component].get(rest)
            if pieces is None and rest in layers:
                return [Target(component, *layers[rest], False)]
            if pieces and all(piece.name in layers for piece in pieces):
                return [Target(component, *layers[piece.name], piece.swapped) for piece in pieces]
        # Extracted files have CLIP's projection even where the pipeline takes its output from before that layer.
        is_left_out = any(component not in self._layers or rest == "text_projection" for component, rest in readings)
        return [] if is_left_out else None


def _flat(name: str) -> str:
    return name.replace(".", "_")


@functools.lru_cache(maxsize=KEPT_NAMES)
def _readings(name: str) -> Sequence[tuple[str, str]]:
    """Each component that the name may belong to, with the rest of the name."""
    flat = _flat(name)
    matches = [(prefix.match(flat), components) for prefix, components in PREFIXES.items()]
    return [(component, flat[match.end() :]) for match, components in matches if match for component in components]


def _layers_of(root: nn.Module) -> dict[str, tuple[tuple[str, ...], nn.Module]]:
    """The modules that have a weight, by flat name."""
    layers = {}
    pending: list[tuple[tuple[str, ...], nn.Module]] = [((), root)]
    for path, wrapped in pending:
        module = without_adapters(wrapped)
        if module._parameters.get("weight") is not None:
            layers["_".join(path).removeprefix("text_model_")] = (path, module)
        for name, child in module._modules.items():
            if child is not None:
                pending.append(((*path, name), child))
    return layers


def _original_names(denoiser: ModelMixin, names: Collection[str]) -> dict[str, list[Piece]]:
    config = denoiser.config
    if hasattr(denoiser, "down_blocks"):
        layers_per_block = config["layers_per_block"]
        if not isinstance(layers_per_block, int):  # no original UNet is like this
            return {}
        return _ldm_names(frozenset(names), layers_per_block, len(denoiser.down_blocks))
    if type(denoiser).__name__ == "FluxTransformer2DModel":
        return _flux_names(config["num_layers"], config["num_single_layers"])
    if type(denoiser).__name__ == "SD3Transformer2DModel":
        return _sd3_names(config["num_layers"], tuple(config["dual_attention_layers"]))
    return {}


@functools.lru_cache(maxsize=8)
def _ldm_names(names: frozenset[str], layers_per_block: int, levels: int) -> dict[str, list[Piece]]:
    # The converter counts the blocks and expects SDXL's embedding, so these are there in any case.
    blocks = range(levels * (layers_per_block + 1))
    keys = [f"{kind}.{index}" for kind in LDM_BLOCKS for index in blocks]
    keys += converters.DIFFUSERS_TO_LDM_MAPPING["unet"]["addition_embed_type"].values()
    checkpoint: dict[str, str | None] = dict.fromkeys(keys)
    for name in names:
        dotted = re.sub(r"_(?=\d)|(?<=\d)_", ".", name)
        checkpoint[f"{dotted}.weight"] = name
        checkpoint[f"{dotted}.bias"] = None
    converted = converters.convert_ldm_unet_checkpoint(
        {converters.LDM_UNET_KEY + key: name for key, name in checkpoint.items()},
        {"layers_per_block": layers_per_block, "addition_embed_type": "text_time"},
    )
    return {name: [Piece(_flat(key.removesuffix(".weight")))] for key, name in converted.items() if name}


@functools.cache
def _flux_names(double: int, single: int) -> dict[str, list[Piece]]:
    keys = [f"double_blocks.{double - 1}.guidance", f"single_blocks.{single - 1}.guidance"]
    return _traced(converters.convert_flux_transformer_checkpoint_to_diffusers, keys)


@functools.cache
def _sd3_names(blocks: int, with_two_attentions: tuple[int, ...]) -> dict[str, list[Piece]]:
    keys = [f"joint_blocks.{index}.ln_q" for index in range(blocks)]
    keys += [f"joint_blocks.{index}.attn2.qkv" for index in with_two_attentions]
    return _traced(converters.convert_sd3_transformer_checkpoint_to_diffusers, [*keys, "context_embedder.weight"])


class _Probe(dict[str, Tensor]):
    """A checkpoint that has whatever is taken from it. All its rows are numbered, so they show where they went."""

    def __init__(self, keys: Collection[str]) -> None:
        super().__init__(dict.fromkeys(keys, torch.empty(1)))
        self.taken: list[str] = []

    def pop(self, key: str) -> Tensor:  # type: ignore[override]
        start = len(self.taken) * PROBE_ROWS
        self.taken.append(key)
        return torch.arange(start, start + PROBE_ROWS, dtype=torch.int32, device="cpu")


def _traced(convert: Callable[[dict[str, Tensor]], dict[str, Tensor]], keys: Collection[str]) -> dict[str, list[Piece]]:
    """What `convert` makes of each layer. From `keys` it learns which blocks the model has."""
    probe = _Probe(keys)
    converted = {key: rows for key, rows in convert(probe).items() if key.endswith(".weight")}
    pieces: dict[str, list[Piece]] = {}
    for key, rows in sorted(converted.items(), key=lambda item: int(item[1][0])):
        original = probe.taken[int(rows[0]) // PROBE_ROWS].rpartition(".")[0]
        piece = Piece(_flat(key.removesuffix(".weight")), swapped=bool(rows[0] > rows[-1]))
        pieces.setdefault(_flat(original), []).append(piece)
    return pieces
