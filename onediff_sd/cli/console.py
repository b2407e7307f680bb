"""What a command shows on standard error: our progress and notices, without the libraries' false alarms."""

import contextlib
import logging
import re
import sys
import warnings
from collections.abc import Iterator

from tqdm import tqdm

from onediff_sd.errors import log

# By logger, the messages that a correct run would print, or that our own error repeats.
NOISE = {
    "transformers.utils.import_utils": ["requires torchvision (not installed); falling back"],
    "diffusers.models.modeling_utils": ["should be kept in float32: []"],
    "diffusers.loaders.lora_base": ["No LoRA keys associated"],
    "diffusers.loaders.peft": ["No LoRA keys associated", "was unsuccessful with the following error"],
    "diffusers.pipelines.pipeline_utils": ["cannot run with `cpu` device"],  # float16 does, and an export needs it
    "torch.onnx._internal.exporter._registration": ["torchvision is not installed"],
}
# How the warnings of a correct run begin.
WARNINGS = (
    "`upcast_vae` is deprecated",  # SDXL's pipeline calls it itself
    "Already found a `peft_config`",  # as it should with a second --lora
    "# The axis name: ",  # an export's inputs share their batch size, as they should
    "`isinstance(treespec, LeafSpec)`",  # PyTorch calls it itself
)


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


def _is_news(record: logging.LogRecord) -> bool:
    return not any(phrase in record.getMessage() for phrase in NOISE[record.name])


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    for start in WARNINGS:
        warnings.filterwarnings("ignore", re.escape(start))
    with contextlib.ExitStack() as undo:
        for logger in map(logging.getLogger, NOISE):
            logger.addFilter(_is_news)
            undo.callback(logger.removeFilter, _is_news)
        undo.callback(log.setLevel, log.level)
        log.setLevel(logging.INFO)
        log.addHandler(handler := _AboveProgressBars())
        undo.callback(log.removeHandler, handler)
        yield
