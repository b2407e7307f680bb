"""What a text encoder can return, and which of that is exported."""

import re
from collections.abc import Iterable, Sequence

from torch import Tensor, nn
from transformers import PreTrainedModel

from onediff_sd.errors import OneDiffError

Axes = tuple[int | str, ...]  # a name stands for any size
Outputs = dict[str, Axes]

POOLED = {"CLIPTextModel": "pooler_output", "CLIPTextModelWithProjection": "text_embeds"}


def choose(encoders: dict[str, PreTrainedModel], chosen: Sequence[str], with_hidden_states: bool) -> dict[str, Outputs]:
    """Each encoder returns those of `chosen` that it has. Without any, it returns what Optimum's export does."""
    offers = {name: _offered(encoder) for name, encoder in encoders.items()}
    if not chosen:
        unwanted = ("normed_",) if with_hidden_states else ("normed_", "hidden_states.")
        return {
            name: {output: axes for output, axes in offer.items() if not output.startswith(unwanted)}
            for name, offer in offers.items()
        }

    choices = " ".join(f"{name} has {_summary(encoder)}." for name, encoder in encoders.items())
    outputs: dict[str, Outputs] = {name: {} for name in encoders}
    for given in chosen:
        found = False
        for name, encoder in encoders.items():
            output = _from_start(given, encoder)
            if output in offers[name]:
                outputs[name][output] = offers[name][output]
                found = True
        if not found:
            raise OneDiffError(f"No text encoder has the output {given!r}. {choices}")
    for name in encoders:
        if not outputs[name]:
            raise OneDiffError(f"None of the chosen outputs is one of {name}. {choices}")
    return outputs


def compute(encoder: PreTrainedModel, input_ids: Tensor, names: Iterable[str]) -> list[Tensor]:
    result = encoder(input_ids, output_hidden_states=True)

    def output(name: str) -> Tensor:
        kind, _, layer = name.partition(".")
        if not layer:
            return result[name]
        state = result.hidden_states[int(layer)]
        return state if kind == "hidden_states" else _final_norm(encoder)(state)

    return list(map(output, names))


def _offered(encoder: PreTrainedModel) -> Outputs:
    config = encoder.config
    kind = type(encoder).__name__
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


def _from_start(output: str, encoder: PreTrainedModel) -> str:
    """`hidden_states.-2` of twelve layers is `hidden_states.11`, as in Python."""
    count = encoder.config.num_hidden_layers + 1  # the embeddings are the first
    return re.sub(r"(?<=\.)-[0-9]{1,4}$", lambda index: str(count + int(index[0])), output)


def _summary(encoder: PreTrainedModel) -> str:
    layers = f".0 to .{encoder.config.num_hidden_layers}"
    names = [re.sub(r"\.[0-9]+", layers, output) for output in _offered(encoder)]
    return ", ".join(dict.fromkeys(names))


def _final_norm(encoder: PreTrainedModel) -> nn.Module:
    return next(module for name, module in encoder.named_modules() if name.endswith("final_layer_norm"))
