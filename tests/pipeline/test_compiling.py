import types

import pytest
import transformers

import onediff_sd as od
from onediff_sd.pipeline import compiling
from tests import models
from tests.sweep import tiny


def compiled_parts(pipe):
    parts = {
        "text_encoder": pipe.text_encoder,
        "unet": pipe.unet,
        "encoder": pipe.vae.encoder,
        "decoder": pipe.vae.decoder,
    }
    return {name for name, part in parts.items() if hasattr(part, "save_graph")}


@pytest.mark.parametrize(
    ("ignores", "expected"),
    [(["vae"], {"text_encoder", "unet"}), (["vae.encoder", "text_encoder"], {"unet", "decoder"})],
)
def test_ignores(ignores, expected):
    assert compiled_parts(od.compile_pipe(models.sd_pipeline(), ignores=ignores)) == expected


def test_what_would_compile_nothing_is_refused():
    pipe = models.sd_pipeline()
    with pytest.raises(od.OneDiffError, match="no part 'vea'"):
        od.compile_pipe(pipe, ignores=["vea"])
    with pytest.raises(od.OneDiffError, match="no backend 'nexfort'"):
        od.compile_pipe(pipe, backend="nexfort")
    with pytest.raises(od.OneDiffError, match="Give one module to oneflow_compile"):
        od.compile_pipe(pipe.unet)
    assert not compiled_parts(pipe)


@pytest.mark.parametrize(
    ("vae", "expected"),
    [("AutoencoderDC", True), ("AutoencoderKLTemporalDecoder", True), ("AutoencoderKLWan", False)],
)
def test_what_runs_once_an_image_is_compiled_only_where_that_can_pay(vae, expected):
    config = transformers.LlamaConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=1, vocab_size=8)
    pipe = types.SimpleNamespace(
        text_encoder=transformers.LlamaModel(config),
        transformer=tiny.model("FluxTransformer2DModel"),
        controlnet=tiny.model("FluxControlNetModel"),
        vae=tiny.model(vae),
    )
    halves = {"vae.decoder", "vae.encoder"} if expected else set()
    assert compiling.compiled_parts(od.compile_pipe(pipe)).keys() == {"transformer", "controlnet"} | halves
