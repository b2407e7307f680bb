"""The models of a pipeline that are exported, each with Optimum's names for its folder, inputs and outputs."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from diffusers import AutoencoderKL, DiffusionPipeline, FluxTransformer2DModel, UNet2DConditionModel
from diffusers.models.attention_processor import AttnProcessor
from torch import Tensor, nn
from transformers import PreTrainedModel

from onediff_sd.errors import OneDiffError
from onediff_sd.export import text_outputs
from onediff_sd.export.layers import traceable_copy
from onediff_sd.export.text_outputs import Axes
from onediff_sd.pipeline.hints import serve_any_size
from onediff_sd.quant.selection import denoiser_name

# The sizes to trace at. They differ from each other and from 1, or the tracer would take that for a rule.
EXAMPLE = {
    "batch_size": 2,
    "sequence_length": 7,
    "height": 35,
    "width": 37,
    "latent_height": 9,
    "latent_width": 11,
    "packed_height_width": 12,
}
CLASSES = {
    "unet": ("UNet2DConditionModel",),
    "transformer": ("FluxTransformer2DModel",),
    "vae": ("AutoencoderKL",),
    "text_encoder": ("CLIPTextModel", "CLIPTextModelWithProjection"),
    "text_encoder_2": ("CLIPTextModelWithProjection", "T5EncoderModel"),
}
TEXT_ENCODERS = ("text_encoder", "text_encoder_2")
SUPPORTED = "Only SD 1.x, SD 2.x, SDXL and Flux can be exported."


@dataclass(frozen=True)
class Part:
    """`call(module, **inputs)` gives the outputs in their order."""

    module: nn.Module
    call: Callable[..., Sequence[Tensor]]
    inputs: dict[str, Axes]
    outputs: dict[str, Axes]
    dtype: torch.dtype  # of the inputs
    other_dtypes: dict[str, torch.dtype] = field(default_factory=dict)

    def example(self, **sizes: int) -> dict[str, Tensor]:
        sizes = EXAMPLE | sizes
        return {
            name: torch.zeros(
                [sizes[axis] if isinstance(axis, str) else axis for axis in axes],
                dtype=self.other_dtypes.get(name, self.dtype),
            )
            for name, axes in self.inputs.items()
        }


def parts_of(pipe: DiffusionPipeline, chosen: Sequence[str] = ()) -> dict[str, Part]:
    """By folder. `chosen` names the text encoders' outputs. The pipeline is left as it was."""
    denoiser = denoiser_name(pipe)
    encoders = {name: getattr(pipe, name) for name in TEXT_ENCODERS if getattr(pipe, name, None) is not None}
    for name in (denoiser, "vae", *encoders):
        kind = type(getattr(pipe, name, None)).__name__
        if kind not in CLASSES[name]:
            raise OneDiffError(f"This pipeline's {name} is a {kind}. {SUPPORTED}")
    is_xl = type(pipe).__name__.startswith("StableDiffusionXL")
    dtype = getattr(pipe, denoiser).dtype
    outputs = text_outputs.choose(encoders, chosen, with_hidden_states=is_xl)
    parts = {name: _text_encoder(encoder, outputs[name], dtype) for name, encoder in encoders.items()}
    parts[denoiser] = _unet(pipe) if denoiser == "unet" else _flux(pipe.transformer)
    parts["vae_decoder"] = _vae_decoder(pipe.vae, upcast=is_xl and pipe.vae.config.force_upcast)
    return parts


def _text_encoder(encoder: PreTrainedModel, outputs: dict[str, Axes], dtype: torch.dtype) -> Part:
    def call(encoder: PreTrainedModel, input_ids: Tensor) -> list[Tensor]:
        return [output.to(dtype) for output in text_outputs.compute(encoder, input_ids, outputs)]

    inputs: dict[str, Axes] = {"input_ids": ("batch_size", "sequence_length")}
    return Part(traceable_copy(encoder), call, inputs, outputs, torch.int64)


