"""Chooses among the copies of its weights that a folder or repository holds, from the files' names alone."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

import torch

WEIGHTS = re.compile(
    r"(?:(?P<part>[^/]+)/)?(?:diffusion_pytorch_model|pytorch_model|model)"
    r"(?:\.(?P<variant>fp16|bf16))?(?:-\d{5}-of-\d{5})?\.(?P<format>safetensors|bin)"
)
# The best first. None is the plain copy: another 16-bit format than the one asked for would be rounded twice.
PREFERRED: dict[torch.dtype, tuple[str | None, ...]] = {
    torch.float16: ("fp16", None, "bf16"),
    torch.bfloat16: ("bf16", None, "fp16"),
}
OTHERWISE = (None, "fp16", "bf16")


def choose_variant(names: Iterable[str], parts: Collection[str], dtype: torch.dtype) -> str | None:
    """The `variant` to load these parts with. A part is a folder's name, or "" for the top one.

    It must have every part. Then safetensors win over pickles, and then the precision decides.
    """
    formats: dict[str, dict[str | None, set[str]]] = defaultdict(lambda: defaultdict(set))  # by part and variant
    for match in filter(None, map(WEIGHTS.fullmatch, names)):
        part = match["part"] or ""
        if part in parts:
            formats[part][match["variant"]].add(match["format"])

    def faults(variant: str | None) -> tuple[int, int]:
        # diffusers takes the plain copy of a part that lacks the variant.
        loaded = [copies.get(variant) or copies.get(None, set()) for copies in formats.values()]
        return loaded.count(set()), loaded.count({"bin"})

    present = {None} | {variant for copies in formats.values() for variant in copies}
    return min((variant for variant in PREFERRED.get(dtype, OTHERWISE) if variant in present), key=faults)
