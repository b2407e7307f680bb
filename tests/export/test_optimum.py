"""The real Optimum loads each family's export, and generates what diffusers does."""

import os
import string
from pathlib import Path

import diffusers
import pytest
import torch
import transformers

from onediff_sd.export.folder import export
from tests import models
from tests.cli.common import ROOT, python
from tests.export.common import ONE_LEVEL, flux_pipeline

OPTIMUM = Path(os.environ.get("OPTIMUM_FOLDER", ROOT / ".venv" / "optimum"))
pytestmark = pytest.mark.skipif(not OPTIMUM.is_dir(), reason="`make test-onnx` installs Optimum")


def stock_sd():
    """With a feature extractor, as SD 1.x is published."""
    pipe = models.sd_pipeline(**ONE_LEVEL)
    pipe.register_modules(feature_extractor=transformers.CLIPImageProcessor())
    return pipe, torch.randn(1, 4, 8, 12)


def sdxl():
    return models.sdxl_pipeline(**ONE_LEVEL), torch.randn(1, 4, 8, 12)


def flux():
    pipe = flux_pipeline()
    sentinels = [f"<extra_id_{index}>" for index in range(100)]
    pieces = ["<pad>", "</s>", "<unk>", "▁", "▁red", *string.ascii_lowercase, *reversed(sentinels)]
    vocab = [(piece, -1.0) for piece in pieces]
    pipe.register_modules(tokenizer_2=transformers.T5Tokenizer(vocab=vocab, add_prefix_space=True))
    return pipe, torch.randn(1, 4 * 6, 16)


FAMILIES = {"sd": stock_sd, "sdxl": sdxl, "flux": flux}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """By family, the export's folder and diffusers' images."""
    results = {}
    for family, build in FAMILIES.items():
        pipe, latents = build()
        # The least VAE that scales, so that it traces quickly.
        pipe.vae = diffusers.AutoencoderKL(
            block_out_channels=(8, 8),
            norm_num_groups=2,
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            mid_block_add_attention=False,
            shift_factor=0.1,
        ).eval()
        pipe = type(pipe)(**pipe.components)
        folder = tmp_path_factory.mktemp(family)
        export(pipe, folder)
        call = {"prompt": "a red star", "height": 16, "width": 24, "latents": latents}
        call |= {"num_inference_steps": 2, "output_type": "pt"}
        torch.save(call, folder / "call.pt")
        results[family] = folder, pipe(**call).images
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(OPTIMUM), prepend=os.pathsep)
        python("-m", "tests.export.with_optimum", *(folder for folder, _ in results.values()))
    return results


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("io_binding", [False, True])
def test_optimum_generates_the_image(results, family, io_binding):
    folder, expected = results[family]
    actual = torch.load(folder / "images.pt")[io_binding]
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_our_own_transformers_still_reads_the_t5_tokenizer(results):
    saved = transformers.T5Tokenizer.from_pretrained(results["flux"][0] / "tokenizer_2")
    assert saved("a red star").input_ids == flux()[0].tokenizer_2("a red star").input_ids
