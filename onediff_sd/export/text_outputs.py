"""What a text encoder can return, and which of that is exported."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from onediff_sd.errors import OneDiffError

Outputs = dict[str, tuple[int | str, ...]]  # by name, the axes

POOLED = {"CLIPTextModel": "pooler_output", "CLIPTextModelWithProjection": "text_embeds"}


def choose(encoders: dict[str, Any], chosen: Sequence[str], with_hidden_states: bool) -> dict[str, Outputs]:
    """Each encoder returns those of `chosen` that it has. Without any, it returns what Optimum's export does."""
    offers = {name: _offered(encoder) for name, encoder in encoders.items()}
    if not chosen:
        unwanted = ("normed_",) if with_hidden_states else ("normed_", "hidden_states.")
        return {
            name: {o: axes for o, axes in offer.items() if not o.startswith(unwanted)} for name, offer in offers.items()
        }

    wanted = {name: [_from_start(output, encoder) for output in chosen] for name, encoder in encoders.items()}
    choices = " ".join(f"{name} has {_summary(encoder)}." for name, encoder in encoders.items())
    for index, output in enumerate(chosen):
        if not any(wanted[name][index] in offers[name] for name in encoders):
            raise OneDiffError(f"No text encoder has the output {output!r}. {choices}")
    outputs = {name: {o: offer[o] for o in wanted[name] if o in offer} for name, offer in offers.items()}
    for name in encoders:
        if not outputs[name]:
            raise OneDiffError(f"None of the chosen outputs is one of {name}. {choices}")
    return outputs


def compute(encoder: Any, input_ids: Tensor, names: Iterable[str]) -> list[Tensor]:
    result = encoder(input_ids, output_hidden_states=True)

    def output(name: str) -> Tensor:
        kind, _, layer = name.partition(".")
        if not layer:
            return result[name]
        state = result.hidden_states[int(layer)]
        return state if kind == "hidden_states" else _final_norm(encoder)(state)

    return list(map(output, names))


def _offered(encoder: Any) -> Outputs:
    config, kind = encoder.config, type(encoder).__name__
    tokens = ("batch_size", "sequence_length", config.hidden_size)
    outputs: Outputs = {"last_hidden_state": tokens}
    if kind not in POOLED:
        return outputs
    if POOLED[kind] == "text_embeds":  # pipelines take the first output by position
        outputs = {"text_embeds": ("batch_size", config.projection_dim)} | outputs
    else:
        outputs["pooler_output"] = ("batch_size", config.hidden_size)
    layers = range(config.num_hidden_layers + 1)
    return outputs | {f"{prefix}hidden_states.{layer}": tokens for prefix in ("", "normed_") for layer in layers}


def _from_start(output: str, encoder: Any) -> str:
    """`hidden_states.-2` of twelve layers is `hidden_states.11`, as in Python."""
    return re.sub(r"(?<=\.)-[0-9]{1,4}$", lambda end: str(encoder.config.num_hidden_layers + 1 + int(end[0])), output)


def _summary(encoder: Any) -> str:
    names = dict.fromkeys(
        re.sub(r"\.[0-9]+", f".0 to .{encoder.config.num_hidden_layers}", o) for o in _offered(encoder)
    )
    return ", ".join(names)


def _final_norm(encoder: Any) -> Any:
    return next(module for name, module in encoder.named_modules() if name.endswith("final_layer_norm"))
