"""The two nodes: one for a diffusion model, one for a VAE."""

import copy
import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy.ldm.modules.attention import attention_pytorch
from comfy.ldm.modules.diffusionmodules.model import AttnBlock, pytorch_attention
from comfy.model_patcher import ModelPatcher
from comfy.model_sampling import CONST
from comfy.patcher_extension import CallbacksMP, WrappersMP
from comfy.sd import VAE

from onediff_sd.comfyui.denoiser import Denoiser, DenoiserWrapper
from onediff_sd.comfyui.graphs import compile_saving
from onediff_sd.comfyui.hints import family_of
from onediff_sd.comfyui.patcher import TwinPatcher, Unsupported, twin_patcher
from onediff_sd.comfyui.probes import decoder_probe, denoiser_probe
from onediff_sd.errors import OneDiffError, log, notice_once

KEY = "onediff_sd"
BITS = ["8", "16"]
BITS_HELP = "8 runs the layers that suit it in int8. 16 keeps the model's own precision."
INTERVAL_HELP = "1 runs every step in full. At 2 or more, most steps reuse the deep blocks, and some detail is lost."


class AccelerateModel:
    DESCRIPTION = "Compiles a diffusion model, and can run it at 8 bits. LoRAs, ControlNets and patches keep working."
    CATEGORY = "OneDiff SD"
    FUNCTION = "accelerate"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, object]:
        inputs = {
            "model": ("MODEL",),
            "bits": (BITS, {"default": "8", "tooltip": BITS_HELP}),
            "cache_interval": ("INT", {"default": 1, "min": 1, "max": 10, "tooltip": INTERVAL_HELP}),
        }
        return {"required": inputs}

    def accelerate(self, model: ModelPatcher, bits: str, cache_interval: int) -> tuple[ModelPatcher]:
        try:
            if not hasattr(model.model.diffusion_model, "_forward"):
                raise Unsupported("ComfyUI has no wrapper for its kind")
            patcher = twin_patcher(model, int(bits), functools.partial(_prepare_denoiser, int(bits)))
        except Unsupported as reason:
            log.warning("This model is not accelerated, because %s.", reason)
            return (model,)
        base = weakref.proxy(patcher.model)
        can_run = functools.partial(_is_fully_loaded, base)
        is_flow = functools.partial(_is_flow, base)
        wrapper = DenoiserWrapper(patcher.twin.compiled[0], can_run, is_flow, cache_interval)
        patcher.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, KEY, wrapper)
        patcher.add_callback_with_key(CallbacksMP.ON_CLEANUP, KEY, wrapper.finish)
        return (patcher,)


class AccelerateVae:
    DESCRIPTION = "Compiles a VAE, and can run its decoder at 8 bits."
    CATEGORY = "OneDiff SD"
    FUNCTION = "accelerate"
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, object]:
        return {"required": {"vae": ("VAE",), "bits": (BITS, {"default": "16", "tooltip": BITS_HELP})}}

    def accelerate(self, vae: VAE, bits: str) -> tuple[VAE]:
        vae.throw_exception_if_invalid()
        try:
            if vae.latent_dim != 2 or not family_of(getattr(vae.first_stage_model, "decoder", None)):
                raise Unsupported("it is not of the kind that Stable Diffusion and Flux have")
            patcher = twin_patcher(vae.patcher, int(bits), functools.partial(_prepare_vae, int(bits), vae.vae_dtype))
        except Unsupported as reason:
            log.warning("This VAE is not accelerated, because %s.", reason)
            return (vae,)
        accelerated = copy.copy(vae)
        accelerated.patcher = patcher
        accelerated.first_stage_model = patcher.model
        accelerated.get_sd = vae.get_sd  # what the nodes that save a VAE write
        accelerated.disable_offload = True  # a graph needs all its weights on the GPU
        return (accelerated,)


def _prepare_denoiser(bits: int, patcher: TwinPatcher) -> None:
    base = patcher.model
    if bits == 8:
        dtype = base.manual_cast_dtype or base.get_dtype()
        probe = denoiser_probe(base.diffusion_model, base.model_config.unet_config, patcher.load_device, dtype)
        _plan(patcher, "diffusion_model", probe, dtype)
    denoiser = Denoiser(base.diffusion_model, attention_pytorch)
    patcher.twin.compiled.append(compile_saving(denoiser, _graph_prefix(base, bits)))


def _prepare_vae(bits: int, dtype: torch.dtype, patcher: TwinPatcher) -> None:
    vae = patcher.model
    for block in vae.modules():
        if isinstance(block, AttnBlock):  # see `Denoiser`
            block.optimized_attention = pytorch_attention
        if getattr(block, "fused_norm", False):  # newer releases would run their own kernels, in place
            block.fused_norm = False
    if bits == 8:
        _plan(patcher, "decoder", decoder_probe(vae.decoder, patcher.load_device, dtype), dtype)
    # A CUDA graph would gain little on such large kernels, and keep their working memory from the sampler.
    vae.decoder = compile_saving(vae.decoder, _graph_prefix(vae, bits), use_graph=False)
    vae.encoder = compile_saving(vae.encoder, _graph_prefix(vae, bits), use_graph=False)
    patcher.twin.compiled += [vae.decoder, vae.encoder]


def _plan(patcher: TwinPatcher, part: str, probe: Callable[[], object] | None, dtype: torch.dtype) -> None:
    name = type(patcher.model).__name__
    if probe is None:
        log.warning("%s stays at 16 bits: 8 bits are for Stable Diffusion's UNets and for Flux.", name)
        return
    patcher.load_for_checking()
    try:
        patcher.twin.weights.plan(part, probe, dtype)
    except OneDiffError as error:
        log.warning("%s stays at 16 bits. %s", name, error)
    else:
        log.info("%s runs %d layers at 8 bits.", name, len(patcher.twin.weights.gains))


def _graph_prefix(model: torch.nn.Module, bits: int) -> Path:
    return Path(folder_paths.get_user_directory(), KEY, f"{type(model).__name__}-{bits}")


def _is_fully_loaded(model: Any) -> bool:
    if model.model_lowvram:
        notice_once("The model does not fit in the GPU's free memory, so it runs as it would without the node.")
    return not model.model_lowvram


def _is_flow(model: Any) -> bool:
    return isinstance(model.model_sampling, CONST)


NODE_CLASS_MAPPINGS = {"OneDiffSDModel": AccelerateModel, "OneDiffSDVAE": AccelerateVae}
NODE_DISPLAY_NAME_MAPPINGS = {
    "OneDiffSDModel": "Accelerate Model (OneDiff SD)",
    "OneDiffSDVAE": "Accelerate VAE (OneDiff SD)",
}
