"""Loads an IP-Adapter with its image encoder, and sets it for one request."""

from pathlib import Path

import torch
from diffusers import DiffusionPipeline
from diffusers.models.embeddings import ImageProjection
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError
from transformers import CLIPVisionModelWithProjection

from onediff_sd.errors import OneDiffError
from onediff_sd.generation import start_images
from onediff_sd.generation.request import Request
from onediff_sd.pipeline import hub
from onediff_sd.pipeline.models import model_file

LOAD_ERRORS = (HFValidationError, LookupError, OSError, RuntimeError, SafetensorError, ValueError)


def load(pipe: DiffusionPipeline, weights: str, image_encoder: str | None) -> None:
    """Each is a local path, or OWNER/REPOSITORY/PATH on the hub."""
    file = _fetched(weights)
    if image_encoder or pipe.image_encoder is None:
        _load_encoder(pipe, image_encoder or _usual_encoder(weights))
    try:
        pipe.load_ip_adapter(str(file.parent), subfolder="", weight_name=file.name, image_encoder_folder=None)
    except LOAD_ERRORS as error:
        raise OneDiffError(f"Cannot load {weights} as an IP-Adapter for this model: {error!s:.300}") from error
    try:
        with torch.no_grad():
            pipe.unet.encoder_hid_proj([_no_image(pipe, 1).to(pipe.unet.device)])
    except (AttributeError, RuntimeError) as error:
        raise OneDiffError(
            f"The IP-Adapter {weights} was made for another image encoder: name that with --image_encoder. "
            "FaceID adapters, which take no CLIP image, are not supported."
        ) from error


def is_loaded(pipe: DiffusionPipeline) -> bool:
    return hasattr(pipe, "unet") and pipe.unet.config.encoder_hid_dim_type == "ip_image_proj"


def prepare(pipe: DiffusionPipeline, request: Request, *, guided: bool) -> dict[str, object]:
    """Set the adapter's scale, and return its call arguments. At scale 0 the UNet is as it was without it."""
    if not is_loaded(pipe):
        return {}
    if request.ip_adapter_image is None:
        pipe.set_ip_adapter_scale(0.0)
        return {"ip_adapter_image_embeds": [_no_image(pipe, 2 if guided else 1)]}
    pipe.set_ip_adapter_scale(1.0 if request.ip_adapter_scale is None else request.ip_adapter_scale)
    return {"ip_adapter_image": start_images.read_image(request.ip_adapter_image)}


def _no_image(pipe: DiffusionPipeline, batch_size: int) -> torch.Tensor:
    """Zeros in the shape of one image's embedding: the pooled one, or for a Plus adapter one for each patch."""
    config = pipe.image_encoder.config
    shape = [config.projection_dim]
    if not isinstance(pipe.unet.encoder_hid_proj.image_projection_layers[0], ImageProjection):
        shape = [(config.image_size // config.patch_size) ** 2 + 1, config.hidden_size]
    return torch.zeros(batch_size, 1, *shape, dtype=pipe.unet.dtype)


def _load_encoder(pipe: DiffusionPipeline, location: str) -> None:
    try:
        source, path = _located(location)
        with hub.explaining_failures(source):
            encoder = CLIPVisionModelWithProjection.from_pretrained(
                source, subfolder="/".join(path.parts), dtype=pipe.unet.dtype
            )
    except (OneDiffError, *LOAD_ERRORS) as error:
        raise OneDiffError(
            f"Cannot load the IP-Adapter's image encoder from {location}. "
            f"Name a folder with a CLIP vision model with --image_encoder. {error!s:.300}"
        ) from error
    pipe.register_modules(image_encoder=encoder.to(pipe.unet.device))


def _usual_encoder(weights: str) -> str:
    """As in h94/IP-Adapter: beside the weights, but SDXL's `vit-h` adapters use the encoder of SD 1.5's."""
    folder = Path(weights).parent
    if folder.name == "sdxl_models" and "vit-h" in Path(weights).name:
        folder = folder.with_name("models")
    return (folder / "image_encoder").as_posix()


def _located(location: str) -> tuple[str, Path]:
    """A folder or a repository, and a path inside it."""
    path = Path(location)
    if path.exists():
        return str(path.absolute().parent), Path(path.absolute().name)
    if path.is_absolute() or len(path.parts) < 2 or Path(path.parts[0]).exists():
        raise OneDiffError(f"There is no {location}. Give a local path, or OWNER/REPOSITORY/PATH on the hub.")
    return "/".join(path.parts[:2]), Path(*path.parts[2:])


def _fetched(weights: str) -> Path:
    source, path = _located(weights)
    file = model_file(source, path.as_posix())
    if file is None:
        raise OneDiffError(f"There is no file {weights}. Name the IP-Adapter's weights, as OWNER/REPOSITORY/PATH.")
    return file