def _unet(pipe: DiffusionPipeline) -> Part:
    unet: UNet2DConditionModel = traceable_copy(pipe.unet)
    config = unet.config
    if unet.class_embedding or unet.encoder_hid_proj or config.addition_embed_type not in (None, "text_time"):
        raise OneDiffError(f"This UNet takes class labels or image embeddings. {SUPPORTED}")
    serve_any_size(unet)
    if config.upcast_attention:  # SD 2.1's scores overflow float16, and only this processor upcasts them
        unet.set_attn_processor(AttnProcessor())

    inputs: dict[str, Axes] = {
        "sample": ("batch_size", config.in_channels, "height", "width"),
        "timestep": (),
        "encoder_hidden_states": ("batch_size", "sequence_length", config.cross_attention_dim),
    }
    if config.addition_embed_type:
        pooled_width = pipe.text_encoder_2.config.projection_dim
        id_count = (config.projection_class_embeddings_input_dim - pooled_width) // config.addition_time_embed_dim
        inputs |= {"text_embeds": ("batch_size", pooled_width), "time_ids": ("batch_size", id_count)}
    if config.time_cond_proj_dim:
        inputs["timestep_cond"] = ("batch_size", config.time_cond_proj_dim)

    def call(unet: UNet2DConditionModel, **inputs: Tensor) -> tuple[Tensor]:
        added = {name: inputs.pop(name) for name in ("text_embeds", "time_ids") if name in inputs}
        return unet(**inputs, added_cond_kwargs=added, return_dict=False)

    outputs: dict[str, Axes] = {"out_sample": ("batch_size", config.out_channels, "height", "width")}
    # float16 would round a timestep such as 946.4.
    return Part(unet, call, inputs, outputs, pipe.unet.dtype, {"timestep": torch.float32})


def _flux(transformer: FluxTransformer2DModel) -> Part:
    config = transformer.config
    inputs: dict[str, Axes] = {
        "hidden_states": ("batch_size", "packed_height_width", config.in_channels),
        "encoder_hidden_states": ("batch_size", "sequence_length", config.joint_attention_dim),
        "pooled_projections": ("batch_size", config.pooled_projection_dim),
        "timestep": ("batch_size",),
        "txt_ids": ("sequence_length", 3),
        "img_ids": ("packed_height_width", 3),
    }
    if config.guidance_embeds:
        inputs["guidance"] = ("batch_size",)

    def call(transformer: FluxTransformer2DModel, **inputs: Tensor) -> tuple[Tensor]:
        return transformer(**inputs, return_dict=False)

    outputs: dict[str, Axes] = {
        "out_hidden_states": ("batch_size", "packed_height_width", transformer.proj_out.out_features)
    }
    return Part(traceable_copy(transformer), call, inputs, outputs, transformer.dtype)


def _vae_decoder(vae: AutoencoderKL, upcast: bool) -> Part:
    """SDXL's VAE overflows float16, so its pipelines run it in float32."""

    def call(vae: AutoencoderKL, latent_sample: Tensor) -> list[Tensor]:
        return [vae.decode(latent_sample.to(vae.dtype), return_dict=False)[0].to(latent_sample.dtype)]

    config = vae.config
    factor = 2 ** (len(config.block_out_channels) - 1)
    inputs: dict[str, Axes] = {"latent_sample": ("batch_size", config.latent_channels, "latent_height", "latent_width")}
    # Optimum works out an output's size from these names, which it splits at spaces.
    outputs: dict[str, Axes] = {
        "sample": ("batch_size", config.out_channels, f"latent_height * {factor}", f"latent_width * {factor}")
    }
    module: AutoencoderKL = nn.Module.float(copy.deepcopy(vae)) if upcast else traceable_copy(vae)
    module.register_to_config(force_upcast=False)  # or Optimum's pipeline would try to upcast the file
    return Part(module, call, inputs, outputs, vae.dtype)
