"""Adapter files (LoRA, LoCon, DoRA, LoHa, LoKr and their kin) as changes of a pipeline's weights."""

from onediff_sd.generation.loras.switching import check_lora, set_loras

__all__ = ["check_lora", "set_loras"]
