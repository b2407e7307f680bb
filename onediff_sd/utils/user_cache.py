"""Where results are kept for later runs, whatever their working directory."""

import os
from pathlib import Path

from huggingface_hub import constants


def user_cache() -> Path:
    return Path(os.environ.get("ONEDIFF_SD_CACHE") or Path(constants.HF_ASSETS_CACHE, "onediff_sd"))
