"""ComfyUI's nodes. Only `nodes.py` and `patcher.py` import ComfyUI, and nothing here needs diffusers."""

import torch

from onediff_sd.errors import OneDiffError

# ComfyUI's Python gets this package without its dependencies, so pip has not checked.
if torch.__version__ < "2.9":
    raise OneDiffError(f"The OneDiff SD nodes need PyTorch 2.9 or later, and ComfyUI runs {torch.__version__}.")
