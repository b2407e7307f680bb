"""One capture serves every size, batch and prompt length."""

import pytest
import torch

from tests import models
from tests.scenarios.twins import Twins, gpu_memory, noise, step


def test_image_sizes(twins):
    twins.check(width=72, height=40)
    output = "pt" if twins.device.type == "cuda" else "latent"  # a CPU decodes these slowly
    for width, height in [(512, 512), (768, 512), (960, 720), (520, 392)]:
        twins.check(width=width, height=height, num_inference_steps=1, guidance_scale=1, output_type=output)


def test_sdxl_sizes(device, bits):
    twins = Twins(device, bits, models.sdxl_pipeline).compile()
    twins.check(width=104, height=56, num_images_per_prompt=3)
    twins.check(width=40, height=128, guidance_scale=1)


def test_batches_with_and_without_guidance(twins):
    for batch in range(1, 9):
        prompts = ["a red star", "a blue ring on sand"] * 4
        twins.check(prompt=prompts[:batch], guidance_scale=1 + (batch + 1) % 2, num_inference_steps=1, fresh=batch < 3)


def test_long_prompts(twins):
    for tokens in (77, 154, 231):
        embeddings = (2 * noise(2, 1, tokens, 32) - 1).to(twins.device, twins.dtype)
        twins.check(prompt_embeds=embeddings[0], negative_prompt_embeds=embeddings[1])


@pytest.mark.gpu
def test_the_least_recently_used_shape_makes_room(bits):
    twins = Twins(torch.device("cuda"), bits).compile(max_cached_graph_size=3)
    first = {side: twins.check(step, shape=(2, side, side)) for side in (8, 12, 16)}
    for side in (8, 20):
        step(twins.tested, (2, side, side))
    assert sorted(max(shapes, key=len)[-1] for shapes in twins.tested.unet.graph_stats().shapes) == [8, 16, 20]
    for side, expected in first.items():
        assert torch.equal(step(twins.tested, (2, side, side)), expected)


@pytest.mark.gpu
def test_memory_is_bounded_by_the_cached_shapes(bits):
    pipe = Twins(torch.device("cuda"), bits).compile(max_cached_graph_size=3).tested
    for side in range(128, 112, -4):
        step(pipe, (8, side, side))
    in_tensors, in_all = gpu_memory()
    for side in range(112, 32, -4):
        step(pipe, (8, side, side))
    after = gpu_memory()
    assert after[0] <= in_tensors
    assert after[1] <= in_all + (32 << 20)  # the allocator takes memory in blocks of up to 20 MB


@pytest.mark.gpu
def test_the_memory_of_large_shapes_goes_when_they_do(bits):
    pipe = Twins(torch.device("cuda"), bits).compile(max_cached_graph_size=3).tested

    def memory_after(batch, sides):
        for side in sides:
            step(pipe, (batch, side, side))
        return gpu_memory()[1]

    small = memory_after(2, (10, 9, 8))
    large = memory_after(16, range(64, 161, 32))
    assert large > small + (128 << 20)
    assert memory_after(2, (12, 11, 10, 9, 8)) <= small + (32 << 20)
