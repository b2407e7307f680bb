"""Nodes for the tests: ComfyUI's own model classes, small and with random weights, and a way to see results."""

import gc

import comfy.cldm.cldm
import comfy.controlnet
import comfy.sd
import torch
from comfy import model_management, supported_models
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

WIDTH = 64
UNET = {
    "image_size": 32,
    "in_channels": 4,
    "model_channels": WIDTH,
    "channel_mult": [1, 2],
    "num_res_blocks": [1, 1],
    "transformer_depth": [1, 1],
    "transformer_depth_output": [1, 1, 1, 1],
    "transformer_depth_middle": 1,
    "use_spatial_transformer": True,
    "context_dim": WIDTH,
    "legacy": False,
}
SDXL = {"use_linear_in_transformer": True, "num_classes": "sequential", "adm_in_channels": WIDTH + 6 * 256}
FLUX = {
    "image_model": "flux",
    "in_channels": 16,
    "out_channels": 16,
    "patch_size": 2,
    "vec_in_dim": WIDTH,
    "context_in_dim": WIDTH,
    "hidden_size": 128,
    "mlp_ratio": 4.0,
    "num_heads": 2,
    "depth": 1,
    "depth_single_blocks": 2,
    "axes_dim": [8, 28, 28],
    "theta": 10000,
    "qkv_bias": True,
    "guidance_embed": True,
}
FAMILIES = {
    "sd15": (supported_models.SD15, UNET | {"out_channels": 4}),
    "sdxl": (supported_models.SDXL, UNET | SDXL | {"out_channels": 4}),
    "flux": (supported_models.Flux, FLUX),
}
VAE = {
    "double_z": True,
    "z_channels": 4,
    "resolution": 64,
    "in_channels": 3,
    "out_ch": 3,
    "ch": 32,
    "ch_mult": [1, 1, 2, 2],
    "num_res_blocks": 1,
    "attn_resolutions": [],
}

NODE_CLASS_MAPPINGS = {}
predictions = []
schedule = {}


def node(returns, optional=None, **inputs):
    """Makes a node of a function. One that returns no type is an output, whose result the server reports."""

    def register(function):
        def run(self, **arguments):
            result = function(**arguments)
            return (result,) if returns else {"ui": {"report": [result]}}

        def types(given):
            return {name: (kind,) for name, kind in given.items()}

        members = {
            "INPUT_TYPES": classmethod(lambda _: {"required": types(inputs), "optional": types(optional or {})}),
            "RETURN_TYPES": (returns,) if returns else (),
            "OUTPUT_NODE": not returns,
            "FUNCTION": "run",
            "run": run,
        }
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), members)
        return function

    return register


def randomized(module):
    generator = torch.Generator().manual_seed(1)
    for name, weight in module.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1:
            weight.copy_(noise / weight[0].numel() ** 0.5)
        else:
            weight.copy_(0.1 * noise + (not name.endswith("bias")))
    return module


@node("MODEL", family="STRING", storage="STRING")
def miniature_model(family, storage):
    kind, unet_config = FAMILIES[family]
    config = kind(unet_config)
    config.set_inference_dtype(getattr(torch, storage), None if storage == "float32" else torch.float32)
    model = config.get_model({})
    randomized(model.diffusion_model)
    return ModelPatcher(model, model_management.get_torch_device(), model_management.unet_offload_device())


@node("CONTROL_NET")
def miniature_controlnet():
    model = comfy.cldm.cldm.ControlNet(**UNET, hint_channels=3, num_heads=8)
    return comfy.controlnet.ControlNet(randomized(model), load_device=model_management.get_torch_device())


@node("VAE")
def miniature_vae():
    vae = comfy.sd.VAE(sd={}, config={"params": {"embed_dim": 4, "ddconfig": VAE}})
    randomized(vae.first_stage_model)
    return vae


@node("CONDITIONING", seed="INT", tokens="INT")
def random_prompt(seed, tokens):
    generator = torch.Generator().manual_seed(seed)
    text = torch.randn(1, tokens, WIDTH, generator=generator)
    return [[text, {"pooled_output": torch.randn(1, WIDTH, generator=generator)}]]


@node("MODEL", model="MODEL", run="INT")
def record_predictions(model, run):
    """`run` keeps ComfyUI from answering out of its cache."""

    def record(executor, x, *args, **kwargs):
        denoised = executor(x, *args, **kwargs)
        predictions.append(x - denoised)
        for wrapper in wrappers:
            if wrapper._steps:
                schedule["sigmas"] = args[-1]["sample_sigmas"][:-1].tolist()
                schedule["full_steps"] = wrapper._steps._cache.full_steps
        return denoised

    predictions.clear()
    schedule.clear()
    wrappers = model.get_wrappers(WrappersMP.DIFFUSION_MODEL, "onediff_sd")
    model = model.clone()
    model.add_wrapper(WrappersMP.APPLY_MODEL, record)
    return model


@node("MODEL", model="MODEL", mode="STRING")
def set_padding(model, mode):
    """In place, as the nodes for seamless tiles do."""
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = mode
    return model.clone()


@node("MODEL", model="MODEL", path="STRING")
def replace_linear(model, path):
    old = model.get_model_object(path)
    new = type(old)(old.in_features, old.out_features)
    weight = torch.randn(new.weight.shape, generator=torch.Generator().manual_seed(0))
    new.load_state_dict({"weight": weight / 5, "bias": torch.zeros(old.out_features)})
    model = model.clone()
    model.add_object_patch(path, new)
    return model


@node("MODEL", model="MODEL", free="INT")
def short_of_memory(model, free):
    """Loads it as ComfyUI does when only so many bytes are free, which never happens on a CPU."""

    def prepare(executor, patcher, *args, **kwargs):
        result = executor(patcher, *args, **kwargs)
        patcher.detach()
        patcher.partially_load(patcher.load_device, free)
        return result

    model = model.clone()
    model.add_wrapper(WrappersMP.PREPARE_SAMPLING, prepare)
    return model


@node(None, optional={"latent": "LATENT", "image": "IMAGE", "model": "MODEL", "vae": "VAE"}, run="INT")
def report(run, latent=None, image=None, model=None, vae=None):
    patcher = vae.patcher if vae else model
    values = latent["samples"] if latent else image
    found = {"loaded": patcher.loaded_size(), "size": patcher.model_size()}
    if values is not None:
        found["values"] = values.tolist()
    if latent and predictions:
        found["prediction"] = predictions[0].tolist()
        found["calls"] = len(predictions)
        found |= schedule
    if values is None:
        gc.collect()
        found["int8_alive"] = sum(type(x).__name__ == "Int8Weight" for x in gc.get_objects())
    found["int8"] = sum(hasattr(weight, "int8") for weight in patcher.model.parameters())
    if hasattr(patcher, "twin"):
        stats = patcher.twin.compiled[0].graph_stats()
        found |= {"captures": stats.captures, "obstacle": stats.obstacle, "rebinds": stats.rebinds}
    return found
