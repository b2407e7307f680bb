"""Finds the blocks that a model repeats."""

from collections import Counter
from collections.abc import Iterable, Iterator

from torch import nn

from onediff_sd.errors import OneDiffError

Choice = nn.Module | type[nn.Module] | str
Blocks = Choice | Iterable[Choice]


def find_blocks(model: nn.Module, blocks: Blocks | None = None) -> list[nn.Module]:
    """Those chosen, else those that the model declares, else the repeated members of its lists.

    A choice is a block, a ModuleList of blocks, or a class or its name.
    """
    if blocks is None:
        found = _declared(model) or _repeated(model)
    else:
        choices = blocks if isinstance(blocks, Iterable) and not isinstance(blocks, str) else [blocks]
        found = [block for choice in choices for block in _chosen(model, choice)]
    if not found:
        raise OneDiffError(
            f"Found no repeated blocks in this {type(model).__name__}. Give them, or their classes, as `blocks`."
        )
    inner = {part for block in found for part in block.modules() if part is not block}
    return [block for block in dict.fromkeys(found) if block not in inner]


def _chosen(model: nn.Module, choice: Choice) -> list[nn.Module]:
    if isinstance(choice, nn.ModuleList):
        return [block for member in choice for block in _chosen(model, member)]
    parts = (module for module in model.modules() if module is not model)
    found = [part for part in parts if choice in (part, type(part), type(part).__name__)]
    if found:
        return found
    if isinstance(choice, nn.Module):
        what = f"this {type(choice).__name__}"
    else:
        what = getattr(choice, "__name__", repr(choice))
    raise OneDiffError(
        f"`blocks` names {what}, which is no part of the {type(model).__name__}. "
        "Give its own submodules, or their classes or class names."
    )


def _declared(model: nn.Module) -> list[nn.Module]:
    """diffusers' models name the classes of their blocks."""
    names = {name for module in model.modules() for name in getattr(type(module), "_repeated_blocks", ())}
    return [module for module in model.modules() if type(module).__name__ in names]


def _repeated(model: nn.Module) -> list[nn.Module]:
    members = list(_members(model))
    counts = Counter(map(type, members))
    return [member for member in members if counts[type(member)] > 1]


def _members(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists, but for single layers, whether or not an adapter wraps them."""
    for child in module.children():
        listed = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList)
        if not listed:
            yield from _members(child)
        elif list(child.children()) and not hasattr(child, "base_layer"):
            yield child
