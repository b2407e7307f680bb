"""Which of diffusers' pipelines does a request's job, and what it is called with. All share one set of weights."""

import dataclasses
import inspect
import math
from collections.abc import Mapping, Sequence

import diffusers
from diffusers import DiffusionPipeline

from onediff_sd.errors import OneDiffError, notice_once
from onediff_sd.generation import start_images
from onediff_sd.generation.request import LONGEST_SIDE, Request
from onediff_sd.generation.sampling import native_size
from onediff_sd.generation.start_images import Size
from onediff_sd.utils.signatures import parameters_of

# By family, the pipelines of text-to-image, img2img and inpainting, and then of the same with ControlNets.
KINDS = ("", "Img2Img", "Inpaint", "ControlNet", "ControlNetImg2Img", "ControlNetInpaint")
FAMILIES = (
    {kind: f"StableDiffusion{kind}Pipeline" for kind in KINDS},
    {kind: f"StableDiffusionXL{kind}Pipeline" for kind in KINDS},
    {kind: f"LatentConsistencyModel{kind}Pipeline" for kind in ("", "Img2Img")},
)
TRANSFORMERS = ("FluxPipeline", "StableDiffusion3Pipeline", "QwenImagePipeline")
INPAINTING_CHANNELS = 9  # the latents, the mask, and the masked image's latents
LARGEST_AREA = 4  # times the model's own, for a size that is taken from an image


def check_model(pipe: DiffusionPipeline) -> None:
    if not (_family(pipe) or type(pipe).__name__ in TRANSFORMERS or _is_like_stable_diffusion(pipe)):
        raise OneDiffError(
            f"This model is a {type(pipe).__name__}. "
            "Choose one of the SD 1.x, SD 2.x or SDXL kind, or a text-to-image Flux, SD3 or Qwen-Image."
        )


def _is_like_stable_diffusion(pipe: DiffusionPipeline) -> bool:
    """Another text-to-image pipeline around the same parts, such as PAG's."""
    parameters = _parameters(type(pipe))
    if "prompt_embeds" not in parameters or parameters.keys() & {"image", "control_image", "num_frames"}:
        return False
    encoder = getattr(pipe, "text_encoder", None)
    return hasattr(pipe, "unet") and hasattr(pipe, "vae") and type(encoder).__name__.startswith("CLIP")


def resolve(pipe: DiffusionPipeline, request: Request) -> Request:
    """The request with the model's own values filled in. Refuses one that this model cannot do."""
    parameters = _parameters(pipeline_class(pipe, request))
    width, height = _size(pipe, request)
    guidance_scale = request.guidance_scale
    if guidance_scale is None:
        guidance_scale = parameters[_guidance_parameter(parameters)].default
    strength = request.strength
    if request.image is not None:
        if strength is None:
            strength = max(parameters["strength"].default, 1 / request.steps)
        if int(request.steps * strength) < 1:
            raise OneDiffError(f"At strength {strength}, none of {request.steps} steps would run. Raise one of them.")
    control_scale = request.control_scale
    if request.control_image and len(control_scale) < len(request.control_image):
        scale = control_scale[0] if control_scale else parameters["controlnet_conditioning_scale"].default
        control_scale = (scale,) * len(request.control_image)
    resolved = dataclasses.replace(
        request,
        width=width,
        height=height,
        guidance_scale=guidance_scale,
        strength=strength,
        control_scale=control_scale,
    )
    if request.negative_prompt and not is_guided(pipe, resolved):
        raise OneDiffError("This model has its guidance distilled into it, so it takes no negative prompt.")
    if request.clip_skip and "clip_skip" not in parameters:
        raise OneDiffError(f"A {type(pipe).__name__} has no clip_skip. Leave it out.")
    return resolved


def pipeline_class(pipe: DiffusionPipeline, request: Request) -> type[DiffusionPipeline]:
    _check_inputs(pipe, request)
    kind = "Inpaint" if request.mask is not None else "Img2Img" if request.image is not None else ""
    if request.control_image:
        kind = f"ControlNet{kind}"
    family = _family(pipe)
    if kind in family:
        return getattr(diffusers, family[kind])
    if kind:
        raise OneDiffError(f"{kind} is for SD 1.x, SD 2.x and SDXL models, and this is a {type(pipe).__name__}.")
    return type(pipe)


def build_pipeline(pipe: DiffusionPipeline, kind: type[DiffusionPipeline]) -> DiffusionPipeline:
    """Another pipeline around the modules of `pipe`. diffusers' `from_pipe` would cast them all to one dtype."""
    known = {**pipe.config, **pipe.components, "controlnet": getattr(pipe, "controlnet", None)}
    known["requires_safety_checker"] = False
    known["add_watermarker"] = getattr(pipe, "watermark", None) is not None
    return kind(**{name: known[name] for name in inspect.signature(kind).parameters if name in known})


