import numpy as np
import pytest
import torch
from diffusers.image_processor import VaeImageProcessor
from PIL import Image

from onediff_sd.pipeline.overriding import override
from onediff_sd.pipeline.pixels import image_processor_members, input_device

MASKS = {"do_normalize": False, "do_binarize": True, "do_convert_grayscale": True}
EVERY_LEVEL = Image.fromarray(np.arange(16 * 24 * 3).astype(np.uint8).reshape(16, 24, 3))


def processors(**config):
    plain = VaeImageProcessor(**config)
    fast = VaeImageProcessor(**config)
    override(fast, image_processor_members)
    return plain, fast


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_bytes_are_rounded_as_diffusers_rounds_them(device, dtype):
    halfway = torch.arange(-1, 511) / 255 - 1  # every level, and every tie between two
    images = torch.cat([halfway, torch.randn(1024)]).view(2, 3, 16, 16).to(device, dtype)
    expected, actual = (processor.postprocess(images, do_denormalize=[True, True]) for processor in processors())
    assert actual == expected


def test_nans_still_get_diffusers_warning(device):
    with pytest.warns(RuntimeWarning, match="invalid value"):
        processors()[1].postprocess(torch.full((1, 3, 8, 8), torch.nan, device=device))


@pytest.mark.parametrize("config", [{}, MASKS, {"do_convert_rgb": True, "do_normalize": False}])
@pytest.mark.parametrize(
    "image",
    [EVERY_LEVEL, [EVERY_LEVEL] * 2, EVERY_LEVEL.convert("1"), EVERY_LEVEL.convert("RGBA"), torch.rand(1, 1, 16, 24)],
    ids=["rgb", "list", "bits", "alpha", "tensor"],
)
def test_start_images_are_the_same_but_on_the_pipelines_device(device, config, image):
    plain, fast = processors(**config)
    expected = plain.preprocess(image)
    assert fast.preprocess(image).is_cpu
    token = input_device.set(device)
    try:
        actual = fast.preprocess(image)
    finally:
        input_device.reset(token)
    torch.testing.assert_close(actual, expected.to(device), rtol=0, atol=0)


@pytest.mark.parametrize("resize_mode", ["default", "fill", "crop"])
@pytest.mark.parametrize("sides", [(16, 24), (24, 16)])
def test_start_images_are_resized_as_diffusers_resizes_them(sides, resize_mode):
    plain, fast = processors()
    token = input_device.set(torch.device("cpu"))
    try:
        actual = fast.preprocess(EVERY_LEVEL, *sides, resize_mode=resize_mode)
    finally:
        input_device.reset(token)
    assert torch.equal(actual, plain.preprocess(EVERY_LEVEL, *sides, resize_mode=resize_mode))
