"""Threads, streams, kept outputs, hooks and gradients."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import onediff_sd as od
from onediff_sd.bench.architectures import step_arguments
from tests import models
from tests.scenarios.twins import Twins, captures_of, denoise, generate, notices, step, unet_inputs

GPU = torch.device("cuda")


def test_threads_in_either_mode_get_their_own_results(twins):
    """Each has its own inputs and adapter scale, and two share a shape."""
    twins.change(lambda pipe: pipe.load_lora_weights(models.lora(pipe.unet, ("to_q", "conv1"))))
    calls = [
        {"seed": 0, "mode": torch.inference_mode},
        {"seed": 1, "mode": torch.no_grad, "cross_attention_kwargs": {"scale": 0.5}},
        {"seed": 2, "mode": torch.inference_mode, "shape": (1, 9, 12)},
        {"seed": 3, "mode": torch.no_grad, "shape": (3, 6, 6)},
    ]
    with ThreadPoolExecutor(len(calls)) as pool, notices() as given:
        results = list(pool.map(lambda call: step(twins.tested, **call), calls * 5))
    assert (given, captures_of(twins.tested)) == ([], [])
    expected = [twins.check(step, **call) for call in calls]
    assert all(map(torch.equal, results, expected * 5))


@pytest.mark.gpu
@pytest.mark.parametrize("threads", [1, 4])
def test_streams_get_their_own_results(bits, threads):
    """No call waits for the GPU, and a call takes long enough for the next stream's to overlap it."""
    twins = Twins(GPU, bits).compile()
    shape = (8, 96, 96)
    expected = [twins.check(step, shape=shape, seed=seed, fresh=False) for seed in range(4)]
    inputs = [unet_inputs(twins.tested.unet, shape, seed=seed) for seed in range(4)]
    streams = [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()

    def call(index):
        with torch.no_grad(), torch.cuda.stream(streams[index]):
            return denoise(twins.tested.unet, *inputs[index])

    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(call, [0, 1, 2, 3] * 10))
    torch.cuda.synchronize()
    assert all(map(torch.equal, (result.float().cpu() for result in results), expected * 10))


def test_compiling_in_one_thread_while_another_generates(twins):
    other = Twins(twins.device, twins.bits)
    done = threading.Event()
    od.compile_pipe(other.tested)
    compiled = twins.check()
    plain = twins.last[1]

    def keep_generating():
        images = []
        while not images or not done.wait(0.5 if twins.device.type == "cpu" else 0):
            images.append((generate(twins.tested), generate(twins.plain)))
        return images

    with ThreadPoolExecutor(1) as pool:
        generating = pool.submit(keep_generating)
        try:
            results = [step(other.tested, (2, side, side)) for side in range(6, 10)]
        finally:
            done.set()
    for first, second in generating.result():
        assert torch.equal(first, compiled)
        assert models.relative_error(second, plain) < twins.tolerance
    for side, result in enumerate(results, 6):
        assert torch.equal(other.check(step, shape=(2, side, side), fresh=False), result)


@torch.no_grad()
def test_the_caller_owns_the_outputs(twins):
    pipe = twins.tested

    def outputs(seed):
        sample, timestep, text = unet_inputs(pipe.unet, seed=seed)
        embeddings, _ = pipe.encode_prompt(["a red star", "a blue ring"][seed], twins.device, 1, False)
        return [denoise(pipe.unet, sample, timestep, text), pipe.vae.decoder(sample), embeddings]

    kept = outputs(0)
    copies = [output.clone() for output in kept]
    assert not any(map(torch.equal, outputs(1), copies))
    assert all(map(torch.equal, kept, copies))
    for output in kept:
        output.zero_()
    assert all(map(torch.equal, outputs(0), copies))


def test_a_hook_inside_runs_on_every_call(twins):
    def add_hook(pipe):
        handles.append(pipe.unet.mid_block.register_forward_hook(lambda block, args, output: output.neg()))

    handles = []
    without = twins.check(step)
    twins.follow(add_hook, run=step, slow="mid_block has a forward hook")
    twins.check(step, seed=1, slow="mid_block has a forward hook")
    for handle in handles:
        handle.remove()
    assert torch.equal(twins.check(step), without)


def test_a_hook_on_the_whole_module_runs_and_costs_nothing(twins):
    calls = []
    twins.tested.unet.register_forward_pre_hook(lambda unet, args: calls.append(unet))
    twins.check(num_inference_steps=3, fresh=False)
    assert calls == [twins.tested.unet] * 3


def test_gradients_of_an_input_and_of_an_adapter(twins):
    def gradients(pipe, of):
        sample, timestep, text = unet_inputs(pipe.unet)
        pipe.unet.requires_grad_(False)
        wanted = {"input": sample, "adapter": pipe.unet.mid_block.resnets[0].conv1.lora_B["a"].weight}[of]
        wanted.requires_grad_()
        (gradient,) = torch.autograd.grad(denoise(pipe.unet, sample, timestep, text).float().square().sum(), wanted)
        return gradient

    twins.change(lambda pipe: pipe.load_lora_weights(models.lora(pipe.unet, ("conv1",)), adapter_name="a"))
    before = twins.check(step, fresh=False)
    for of in ("input", "adapter"):
        twins.check(gradients, of=of, slow="gradients are on")
    assert torch.equal(twins.check(step, fresh=False), before)


@pytest.mark.gpu
@torch.no_grad()
def test_a_step_never_waits_for_the_gpu(bits):
    unet = Twins(torch.device("cuda"), bits).compile().tested.unet
    arguments = step_arguments(unet, 2, seed=0)
    expected = unet(**arguments)[0]
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [unet(**arguments | {"timestep": t})[0] for t in (arguments["timestep"], 500)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(result, expected) for result in results)
