"""The five transformers with random weights, and one step of each as its pipeline calls it."""

from collections.abc import Callable
from dataclasses import dataclass

import diffusers
import torch
from accelerate import init_empty_weights
from diffusers import ModelMixin
from diffusers.configuration_utils import FrozenDict
from torch import Tensor

from onediff_sd.bench.plan import Size
from onediff_sd.utils.types import Kwargs

Noise = Callable[..., Tensor]

TINY_DEPTH = 4


@dataclass(frozen=True)
class Architecture:
    model_class: str
    depths: dict[str, int]  # the published number of blocks of each kind
    published: Kwargs  # where that differs from diffusers' defaults
    tiny: Kwargs
    size: Size
    batch: int  # 2 where the pipeline does both halves of guidance in one call
    arguments: Callable[[FrozenDict, Size, Tensor, Noise], Kwargs]


def transformer(
    name: str,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    *,
    depth: int | None = None,
    tiny: bool = False,
    seed: int = 0,
) -> ModelMixin:
    """`depth` counts blocks of all kinds, which keep their proportion. The weights are drawn on the device."""
    architecture = ARCHITECTURES[name]
    widths = architecture.tiny if tiny else architecture.published
    config = widths | _depths(architecture, depth or (TINY_DEPTH if tiny else 0))
    with init_empty_weights():
        model = getattr(diffusers, architecture.model_class)(**config)
    generator = torch.Generator(device).manual_seed(seed)
    weights = {}
    for key, empty in model.named_parameters():
        stays_fp32 = set(key.split(".")) & set(model._keep_in_fp32_modules or ())  # as from_pretrained has it
        noise = torch.randn(
            empty.shape, generator=generator, device=device, dtype=torch.float32 if stays_fp32 else dtype
        )
        if empty.ndim > 1:
            weights[key] = noise.mul_((3 * empty[0].numel()) ** -0.5)  # the spread of nn.Linear's own
        else:
            weights[key] = noise.mul_(0.02).add_(key.endswith("weight"))  # a norm's weight, or a bias
    model.load_state_dict(weights, assign=True)
    return model.to(device).eval()


