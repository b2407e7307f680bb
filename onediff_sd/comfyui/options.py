"""Which of a call's `transformer_options` a graph may depend on.

Most differ from one call, or one block, to the next, and each that a graph can read becomes a guard.
"""

import functools
from collections.abc import Callable
from typing import Any

Options = dict[str, Any]

ATTENTION = "optimized_attention_override"
PLACE = ("block", "block_index")
PATCHES = ("patches", "patches_replace")
NOT_FOR_PATCHES = ("easycache", "sample_sigmas")
BETWEEN_BLOCKS = {
    "emb_patch",
    "input_block_patch",
    "input_block_patch_after_skip",
    "middle_block_after_patch",
    "output_block_patch",
    "post_input",
}


class ChangingOption:
    """Takes an option's place in a trace. Code that reads it is not captured, and gets the real one in Python."""

    __slots__ = ()


class Patched:
    """Marks options whose patches may do anything with a tensor."""


def with_attention(options: Options, attention: Callable[..., object]) -> Options:
    """A copy that makes a model use this attention, unless a node has chosen another."""
    return {ATTENTION: functools.partial(_attend, attention)} | options


def _attend(
    attention: Callable[..., object], _default: Callable[..., object], *args: object, **kwargs: object
) -> object:
    return attention(*args, **kwargs)


def for_model(options: Options, is_known: bool) -> Options:
    """A known model reads its options only to call patches."""
    if is_known and not _overrides_attention(options) and not any(options.get(name) for name in PATCHES):
        return _unpatched(options)
    return _patched(options)


def for_block(options: Options, calls_patches: bool) -> Options:
    """Blocks that no patch reaches get equal options, and so share a graph."""
    patches = options.get("patches", {}).keys() - BETWEEN_BLOCKS
    replaced = [key for name, keys in options.get("patches_replace", {}).items() if name != "dit" for key in keys]
    is_reached = bool(patches) or any(key[:2] == options.get("block") for key in replaced)
    if (calls_patches and is_reached) or _overrides_attention(options):
        return _patched(options)
    return _unpatched({name: value for name, value in options.items() if name not in PLACE})


def _overrides_attention(options: Options) -> bool:
    return ATTENTION in options and getattr(options[ATTENTION], "func", None) is not _attend


def _unpatched(options: Options) -> Options:
    kept = {name: value for name, value in options.items() if name not in PATCHES}
    return {name: value if name == ATTENTION else ChangingOption() for name, value in kept.items()}


def _patched(options: Options) -> Options:
    withheld = {name: ChangingOption() for name in NOT_FOR_PATCHES if name in options}
    return options | withheld | {"(patched)": Patched()}
