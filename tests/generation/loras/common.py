import torch
from safetensors.torch import save_file

from onediff_sd.generation.loras.switching import components_of


def save(path, tensors, **metadata):
    save_file({key: tensor.detach().contiguous().clone() for key, tensor in tensors.items()}, path, metadata or None)
    return path


def weights_of(pipe):
    """A copy of all that an adapter may change."""
    modules = {name: module for name, module in components_of(pipe).items() if module is not None}
    return {
        f"{name}.{key}": tensor.to("cpu", copy=True)
        for name, module in modules.items()
        for key, tensor in module.state_dict().items()
    }


def assert_weights(pipe, expected, atol=0):
    actual = weights_of(pipe)
    assert actual.keys() == expected.keys()
    assert not [key for key in actual if not torch.allclose(actual[key], expected[key], rtol=0, atol=atol)]


def factors(weight, rank=2):
    """A LoRA's down and up for this weight, and their product."""
    down = torch.randn(rank, *weight.shape[1:]) * 0.1
    up = torch.randn(len(weight), rank, *[1] * (weight.ndim - 2)) * 0.1
    return down, up, (up.flatten(1) @ down.flatten(1)).view(weight.shape)


def kohya(name, down, up, alpha=None):
    tensors = {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up}
    return tensors if alpha is None else tensors | {f"{name}.alpha": torch.tensor(float(alpha))}
