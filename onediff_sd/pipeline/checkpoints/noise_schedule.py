"""What a single file says of how its model was trained. With another schedule, the model generates noise."""

import inspect
import re

import diffusers
from diffusers import SchedulerMixin

from onediff_sd.errors import OneDiffError, notice_once
from onediff_sd.pipeline.checkpoints import unet
from onediff_sd.pipeline.checkpoints.families import FIRST_LAYER
from onediff_sd.pipeline.checkpoints.file import Checkpoint, Config, count_numbered

METADATA_KEYS = ("modelspec.prediction_type", "modelspec.predict_key")  # the standard's, and ComfyUI's
PREDICTION_TYPES = {"epsilon": "epsilon", "eps": "epsilon", "v": "v_prediction", "v_prediction": "v_prediction"}
V_IN_YAML = re.compile(rb"""^\s*parameterization:\s*["']?v\b""", re.MULTILINE)
SD2_V_PREDICTION_SPREAD = 0.09  # the threshold that ComfyUI uses


def build_scheduler(checkpoint: Checkpoint, config: Config) -> SchedulerMixin:
    """The scheduler of `config`, changed by what the file states."""
    edm = _edm_settings(checkpoint)
    settings = edm or _discrete_settings(checkpoint)
    scheduler_class = getattr(diffusers, config["_class_name"])
    if settings.keys() <= inspect.signature(scheduler_class).parameters.keys():
        return scheduler_class.from_config(config, **settings)
    if not edm:
        return diffusers.EulerDiscreteScheduler.from_config(config, **settings)
    if "edm_mean" in checkpoint.tensors:
        return diffusers.EDMDPMSolverMultistepScheduler(**settings)
    return diffusers.EDMEulerScheduler(**settings)


def latent_settings(checkpoint: Checkpoint) -> Config:
    """For the VAE. Playground 2.5 normalizes each channel of the latents."""
    if "edm_mean" not in checkpoint.tensors:
        return {}
    return {
        "latents_mean": checkpoint.tensors["edm_mean"].flatten().tolist(),
        "latents_std": checkpoint.tensors["edm_std"].flatten().tolist(),
        "scaling_factor": 0.5,
    }


def stated_prediction(checkpoint: Checkpoint) -> str | None:
    """A marker tensor wins over the metadata, which merging tools copy from whichever model came first."""
    if checkpoint.given_prediction:
        return checkpoint.given_prediction
    yaml = checkpoint.path.with_suffix(".yaml")
    if "v_pred" in checkpoint.tensors or (yaml.is_file() and V_IN_YAML.search(yaml.read_bytes())):
        return "v_prediction"
    for key in METADATA_KEYS:
        stated = checkpoint.metadata.get(key, "").strip().lower().replace("-", "_")
        if stated in PREDICTION_TYPES:
            return PREDICTION_TYPES[stated]
        if "flow" in stated:
            raise OneDiffError(f"{checkpoint.path} was trained by flow matching ({key}), which SD's pipelines lack.")
        if stated:
            notice_once(f"{checkpoint.path} has the {key} {stated[:40]!r}, which is unknown and ignored.")
    return None


def guess_sd2_prediction(checkpoint: Checkpoint) -> str:
    """Stability's SD 2 files state nothing. Training for v-prediction widened a bias in the last block."""
    weights = checkpoint.under(unet.PREFIX)
    last = count_numbered(weights, "output_blocks") - 1
    bias = weights.get(f"output_blocks.{last}.1.transformer_blocks.0.norm1.bias")
    inpaints = weights[FIRST_LAYER].shape[1] == 9
    if bias is None or inpaints:
        return "epsilon"
    return "v_prediction" if bias.float().std(correction=0) > SD2_V_PREDICTION_SPREAD else "epsilon"


def _edm_settings(checkpoint: Checkpoint) -> Config:
    tensors = checkpoint.tensors
    if "edm_mean" in tensors:  # Playground 2.5
        return {"prediction_type": "epsilon", "sigma_data": 0.5, "sigma_min": 0.002, "sigma_max": 80.0}
    if "edm_vpred.sigma_max" in tensors:  # CosXL
        return {
            "prediction_type": "v_prediction",
            "sigma_data": 1.0,
            "sigma_min": float(tensors.get("edm_vpred.sigma_min", 0.002)),
            "sigma_max": float(tensors["edm_vpred.sigma_max"]),
            "sigma_schedule": "exponential",
        }
    return {}


def _discrete_settings(checkpoint: Checkpoint) -> Config:
    settings: Config = {}
    if prediction := stated_prediction(checkpoint):
        settings["prediction_type"] = prediction
    if "ztsnr" in checkpoint.tensors:
        settings |= {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
    return settings
