"""Loads a VAE or a ControlNet of its own: from a folder, a hub id or a single file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import diffusers
import safetensors
import torch
from diffusers import AutoencoderKL, ModelMixin, UNet2DConditionModel
from huggingface_hub.errors import StrictDataclassError
from torch import nn

from onediff_sd.errors import OneDiffError, notice_once
from onediff_sd.pipeline import hub
from onediff_sd.pipeline.checkpoints.file import Checkpoint, Config
from onediff_sd.pipeline.checkpoints.unet import build_controlnet, check_same_architecture
from onediff_sd.pipeline.checkpoints.vae import LATENT_SETTINGS, build_vae
from onediff_sd.pipeline.models import file_names, location, read_config
from onediff_sd.pipeline.packed_parts import packed_format, read_part
from onediff_sd.pipeline.placement import float_dtype, usable_device
from onediff_sd.pipeline.variants import choose_variant
from onediff_sd.utils.types import Kwargs

CLASS_NAMES = {"vae": "Autoencoder", "controlnet": "ControlNet"}  # a piece of the name of every class for the part
TITLES = {"vae": "VAE", "controlnet": "ControlNet"}


def load_vae(source: str, replaced: Config, dtype: torch.dtype, **options: object) -> ModelMixin:
    """A VAE to stand in for the model's own, whose config is `replaced`. `options` are the model's."""
    options = {name: value for name, value in hub.own_options(options).items() if name != "revision"}
    if Path(source).is_file():
        checkpoint = Checkpoint.read(Path(source))
        with naming_missing_tensors(checkpoint):
            vae = build_vae(checkpoint, replaced, dtype)
    else:
        vae = _from_folder(source, "vae", dtype, options)

    channels = _latent_channels(vae.config)
    expected = _latent_channels(replaced)
    if channels and expected and channels != expected:
        raise OneDiffError(f"The VAE {source} has {channels} latent channels, but the model needs {expected}.")
    if isinstance(vae, AutoencoderKL):
        _match_latents(vae, source, replaced)
    return vae


def load_controlnet(
    source: str | os.PathLike[str],
    dtype: torch.dtype | str,
    device: torch.device | str | None,
    unet: UNet2DConditionModel | None = None,
) -> ModelMixin:
    """A ControlNet from a diffusers folder, a hub id or a .safetensors file in either layout.

    Given the `unet` that it is for, one of another architecture is refused, and a single file, which does not tell
    its numbers of heads and groups, gets the UNet's.
    """
    source = os.fspath(source)
    dtype = float_dtype(dtype)
    device = usable_device(device)
    unet_config = dict(unet.config) if unet is not None else {}
    if Path(source).is_file():
        checkpoint = Checkpoint.read(Path(source))
        with naming_missing_tensors(checkpoint):
            controlnet = build_controlnet(checkpoint, unet_config, dtype)
    else:
        controlnet = _from_folder(source, "controlnet", dtype, {})
    check_same_architecture(controlnet.config, unet_config, f"The ControlNet {source} does not fit the model")
    return controlnet.to(device)


def dtype_option(dtype: torch.dtype) -> Kwargs:
    """For diffusers' `from_pretrained`, which ignores `dtype` before 0.40 and warns of `torch_dtype` from then on."""
    release = tuple(map(int, diffusers.__version__.split(".")[:2]))
    return {"dtype" if release >= (0, 40) else "torch_dtype": dtype}


def check_complete(source: str, part: str, module: nn.Module) -> None:
    """diffusers leaves a weight that no file filled on the meta device."""
    for name, weight in module.named_parameters():
        if weight.is_meta:
            raise OneDiffError(f"{source} is incomplete: it has no weights for {part}.{name}.")


@contextmanager
def naming_missing_tensors(checkpoint: Checkpoint) -> Iterator[None]:
    """A tensor is looked up by name when it is converted, and when an architecture is read from it."""
    try:
        yield
    except KeyError as error:
        raise checkpoint.incomplete(error.args[0]) from error


@contextmanager
def explaining_failures(title: str, source: str) -> Iterator[None]:
    """Turns what the libraries raise for a bad model into one message."""
    try:
        with hub.explaining_failures(source):
            yield
    except (OSError, ValueError, safetensors.SafetensorError, StrictDataclassError) as error:
        raise OneDiffError(f"Cannot load the {title} {source}: {error}") from error


def _from_folder(source: str, part: str, dtype: torch.dtype, options: Kwargs) -> ModelMixin:
    """`source` holds the part alone, or is a pipeline that has it."""
    title = TITLES[part]
    names = file_names(source, **options)
    subfolder = part if f"{part}/config.json" in names else ""
    config = read_config(source, Path(subfolder, "config.json").as_posix(), **options)
    if not config:
        raise OneDiffError(
            f"There is no {title} at {source}. Name a diffusers folder or a hub id that has a config.json, "
            "or a .safetensors file."
        )
    class_name = str(config.get("_class_name"))
    if CLASS_NAMES[part] not in class_name or not hasattr(diffusers, class_name):
        raise OneDiffError(f"{source} is not a {title}: its config.json names the class {class_name}.")

    if format := packed_format(names, subfolder):
        return read_part(source, subfolder, format, dtype, **options)
    variant = choose_variant(names, [subfolder], dtype)
    with explaining_failures(title, source):
        module = getattr(diffusers, class_name).from_pretrained(
            location(source), subfolder=subfolder or None, variant=variant, **dtype_option(dtype), **options
        )
    check_complete(source, part, module)
    return module


def _latent_channels(config: Config) -> int | None:
    return config.get("latent_channels", config.get("z_dim"))


def _match_latents(vae: AutoencoderKL, source: str, replaced: Config) -> None:
    if replaced.get("latents_mean"):  # Playground 2.5 has SDXL's VAE, but normalizes the latents in its own way
        vae.register_to_config(**{name: replaced.get(name) for name in LATENT_SETTINGS})
    own = vae.config.scaling_factor
    expected = replaced.get("scaling_factor")
    if expected and own != expected:
        notice_once(
            f"The VAE {source} scales latents by {own:.5g} and the model's own by {expected:.5g}, "
            "so it was probably made for another family of models. The colors may be wrong."
        )
