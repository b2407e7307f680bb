"""The libraries' false alarms, which a command and its worker processes hide."""

import logging
import re
import warnings

# By logger, the messages that a correct run would print, or that our own error repeats.
NOISE = {
    "transformers.utils.import_utils": ["requires torchvision (not installed); falling back"],
    "diffusers.models.modeling_utils": ["should be kept in float32: []"],
    "diffusers.loaders.lora_base": ["No LoRA keys associated"],
    "diffusers.loaders.peft": ["No LoRA keys associated", "was unsuccessful with the following error"],
    "diffusers.loaders.single_file": ["no local configs were found"],
    "diffusers.pipelines.pipeline_utils": ["cannot run with `cpu` device"],  # float16 does, and an export needs it
    "torch.onnx._internal.exporter._registration": ["torchvision is not installed"],
}
# How the warnings of a correct run begin.
WARNINGS = (
    "`upcast_vae` is deprecated",  # SDXL's pipeline calls it itself
    "Already found a `peft_config`",  # as it should with a second --lora
    "# The axis name: ",  # an export's inputs share their batch size, as they should
    "Image size (",  # Pillow's, of an image that our own limit refuses
    "The `local_dir_use_symlinks` argument",  # diffusers passes it itself, for a model on the hub
    "`isinstance(treespec, LeafSpec)`",  # PyTorch calls it itself
)


def hide_noise() -> None:
    """For the rest of this process."""
    for start in WARNINGS:
        warnings.filterwarnings("ignore", re.escape(start))
    for name in NOISE:
        logging.getLogger(name).addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    return not any(phrase in record.getMessage() for phrase in NOISE[record.name])
