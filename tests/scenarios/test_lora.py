"""Adapters are a change of weights: right at once, and never a reason to capture."""

import copy

import peft
import pytest
import torch
from safetensors.torch import save_file

import onediff_sd as od
from onediff_sd.compiler import binder
from tests import models
from tests.scenarios.twins import Twins, generate, step

ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
OTHERS = ("attn1.to_v", "conv1", "conv2", "proj_in", "ff.net.0.proj", "time_emb_proj")


def load(name, targets, hotswap=False, **options):
    weights = models.lora(models.unet(), targets, **options)
    return lambda pipe: pipe.load_lora_weights(copy.deepcopy(weights), adapter_name=name, hotswap=hotswap)


def test_switching_mixing_scaling_and_unloading(twins):
    without = twins.check()
    first = twins.follow(load("a", ATTENTION, size=0.8))
    twins.change(load("b", OTHERS, rank=8, seed=1))
    twins.follow(lambda pipe: pipe.set_adapters("b"))
    twins.follow(lambda pipe: pipe.set_adapters(["a", "b"], [1.0, 0.5]))
    twins.follow(lambda pipe: pipe.set_adapters(["a", "b"], [0.5, -1.0]))
    twins.follow(cross_attention_kwargs={"scale": 0.5})
    twins.tested.set_adapters("a")
    assert torch.equal(generate(twins.tested), first)
    twins.tested.disable_lora()
    assert torch.equal(generate(twins.tested), without)
    twins.tested.enable_lora()
    twins.tested.delete_adapters("b")
    assert torch.equal(generate(twins.tested), first)
    twins.change(lambda pipe: pipe.unload_lora_weights())
    assert torch.equal(twins.check(), without)


@pytest.mark.parametrize("fused", [False, True])
def test_an_adapter_loaded_before_compiling(device, bits, fused):
    twins = Twins(device, bits)
    twins.change(load("a", ATTENTION + OTHERS))
    if fused:
        twins.change(lambda pipe: pipe.fuse_lora())
    twins.compile().check()
    if fused:
        twins.change(lambda pipe: pipe.unfuse_lora())
    twins.follow(lambda pipe: pipe.unload_lora_weights())


def test_fusing_and_unfusing(twins):
    twins.change(load("a", ATTENTION + OTHERS))
    twins.check()
    twins.follow(lambda pipe: pipe.fuse_lora(lora_scale=0.5))
    twins.change(lambda pipe: pipe.unfuse_lora())
    twins.follow(lambda pipe: pipe.set_adapters("a", -0.5))
    twins.change(lambda pipe: pipe.fuse_lora())
    twins.change(lambda pipe: pipe.unload_lora_weights())  # which leaves a fused adapter in the weights
    twins.check()


def test_new_weights_in_a_loaded_adapter(twins):
    def negate(pipe):
        for name, parameter in pipe.unet.named_parameters():
            if "lora_B" in name:
                parameter.data.neg_()

    twins.change(load("a", OTHERS))
    twins.check()
    twins.follow(negate)
    twins.follow(load("a", OTHERS, hotswap=True, seed=1))


def test_a_small_adapter_is_not_rounded_away(twins):
    """Rounding to nearest would keep about a quarter of it. A large batch averages out the activations' rounding."""
    call = {"run": step, "shape": (32, 16, 16)}
    twins.check(**call)
    twins.follow(load("a", ("conv1", "conv2", "proj_in", "ff.net.2"), size=0.003), within=0.4, **call)


def test_text_encoder_adapters(device, bits):
    def load_both(pipe):
        weights = {}
        for part in ("text_encoder", "text_encoder_2"):
            weights |= models.lora(getattr(pipe, part), ("q_proj", "v_proj", "out_proj", "fc1"), size=2, part=part)
        pipe.load_lora_weights(weights, adapter_name="a")

    twins = Twins(device, bits, models.sdxl_pipeline).compile()
    without = twins.check()
    twins.follow(load_both)
    twins.follow(cross_attention_kwargs={"scale": 0.5})
    assert torch.equal(twins.follow(lambda pipe: pipe.unload_lora_weights()), without)


def inject(config, name="default"):
    def add(pipe):
        torch.manual_seed(0)
        peft.inject_adapter_in_model(config, pipe.unet, adapter_name=name)

    return add


