"""8 bits stay in the layers that diffusers makes from 8-bit ones."""

import copy
import pickle

import diffusers
import pytest
import torch

import onediff_sd as od
from onediff_sd.quant.calibration.data_free import plan_without_calibration
from onediff_sd.quant.layers import quantize_module
from onediff_sd.quant.selection import layers_of
from onediff_sd.quant.weights.tensor import QuantizedWeight
from tests import models
from tests.models import relative_error
from tests.scenarios.twins import denoise, notices, unet_inputs
from tests.sweep import tiny


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def calibration():
    unet = models.unet()
    return plan_without_calibration(unet, lambda: unet(*unet_inputs(unet)))


@pytest.fixture
def unet(calibration):
    unet = models.unet()
    quantize_module(unet, calibration)
    return unet


def weights_at_8_bits(module):
    layers = layers_of(module).items()
    return {name: layer.weight.int8 for name, layer in layers if isinstance(layer.weight, QuantizedWeight)}


def assert_fused_exactly(model):
    weights = weights_at_8_bits(model)
    attentions = [name.removesuffix("q") for name in weights if name.endswith("attn1.to_q")]
    assert attentions
    for name in attentions:
        parts = torch.cat([weights[name + part].dequantize() for part in "qkv"])
        assert torch.equal(weights[name + "qkv"].dequantize(), parts)


def motion_adapter():
    return diffusers.MotionAdapter(
        block_out_channels=(16, 32), motion_layers_per_block=1, motion_norm_num_groups=4, motion_num_attention_heads=2
    )


def test_fused_projections_have_the_same_integers(unet, device):
    before = denoise(unet.to(device), *unet_inputs(unet))
    unet = od.oneflow_compile(unet)
    unet.fuse_qkv_projections()
    assert_fused_exactly(unet)
    assert relative_error(denoise(unet, *unet_inputs(unet)), before) < 0.03
    assert not any(isinstance(weight, QuantizedWeight) for weight in unet.state_dict().values())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda unet: pickle.loads(pickle.dumps(unet))])
def test_a_copy_fuses_its_own_projections(unet, duplicate):
    twin = duplicate(unet)
    twin.fuse_qkv_projections()
    assert_fused_exactly(twin)
    assert not any(name.endswith("to_qkv") for name in layers_of(unet))


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_projections_that_were_fused_before_quantizing(calibration, format):
    unet = models.unet()
    unet.fuse_qkv_projections()
    quantize_module(unet, calibration, format)
    assert_fused_exactly(unet)


def test_a_transformer_that_fuses_in_its_own_way():
    name = "WanTransformer3DModel"
    wan = tiny.model(name)
    quantize_module(wan, plan_without_calibration(wan, lambda: wan(**tiny.arguments(name, 0))))
    wan.fuse_qkv_projections()
    assert_fused_exactly(wan)


def test_parts_that_differ_are_fused_as_floats_with_a_notice(unet):
    attention = unet.mid_block.attentions[0].transformer_blocks[0].attn1
    attention.to_k = torch.nn.Linear(32, 32, bias=False)
    with notices() as given:
        unet.fuse_qkv_projections()
    assert not isinstance(attention.to_qkv.weight, QuantizedWeight)
    assert len(given) == 1


@pytest.mark.parametrize("format", ["int8", "fp8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_animatediff_has_the_same_integers(calibration, dtype, format):
    pipe = models.sd_pipeline()
    quantize_module(pipe.unet, calibration, format)
    expected = weights_at_8_bits(pipe.to(dtype).unet)
    moving = diffusers.AnimateDiffPipeline.from_pipe(pipe, motion_adapter=motion_adapter())
    del pipe
    weights = weights_at_8_bits(od.compile_pipe(moving).unet)
    assert weights.keys() == expected.keys()
    assert all(torch.equal(weights[name].dequantize(), expected[name].dequantize()) for name in expected)


def test_animatediff_keeps_what_was_loaded_before_compiling(unet):
    moving = diffusers.UNetMotionModel.from_unet2d(unet, motion_adapter()).eval()
    moving.load_state_dict(models.fine_tuned(moving))
    inputs = (torch.randn(1, 4, 2, 8, 8), 500, torch.randn(2, 7, 32))
    expected = denoise(moving, *inputs)
    od.oneflow_compile(moving)
    assert weights_at_8_bits(moving).keys() == weights_at_8_bits(unet).keys()
    assert relative_error(denoise(moving, *inputs), expected) < 0.05


def test_a_float_model_that_loads_an_8_bit_state_stays_float(unet):
    still = models.unet()
    still.load_state_dict(unet.state_dict())
    moving = diffusers.UNetMotionModel.from_unet2d(models.unet(), motion_adapter())
    moving.load_state_dict(unet.state_dict(), strict=False)
    controlnet = diffusers.ControlNetModel.from_unet(unet)
    for model in (still, moving, controlnet):
        assert not weights_at_8_bits(od.oneflow_compile(model))


def test_a_model_on_the_meta_device_has_a_state(unet):
    assert all(tensor.is_meta for tensor in unet.to("meta").state_dict().values())
