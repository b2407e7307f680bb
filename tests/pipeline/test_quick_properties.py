import pytest
import torch
from diffusers.models import modeling_utils

import onediff_sd as od
from tests import models


@pytest.fixture
def unets():
    plain = models.unet()
    return plain, od.oneflow_compile(plain)


def test_a_compiled_model_follows_its_weights_without_the_search(unets, monkeypatch):
    _, compiled = unets
    compiled.to("meta", torch.float16)
    for search in ("get_parameter_dtype", "get_parameter_device"):
        monkeypatch.delattr(modeling_utils, search)
    assert (compiled.dtype, compiled.device) == (torch.float16, torch.device("meta"))


def test_a_hook_deep_inside_still_has_its_say(unets):
    plain, compiled = unets
    plain.enable_layerwise_casting(torch.float8_e4m3fn, compute_dtype=torch.bfloat16)
    assert compiled.dtype == plain.dtype == torch.bfloat16
