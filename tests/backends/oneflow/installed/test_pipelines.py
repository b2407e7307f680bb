import diffusers
import oneflow
import pytest
import torch

import onediff_sd as od
from tests import models
from tests.backends.oneflow.installed.common import graphs_of, on_oneflow
from tests.cli.common import SCRIPT, assert_red_shape_on_snow, pixels, python
from tests.compiler.common import captures
from tests.quant.common import step

PROMPT = "a red star on snow"


def generate(pipe, **arguments):
    arguments = {"num_inference_steps": 2, "height": 40, "width": 56, "output_type": "pt"} | arguments
    return pipe(PROMPT, generator=torch.Generator().manual_seed(1), **arguments).images


def test_the_script_generates_the_demo_as_eager_does_and_again_from_saved_graphs(tmp_path):
    def script(name, *flags):
        path = tmp_path / name
        fixed = ("--model", "demo", "--device", "cpu", "--bits", 16, "--steps", 8, "--warmup", 0)
        python(SCRIPT, *fixed, "--prompt", PROMPT, "--saved_image", path, "--graph_dir", tmp_path, *flags)
        return pixels(path)

    flags = ("--backend", "oneflow", "--compile_text_encoder", "true")
    eager = script("eager.png", "--compile", "false")
    first = script("first.png", *flags, "--save_graph")
    assert_red_shape_on_snow(first)
    assert ((first - eager) ** 2).mean() < 255**2 / 1e5  # 50 dB
    assert (script("second.png", *flags, "--load_graph") == first).all()


def test_the_calibrated_demo_runs_in_oneflow_graphs():
    pipe = od.compile_pipe(od.load_pipeline("demo", device="cpu"), backend="oneflow")
    image = generate(pipe, num_inference_steps=8, height=128, width=128, output_type="np")[0]
    assert_red_shape_on_snow(image * 255)
    for part in (pipe.unet, pipe.vae.decoder, pipe.text_encoder):
        assert [isinstance(graph, oneflow.nn.Graph) for graph in graphs_of(part)] == [True]


@pytest.mark.parametrize("make", [models.sdxl_pipeline, models.sd21_pipeline, models.lcm_pipeline])
def test_other_pipelines_generate_what_they_did(make):
    pipe = make()
    expected = generate(pipe)
    assert models.relative_error(generate(od.compile_pipe(pipe, backend="oneflow")), expected) < 1e-4


def test_a_controlnet_and_the_encoder_run():
    pipe = diffusers.StableDiffusionControlNetImg2ImgPipeline.from_pipe(
        models.sd_pipeline(), controlnet=models.controlnet()
    )
    image = torch.rand(1, 3, 40, 56)
    arguments = {"image": image, "control_image": image, "controlnet_conditioning_scale": 0.7}
    expected = generate(pipe, **arguments)
    assert models.relative_error(generate(od.compile_pipe(pipe, backend="oneflow"), **arguments), expected) < 1e-4


@torch.no_grad()
def test_a_lora_comes_changes_and_goes():
    plain = models.sd_pipeline()
    tested = models.sd_pipeline()
    tested.unet = on_oneflow(tested.unet)
    weights = models.lora(plain.unet, ("to_q", "to_v", "conv1"))
    changes = [
        lambda pipe: pipe.load_lora_weights(dict(weights), adapter_name="a"),
        lambda pipe: pipe.set_adapters("a", 0.4),
        lambda pipe: pipe.unload_lora_weights(),
    ]
    last = step(tested.unet)
    for change in changes:
        change(plain), change(tested)
        assert models.relative_error(last, step(plain.unet)) > 0.01
        assert models.relative_error(last := step(tested.unet), step(plain.unet)) < 1e-4
    assert len(captures(tested.unet)) == 1


@torch.no_grad()
def test_a_loaded_graph_is_not_captured_again(tmp_path):
    first = on_oneflow(models.unet())
    second = on_oneflow(models.unet())
    expected = step(first)
    first.save_graph(tmp_path / "unet")
    second.load_graph(tmp_path / "unet")
    built = graphs_of(second)
    assert torch.equal(step(second), expected)
    assert (captures(second), graphs_of(second)) == ([], built)