def is_guided(pipe: DiffusionPipeline, request: Request) -> bool:
    """Whether a resolved request runs classifier-free guidance, and so has a negative prompt."""
    if hasattr(pipe, "unet"):
        is_distilled = pipe.unet.config.time_cond_proj_dim is not None
    else:
        parameters = _parameters(type(pipe))
        is_distilled = "true_cfg_scale" in parameters and _guidance_parameter(parameters) != "true_cfg_scale"
    return not is_distilled and (request.guidance_scale or 0) > 1


def call_arguments(pipe: DiffusionPipeline, requests: Sequence[Request]) -> dict[str, object]:
    """For resolved requests of one image each that fit in one batch: all but the prompts and the IP-Adapter's."""
    first = requests[0]
    assert first.width and first.height
    size = (first.width, first.height)
    parameters = _parameters(pipeline_class(pipe, first))
    arguments: dict[str, object] = {
        "num_inference_steps": first.steps,
        _guidance_parameter(parameters): first.guidance_scale,
    }
    if "width" in parameters:  # img2img takes its image's size
        arguments |= {"width": first.width, "height": first.height}
    if first.image is not None:
        arguments["strength"] = first.strength
        arguments["image"] = [start_images.read_image(r.image, size) for r in requests if r.image is not None]
    if first.mask is not None:
        arguments["mask_image"] = [start_images.read_mask(r.mask, size) for r in requests if r.mask is not None]
    if first.control_image:
        images = [start_images.read_control_image(image, size) for image in first.control_image]
        is_several = hasattr(pipe.controlnet, "nets")
        arguments["control_image" if "control_image" in parameters else "image"] = images if is_several else images[0]
        arguments["controlnet_conditioning_scale"] = list(first.control_scale) if is_several else first.control_scale[0]
    return arguments


def _family(pipe: DiffusionPipeline) -> dict[str, str]:
    return next((family for family in FAMILIES if type(pipe).__name__ in family.values()), {})


def _parameters(kind: type[DiffusionPipeline]) -> Mapping[str, inspect.Parameter]:
    return parameters_of(kind.__call__)


def _guidance_parameter(parameters: Mapping[str, inspect.Parameter]) -> str:
    """Qwen-Image leaves `guidance_scale` unused, and has another name for classifier-free guidance."""
    is_unused = "true_cfg_scale" in parameters and parameters["guidance_scale"].default is None
    return "true_cfg_scale" if is_unused else "guidance_scale"


def _check_inputs(pipe: DiffusionPipeline, request: Request) -> None:
    controlnet = getattr(pipe, "controlnet", None)
    count = 0 if controlnet is None else len(getattr(controlnet, "nets", [controlnet]))
    if len(request.control_image) not in (0, count):
        raise OneDiffError(
            f"Give one control_image for each --controlnet: there are {len(request.control_image)} and {count}."
        )
    if not hasattr(pipe, "unet"):
        return
    if pipe.unet.config.in_channels == INPAINTING_CHANNELS and request.mask is None:
        raise OneDiffError("This is an inpainting model, so it needs an image and a mask.")
    if pipe.config.get("requires_aesthetics_score") and request.image is None:
        raise OneDiffError("This is a refiner, so it needs an image to start from.")


def _size(pipe: DiffusionPipeline, request: Request) -> Size:
    # A transformer takes its latents in patches of 2x2.
    unit = 8 if hasattr(pipe, "unet") else max(8, 2 * pipe.vae_scale_factor)
    for side in (request.width, request.height):
        if side and side % unit:
            raise OneDiffError(f"This model needs a width and a height that are multiples of {unit}, not {side}.")
    native = native_size(pipe)
    source = request.image or next(iter(request.control_image), None)
    if source is None:
        return request.width or native["width"], request.height or native["height"]

    width, height = start_images.upright_size(source)
    if request.mask is not None:
        _check_mask_shape(start_images.upright_size(request.mask), (width, height))
    if request.width:
        scale = request.width / width
    elif request.height:
        scale = request.height / height
    else:
        scale = min(1, math.sqrt(LARGEST_AREA * native["width"] * native["height"] / (width * height)))
        if scale < 1:
            notice_once("An image far over the model's own size is scaled down. Give a width to choose the size.")
    if max(width, height) * scale > LONGEST_SIDE and not (request.width and request.height):
        raise OneDiffError(f"An image of {width}x{height} would get a side over {LONGEST_SIDE}. Give both sides.")

    def fitted(side: int) -> int:
        return max(unit, round(side * scale) // unit * unit)

    return request.width or fitted(width), request.height or fitted(height)


def _check_mask_shape(mask: Size, image: Size) -> None:
    """A mask may be scaled, or have had its sides rounded. One of another shape was drawn for another image."""
    if not math.isclose(mask[0] / mask[1], image[0] / image[1], rel_tol=0.05):
        raise OneDiffError(f"The mask is {mask[0]}x{mask[1]}, and its image has another shape: {image[0]}x{image[1]}.")
