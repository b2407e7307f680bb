import copy

import diffusers
import pytest
import torch

import onediff_sd as od
from onediff_sd.compiler import program
from onediff_sd.pipeline.overriding import override
from onediff_sd.pipeline.vae_upcasting import vae_members
from onediff_sd.quant.calibration.statistics import measure
from onediff_sd.quant.layers import quantize_module
from onediff_sd.quant.weights.tensor import QuantizedWeight
from tests import models


@pytest.fixture
def vaes(device):
    plain = diffusers.AutoencoderKL(block_out_channels=(16,), norm_num_groups=2).eval().to(device).half()
    fast = copy.deepcopy(plain)
    override(fast, vae_members)
    return plain, fast


def decode(vae, mode=torch.no_grad):
    """As SDXL's pipelines do."""
    latents = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0)).to(vae.device)
    with mode():
        image = vae.to(dtype=torch.float32).decode(latents).sample
        vae.to(dtype=torch.float16)
    return image


def test_a_compiled_vae_is_bound_once_and_follows_its_weights(vaes):
    plain, fast = vaes
    fast.decoder = od.oneflow_compile(fast.decoder)
    first = decode(fast)
    assert torch.equal(decode(fast), first)
    assert torch.equal(decode(fast), first)
    assert fast.decoder.graph_stats().rebinds == 1
    for vae in vaes:
        for weight, changed in zip(vae.parameters(), models.fine_tuned(vae).values()):
            weight.data.copy_(changed)
    assert models.relative_error(first, decode(plain)) > 0.1
    assert models.relative_error(decode(fast), decode(plain)) < 0.04


def test_8_bit_layers_are_bound_once_and_keep_their_integers(vaes, monkeypatch):
    monkeypatch.setattr(program, "has_kernels", lambda device: True)  # so that a CPU narrows to bfloat16 too
    plain, fast = vaes
    quantize_module(fast.decoder, measure(plain.decoder, lambda: decode(plain)))
    rounded = [weight for weight in fast.parameters() if isinstance(weight, QuantizedWeight)]
    fast.decoder = od.oneflow_compile(fast.decoder)
    first = decode(fast)
    integers = [weight.int8.values for weight in rounded]
    for mode in (torch.no_grad, torch.inference_mode):
        assert torch.equal(decode(fast, mode), first)
    assert fast.decoder.graph_stats().rebinds == 1
    assert all(weight.int8.values is values for weight, values in zip(rounded, integers))
    assert {weight.dtype for weight in rounded} == {torch.float16}
    assert 1e-3 < models.relative_error(first, decode(plain)) < 0.06


def test_a_loaded_decoder_is_fused_before_its_first_image_which_reads_no_gain(vaes, tmp_path, monkeypatch):
    """Either would wait for the GPU to end the image's steps."""
    plain, fast = vaes
    quantize_module(fast.decoder, measure(plain.decoder, lambda: decode(plain)))
    eager = fast.decoder
    fast.decoder = od.oneflow_compile(eager)
    expected = decode(fast)
    fast.decoder.save_graph(tmp_path / "graph")

    fast.decoder = od.oneflow_compile(eager)
    fast.decoder.load_graph(tmp_path / "graph")
    monkeypatch.setattr(program, "Program", None)
    monkeypatch.setattr(torch.Tensor, "numpy", None)
    assert torch.equal(decode(fast), expected)
    assert fast.decoder.graph_stats().captures == []


def test_results_and_weights_are_diffusers_own_in_any_mode(vaes):
    plain, fast = vaes
    for mode in (torch.inference_mode, torch.no_grad, torch.inference_mode):
        assert torch.equal(decode(fast, mode), decode(plain))
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_any_other_move_frees_the_float32_weights(vaes):
    _, fast = vaes
    with torch.no_grad():
        memory = torch.multiprocessing.reductions.StorageWeakRef(
            fast.to(torch.float32).decoder.conv_in.weight.untyped_storage()
        )
        fast.to(torch.float16)
    assert not memory.expired()
    fast.to("cpu")
    assert memory.expired()


def test_the_dtype_is_diffusers_own_under_a_casting_hook(vaes):
    for vae in vaes:
        assert vae.dtype == torch.float16
        vae.enable_layerwise_casting(torch.float8_e4m3fn, compute_dtype=torch.bfloat16)
    plain, fast = vaes
    assert fast.dtype == plain.dtype == torch.bfloat16