def _depths(architecture: Architecture, depth: int) -> dict[str, int]:
    published = architecture.depths
    if not depth:
        return published
    first, *others = published
    if not others:
        return {first: depth}
    # Two of each kind where there is room, so that each is repeated.
    share = max(round(depth * published[first] / sum(published.values())), min(2, depth // 2))
    return {first: share, others[0]: depth - share}


def name_of(model: ModelMixin) -> str | None:
    names = {architecture.model_class: name for name, architecture in ARCHITECTURES.items()}
    return names.get(type(model).__name__)


def step_arguments(
    name: str,
    model: ModelMixin,
    size: Size | None = None,
    *,
    batch: int | None = None,
    seed: int = 0,
    timestep: float = 500.0,
) -> Kwargs:
    architecture = ARCHITECTURES[name]
    generator = torch.Generator().manual_seed(seed)
    timesteps = torch.tensor(timestep, device=model.device).expand(batch or architecture.batch)

    def noise(*shape: int) -> Tensor:
        return torch.randn(len(timesteps), *shape, generator=generator).to(model.device, model.dtype)

    return architecture.arguments(model.config, size or architecture.size, timesteps, noise) | {"return_dict": False}


def _flux(config: FrozenDict, size: Size, timesteps: Tensor, noise: Noise) -> Kwargs:
    rows = size.height // 16
    columns = size.width // 16
    latents = noise(rows * columns, config.in_channels)
    return {
        "hidden_states": latents,
        "timestep": timesteps.to(latents.dtype) / 1000,
        "guidance": timesteps.new_full([1], 3.5).expand(len(timesteps)) if config.guidance_embeds else None,
        "pooled_projections": noise(config.pooled_projection_dim),
        "encoder_hidden_states": noise(size.text, config.joint_attention_dim),
        "txt_ids": latents.new_zeros(size.text, 3),
        "img_ids": torch.cartesian_prod(torch.arange(1), torch.arange(rows), torch.arange(columns)).to(latents),
        "joint_attention_kwargs": {},
    }


def _qwen_image_edit(config: FrozenDict, size: Size, timesteps: Tensor, noise: Noise) -> Kwargs:
    """The image to edit is as large as the result. The pipeline passes a mask only if some prompt is padded."""
    rows = size.height // 16
    columns = size.width // 16
    latents = noise(2 * rows * columns, config.in_channels)
    return {
        "hidden_states": latents,
        "timestep": timesteps.to(latents.dtype) / 1000,
        "guidance": None,
        "encoder_hidden_states_mask": _mask(size, timesteps).long() if len(timesteps) > 1 else None,
        "encoder_hidden_states": noise(size.text, config.joint_attention_dim),
        "img_shapes": [[(1, rows, columns), (1, rows, columns)]] * len(timesteps),
        "attention_kwargs": {},
    }


def _wan(config: FrozenDict, size: Size, timesteps: Tensor, noise: Noise) -> Kwargs:
    return {
        "hidden_states": noise(config.in_channels, (size.frames - 1) // 4 + 1, size.height // 8, size.width // 8),
        "timestep": timesteps.long(),
        "encoder_hidden_states": noise(size.text, config.text_dim),
        "attention_kwargs": None,
    }


def _ltx_video(config: FrozenDict, size: Size, timesteps: Tensor, noise: Noise) -> Kwargs:
    frames = (size.frames - 1) // 8 + 1
    rows = size.height // 32
    columns = size.width // 32
    return {
        "hidden_states": noise(frames * rows * columns, config.in_channels),
        "encoder_hidden_states": noise(size.text, config.caption_channels),
        "timestep": timesteps,
        "encoder_attention_mask": _mask(size, timesteps),
        "num_frames": frames,
        "height": rows,
        "width": columns,
        "rope_interpolation_scale": (8 / 25, 32, 32),
        "attention_kwargs": None,
    }


def _auraflow(config: FrozenDict, size: Size, timesteps: Tensor, noise: Noise) -> Kwargs:
    latents = noise(config.in_channels, size.height // 8, size.width // 8)
    return {
        "hidden_states": latents,
        "encoder_hidden_states": noise(size.text, config.joint_attention_dim),
        "timestep": (timesteps / 1000).to(latents.dtype),
        "attention_kwargs": None,
    }


def _mask(size: Size, timesteps: Tensor) -> Tensor:
    """The last prompt fills the length, and the others half of it."""
    mask = timesteps.new_ones(len(timesteps), size.text, dtype=torch.bool)
    mask[:-1, (size.text + 1) // 2 :] = False
    return mask


HEADS = {"num_attention_heads": 2, "attention_head_dim": 32}
ARCHITECTURES = {
    "flux": Architecture(  # FLUX.1 dev
        "FluxTransformer2DModel",
        depths={"num_layers": 19, "num_single_layers": 38},
        published={"guidance_embeds": True},
        tiny=HEADS
        | {
            "joint_attention_dim": 48,
            "pooled_projection_dim": 32,
            "guidance_embeds": True,
            "axes_dims_rope": (8, 12, 12),
        },
        size=Size(1024, 1024, text=512),
        batch=1,
        arguments=_flux,
    ),
    "qwen-image-edit": Architecture(
        "QwenImageTransformer2DModel",
        depths={"num_layers": 60},
        published={},
        tiny=HEADS | {"joint_attention_dim": 48, "axes_dims_rope": (8, 12, 12)},
        size=Size(1024, 1024, text=1400),  # most of the text's tokens describe the image
        batch=1,
        arguments=_qwen_image_edit,
    ),
    "wan": Architecture(  # Wan 2.1, 14B
        "WanTransformer3DModel",
        depths={"num_layers": 40},
        published={},
        tiny=HEADS | {"text_dim": 48, "ffn_dim": 160},
        size=Size(480, 832, text=512, frames=17),
        batch=1,
        arguments=_wan,
    ),
    "ltx-video": Architecture(  # 2B
        "LTXVideoTransformer3DModel",
        depths={"num_layers": 28},
        published={},
        tiny=HEADS | {"cross_attention_dim": 64, "caption_channels": 48},
        size=Size(512, 704, text=128, frames=161),
        batch=2,
        arguments=_ltx_video,
    ),
    "auraflow": Architecture(  # v0.3
        "AuraFlowTransformer2DModel",
        depths={"num_mmdit_layers": 4, "num_single_dit_layers": 32},
        published={"pos_embed_max_size": 9216},
        tiny=HEADS | {"joint_attention_dim": 64, "caption_projection_dim": 64},
        size=Size(1024, 1024, text=256),
        batch=2,
        arguments=_auraflow,
    ),
}
