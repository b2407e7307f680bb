"""Every way of putting other weights into a compiled model, and of taking them out."""

import diffusers
import pytest
import torch

from tests import models
from tests.scenarios.twins import generate


def copy_data(module, state):
    for name, parameter in module.named_parameters():
        parameter.data.copy_(state[name])


def set_data(module, state):
    for name, parameter in module.named_parameters():
        parameter.data = state[name]


def new_parameters(module, state):
    for name, value in state.items():
        layer, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(layer), attribute, torch.nn.Parameter(value))


WRITES = {
    "load_state_dict": lambda module, state: module.load_state_dict(state),
    "assign": lambda module, state: module.load_state_dict(state, assign=True),
    "copy_data": copy_data,
    "set_data": set_data,
    "new_parameters": new_parameters,
}


def switch(twins, part, write, seed=0):
    """A change that gives both pipelines the same float weights, each in tensors of its own."""
    state = models.fine_tuned(getattr(twins.plain, part), seed)
    return lambda pipe: write(getattr(pipe, part), {name: value.clone() for name, value in state.items()})


def eight_bit_layers(unet):
    return [name for name, parameter in unet.named_parameters() if hasattr(parameter, "int8")]


@pytest.mark.parametrize("way", WRITES)
def test_switching_checkpoint(twins, way):
    layers = eight_bit_layers(twins.tested.unet)
    twins.check(fresh=False)
    twins.change(switch(twins, "text_encoder", WRITES[way]))
    twins.follow(switch(twins, "vae", WRITES[way]), fresh=False)
    twins.follow(switch(twins, "unet", WRITES[way]))
    assert eight_bit_layers(twins.tested.unet) == layers
    assert bool(layers) == (twins.bits == 8)


def test_switching_checkpoint_under_an_adapter(twins):
    def write_base_layers(pipe):
        for name, parameter in pipe.unet.named_parameters():
            if "base_layer" in name:
                parameter.data.copy_(state[name])

    twins.change(lambda pipe: pipe.load_lora_weights(models.lora(pipe.unet, ("to_q", "conv1", "conv2"))))
    twins.check()
    state = models.fine_tuned(twins.plain.unet)
    twins.follow(write_base_layers)


def test_a_saved_pipeline_generates_the_same_in_plain_diffusers(twins, tmp_path):
    twins.change(switch(twins, "unet", WRITES["load_state_dict"]))
    image = twins.check()
    twins.tested.save_pretrained(tmp_path)
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path, torch_dtype=twins.dtype).to(twins.device)
    assert [type(part) for part in loaded.components.values()] == list(map(type, twins.plain.components.values()))
    assert models.relative_error(generate(loaded), image) < twins.tolerance