def test_dora_is_merged_as_lora_is(twins):
    def shorten(pipe):
        for name, parameter in pipe.unet.named_parameters():
            if "magnitude" in name:
                parameter.data.mul_(0.8)

    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=OTHERS, init_lora_weights=False, use_dora=True)
    twins.check(step)
    twins.follow(inject(config), run=step)
    twins.follow(shorten, run=step)
    twins.follow(run=step, cross_attention_kwargs={"scale": 0.5})
    twins.change(load("a", OTHERS))
    twins.follow(lambda pipe: pipe.unet.set_adapters(["a", "default"], [1.0, 0.5]), run=step)


@pytest.mark.parametrize(("kind", "size"), [(peft.LoHaConfig, 0.4), (peft.LoKrConfig, 0.3)])
def test_loha_and_lokr_are_merged_as_lora_is(twins, kind, size):
    def redraw(pipe):
        generator = torch.Generator().manual_seed(1)
        for name, parameter in pipe.unet.named_parameters():
            if "hada_" in name or "lokr_" in name:
                parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * size)

    twins.check(step)
    twins.change(inject(kind(r=2, alpha=1, target_modules=OTHERS, use_effective_conv2d=True)))
    twins.follow(redraw, run=step)
    twins.follow(run=step, cross_attention_kwargs={"scale": 0.5})


def test_an_adapter_that_cannot_be_merged_is_still_right(twins):
    config = peft.IA3Config(target_modules=["to_v", "conv2"], feedforward_modules=[], init_ia3_weights=False)
    twins.check(step)
    twins.follow(inject(config), run=step, slow="cannot be merged")


def test_adapter_files_are_switched_with_no_rebind(twins, tmp_path):
    def use(*weighted):
        return lambda pipe: od.set_loras(pipe, [(tmp_path / name, weight) for name, weight in weighted])

    save_file(models.lora(models.unet(), ATTENTION, size=0.8), tmp_path / "a")
    save_file(models.lora(models.unet(), OTHERS, rank=8, seed=1), tmp_path / "b")
    without = twins.check(step)
    rebinds = twins.tested.unet.graph_stats().rebinds
    first = twins.follow(use(("a", 1)), run=step)
    twins.follow(use(("b", 1)), run=step, fresh=False)
    twins.follow(use(("a", 0.5), ("b", -1)), run=step, fresh=False)
    assert torch.equal(twins.follow(use(("a", 1)), run=step, fresh=False), first)
    assert torch.equal(twins.follow(use(), run=step, fresh=False), without)
    assert twins.tested.unet.graph_stats().rebinds == rebinds


def test_an_adapter_file_set_before_compiling_and_under_peft(device, bits, tmp_path):
    save_file(models.lora(models.unet(), ATTENTION + OTHERS, seed=1), tmp_path / "a")
    twins = Twins(device, bits)
    before = copy.deepcopy(twins.tested.unet.state_dict())
    twins.change(lambda pipe: od.set_loras(pipe, [(tmp_path / "a", 1)]))
    twins.compile().check(step)
    twins.follow(load("b", ATTENTION), run=step)
    twins.follow(lambda pipe: od.set_loras(pipe, [(tmp_path / "a", -1)]), run=step)
    twins.follow(lambda pipe: od.set_loras(pipe, []), run=step)
    twins.tested.unload_lora_weights()
    torch.testing.assert_close(twins.tested.unet.state_dict(), before, rtol=0, atol=0)


def test_a_switch_that_fails_halfway_leaves_no_trace(twins, monkeypatch):
    def write_all(writes, real=binder.write_all):
        real(writes[: len(writes) // 2])
        raise torch.OutOfMemoryError

    twins.change(load("b", ATTENTION, seed=1))
    twins.change(load("a", ATTENTION))
    first = twins.check(step)
    twins.tested.set_adapters("b")
    with monkeypatch.context() as patches, pytest.raises(torch.OutOfMemoryError):
        patches.setattr(binder, "write_all", write_all)
        step(twins.tested)
    twins.tested.set_adapters("a")
    assert torch.equal(step(twins.tested), first)


def test_an_adapter_trained_by_a_fused_optimizer(twins):
    def train(pipe):
        ups = [parameter for name, parameter in pipe.unet.named_parameters() if "lora_B" in name]
        for up in ups:
            up.requires_grad_().grad = up.detach().sign()
        torch.optim.SGD(ups, lr=0.1, fused=True).step()

    twins.change(load("a", OTHERS))
    twins.check(step)
    twins.follow(train, run=step)


def test_a_forward_replaced_on_a_layer_with_an_adapter(twins):
    def negate(pipe):
        layer = pipe.unet.mid_block.resnets[0].conv1
        layer.forward = lambda x, forward=layer.forward: -forward(x)

    twins.change(load("a", OTHERS))
    twins.check(step)
    twins.follow(negate, run=step, slow="forward of its own")
