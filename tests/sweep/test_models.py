"""Each of diffusers' model classes against its plain self, in float and at 8 bits."""

import pytest
import torch
from torch.utils import _pytree as pytree

import onediff_sd as od
from onediff_sd.quant.calibration.data_free import plan_without_calibration
from onediff_sd.quant.layers import quantize_module, quantized_copy
from tests.models import relative_error
from tests.sweep import tiny
from tests.sweep.arithmetic import eager_flops

# All others are one graph.
IN_PARTS = {
    "AutoencoderKLQwenImage",
    "AutoencoderKLWan",
    "GlmImageTransformer2DModel",
    "HiDreamImageTransformer2DModel",
    "HunyuanVideo15Transformer3DModel",
    "Lumina2Transformer2DModel",
    "MochiTransformer3DModel",
    "OmniGenTransformer2DModel",
}
# No Linear or Conv2d layer in these reads a norm, an activation or an attention.
NO_8_BITS = {"AutoencoderKLCogVideoX", "AutoencoderKLLTXVideo", "AutoencoderOobleck"}

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:In CPU autocast")


class Subject:
    def __init__(self, name):
        self.name = name
        self.plain = tiny.model(name)
        self.model = tiny.model(name)
        if name in tiny.AUTOENCODERS:
            self.model.encoder = od.oneflow_compile(self.model.encoder)
            self.model.decoder = od.oneflow_compile(self.model.decoder)
            self.compiled = [self.model.encoder, self.model.decoder]
        else:
            self.model = od.oneflow_compile(self.model)
            self.compiled = [self.model]

    @torch.no_grad()
    def run(self, model, seed):
        """All its outputs, in one row."""
        arguments = tiny.arguments(self.name, seed)
        if self.name == "VQModel":  # its codebook would make a jump of any rounding
            outputs = model.decode(model.encode(arguments["sample"]).latents, force_not_quantize=True)
        else:
            outputs = model(**arguments)
        return torch.cat([x.flatten() for x in pytree.tree_leaves(outputs) if torch.is_tensor(x)])

    def captures(self):
        return [reason for module in self.compiled for reason in module.graph_stats().captures]

    def obstacle(self):
        return next(filter(None, (module.graph_stats().obstacle for module in self.compiled)), None)


@pytest.fixture(scope="module", params=tiny.MODELS)
def subject(request):
    return Subject(request.param)


def test_it_equals_its_plain_self(subject, record_property):
    def check(seed):
        assert relative_error(subject.run(subject.model, seed), subject.run(subject.plain, seed)) < 1e-4

    check(0)
    check(1)  # some set a table up in their first call
    captures = subject.captures()
    check(2)
    compiled = 1 - eager_flops(lambda: subject.run(subject.model, 3)) / eager_flops(
        lambda: subject.run(subject.plain, 3)
    )
    record_property("compiled", compiled)
    record_property("obstacle", subject.obstacle())
    record_property("captures", len(captures))
    assert subject.captures() == captures
    assert bool(subject.obstacle()) == (subject.name in IN_PARTS), subject.obstacle()
    assert compiled > (0.5 if subject.name in IN_PARTS else 0.99)  # a VAE has two small layers outside its halves


def test_at_8_bits(subject, record_property):
    def plan():
        return plan_without_calibration(subject.plain, lambda: subject.run(subject.plain, 0))

    if subject.name in NO_8_BITS:
        with pytest.raises(od.OneDiffError, match="suits 8 bits"):
            plan()
        return
    calibration = plan()
    quantize_module(subject.model, calibration)
    expected = subject.run(subject.plain, 1)
    error = relative_error(subject.run(subject.model, 1), expected)
    record_property("layers", len(calibration.layers))
    record_property("error", error)
    uncompiled_error = relative_error(subject.run(quantized_copy(subject.plain, calibration), 1), expected)
    assert uncompiled_error / 2 < error < min(2 * uncompiled_error, 0.1)
