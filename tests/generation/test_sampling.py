import numpy as np
import pytest
import torch
from diffusers.image_processor import VaeImageProcessor

from onediff_sd import OneDiffError
from onediff_sd.generation import sampling
from onediff_sd.utils import profiling
from tests import models


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_bytes_are_rounded_as_diffusers_rounds_them(device, dtype):
    halves = (torch.arange(255) + 0.5) / 255
    images = torch.cat([halves, torch.tensor([0.0, 1.0]), torch.rand(1003)]).view(2, 3, 14, 15).to(device, dtype)
    expected = VaeImageProcessor.numpy_to_pil(VaeImageProcessor.pt_to_numpy(images))
    assert np.array_equal(sampling.to_images(images, dtype), expected)


def test_nans_in_float16_name_the_overflow():
    images = torch.rand(1, 3, 8, 8)
    images[0, 1, 2, 3] = torch.nan
    with pytest.raises(OneDiffError, match="overflow of float16"):
        sampling.to_images(images, torch.float16)


def test_generating_leaves_the_global_generator_alone():
    pipe = models.sd_pipeline()
    state = torch.get_rng_state()
    images = sampling.generate(pipe, [1, 2], prompt="a star", num_inference_steps=1)
    assert [image.size for image in images] == [(128, 128)] * 2
    assert torch.equal(torch.get_rng_state(), state)


def test_nvtx_ranges_follow_the_stages(monkeypatch):
    marks = []
    pipe = models.sd_pipeline()
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", marks.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: marks.append("/"))
    profiling.add_nvtx_ranges(pipe)
    sampling.generate(pipe, [1], prompt="a star", num_inference_steps=2, guidance_scale=1)
    assert marks == ["text encoding", "/", "step", "/", "step", "/", "decoding", "/"]


@pytest.mark.gpu
def test_the_clock_waits_for_the_gpu():
    device = torch.device("cuda")
    done = torch.cuda.Event()
    with profiling.timed(device) as timing:
        torch.cuda._sleep(200_000_000)  # cycles
        done.record()
    assert done.query()
    assert timing.seconds > 0.03
