"""ComfyUI loads this folder. The nodes themselves come from the installed onediff_sd package."""

from onediff_sd.comfyui.nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
