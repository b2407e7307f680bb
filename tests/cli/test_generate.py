import functools
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import onediff_sd as od
from onediff_sd.generation import sampling
from onediff_sd.generation.schedulers import SCHEDULERS
from onediff_sd.utils import profiling
from tests import models
from tests.cli.common import assert_red_shape_on_snow, pixels

QUICK = ["--model", "demo", "--saved_image", "a.png", "--steps", 2, "--warmup", 0, "--device", "cpu"]
PLAIN = ["--bits", 16, "--compile", "false"]
LAYER = "mid_block.attentions.0.transformer_blocks.0.attn1.to_v"


@pytest.fixture
def generate(command):
    def run(*flags):
        done = command("generate", *QUICK, *flags)
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.fixture
def refusal(command):
    """The one message with which these flags are refused."""

    def run(*flags):
        done = command("generate", *QUICK, *flags)
        assert done.returncode != 0
        assert "e2e" not in done.stdout
        assert done.stderr.count("error: ") == 1
        return done.stderr.partition("error: ")[2]

    return run


def settings(path):
    with Image.open(path) as image:
        return json.loads(image.text["settings"])


def save_lora(path, layout, channels=64, layer=LAYER):
    generator = torch.Generator().manual_seed(0)
    down = torch.randn(2, channels, generator=generator)
    up = torch.randn(channels, 2, generator=generator)
    if layout == "kohya":
        name = f"lora_unet_{layer.replace('.', '_')}"
        tensors = {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up, f"{name}.alpha": torch.tensor(2.0)}
    else:
        tensors = {f"unet.{layer}.lora_A.weight": down, f"unet.{layer}.lora_B.weight": up}
    save_file(tensors, path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "./nowhere"], "nowhere"),
        (["--calibration", "nowhere.txt"], "nowhere.txt"),
        (["--load_graph"], "base_unet_compiled.*--save_graph"),
        (["--height", 100], "multiple of 8; try 96 or 104"),
        (["--width", 0], "multiple of 8"),
        (["--bits", 4], "8.*16"),
        (["--compile", "maybe"], "true.*false"),
        (["--steps", 0], "less than 1"),
        (["--seed", 2**64], "64 bits"),
        (["--guidance_scale", "nan"], "finite"),
        (["--prompt", "caf\udce9"], "UTF-8"),
        (["--device", "cuda:99"], "cuda:99"),
        (["--device", "mps"], "mps"),
        (["--backend", "oneflow"], r"pip install .*\[oneflow\]"),
        (["--compile", "false", "--save_graph"], "--compile false"),
        (["--compile", "false", "--load_graph"], "--compile false"),
        (["--negative_prompt", "blue", "--guidance_scale", 1], "above 1"),
        (["--saved_image", "a.txt"], r"\.png"),
        (["--saved_image", "file/a.png"], "Cannot write file/a.png"),
        (["--saved_image", "folder.png"], "Cannot write folder.png"),
        (["--saved_image", "a" * 300 + ".png"], "Cannot write"),
        (["--save_graph", "--graph_dir", "file"], "Cannot write file/base_unet_compiled"),
        (["--lora", "nowhere:0.5"], "no LoRA file nowhere"),
        (["--lora", "file"], "Cannot read file"),
        (["--scheduler", "best"], "'best' is none of ddim"),
        (["--prompt", "a cat <lora:ink:1>"], "--lora"),
        (["--image", "nowhere.png"], "Cannot read nowhere.png: No such file"),
        (["--image", "file"], "file is not an image"),
        (["--mask", "file"], "mask needs image"),
        (["--strength", 1.5], "over the limit of 1"),
        (["--image_encoder", "file"], "--ip_adapter"),
    ],
)
def test_bad_flags_are_refused_before_the_model_loads(refusal, monkeypatch, flags, message):
    monkeypatch.setattr("diffusers.DiffusionPipeline.from_pretrained", lambda *_, **__: pytest.fail("it loaded"))
    monkeypatch.setitem(sys.modules, "oneflow", None)
    Path("file").write_text("text")
    Path("folder.png").mkdir()
    assert re.search(message, refusal(*flags))
    assert sorted(path.name for path in Path().iterdir()) == ["file", "folder.png"]


def test_a_model_without_calibration_is_told_both_ways_out(refusal):
    models.sd_pipeline().save_pretrained("model")
    message = refusal("--model", "model")
    assert "quantize --model" in message
    assert "--bits 16" in message


@pytest.mark.parametrize("flags", [["--steps", 1000], ["--steps", 51, "--scheduler", "lcm"]])
def test_more_steps_than_the_scheduler_takes(refusal, flags):
    assert "steps" in refusal(*PLAIN, *flags)


def test_it_generates_what_diffusers_generates_and_records_how(generate):
    prompt = 'a red "star" on snow; $(ls) 雪'
    generate(*PLAIN, "--prompt", prompt, "--negative_prompt", "blue", "--guidance_scale", 3, "--width", 72, "--seed", 5)

    pipe = od.load_pipeline("demo", bits=16, device="cpu")
    torch.manual_seed(5)
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, timestep_spacing="trailing")
    expected = pipe(prompt, negative_prompt="blue", guidance_scale=3, height=128, width=72, num_inference_steps=2)
    assert np.array_equal(pixels("a.png"), expected.images[0])
    with Image.open("a.png") as image:
        assert image.text["prompt"] == prompt
    wanted = {"negative_prompt": "blue", "guidance_scale": 3, "height": 128, "width": 72, "seed": 5, "bits": 16}
    assert settings("a.png").items() >= wanted.items()


def test_the_image_does_not_depend_on_warming_up(generate):
    generate(*PLAIN, "--scheduler", "euler_a")
    generate(*PLAIN, "--scheduler", "euler_a", "--warmup", 2, "--saved_image", "new folder/b.png")
    assert Path("a.png").read_bytes() == Path("new folder/b.png").read_bytes()


def test_each_image_of_a_batch_can_be_generated_alone_from_its_seed(generate):
    generate(*PLAIN, "--num_images", 2)
    generate(*PLAIN, "--seed", settings("a_2.png")["seed"], "--saved_image", "alone.bmp")
    assert abs(pixels("a_2.png") - pixels("alone.bmp")).max() <= 1
    assert abs(pixels("a_2.png") - pixels("a.png")).max() > 20


@pytest.mark.parametrize("name", SCHEDULERS)
def test_each_scheduler_generates_the_prompt(generate, name):
    generate(*PLAIN, "--scheduler", name, "--steps", 8, "--prompt", "a red circle on snow", "--guidance_scale", 2)
    assert_red_shape_on_snow(pixels("a.png"))


def test_the_profiler_sees_the_timed_run_alone(generate, monkeypatch):
    events = []
    sample = sampling.generate
    profiled = profiling.profiled
    monkeypatch.setattr(
        sampling, "generate", lambda *args, **kwargs: events.append("generate") or sample(*args, **kwargs)
    )
    monkeypatch.setattr(profiling, "profiled", lambda device: events.append("profile") or profiled(device))
    generate(*PLAIN, "--warmup", 2)
    assert events == ["generate", "generate", "profile", "generate"]


@pytest.mark.gpu
def test_nsight_is_given_the_stages_and_the_layers_by_name(generate, monkeypatch):
    marks = []
    monkeypatch.setattr(torch.cuda.nvtx, "_nvtx", SimpleNamespace(rangePushA=marks.append, rangePop=lambda: None))
    for name in ("start", "stop"):
        monkeypatch.setattr(torch.cuda.profiler, name, functools.partial(marks.append, name))
    generate("--device", "cuda", "--graph", "false", "--steps", 1, "--warmup", 1)
    recorded = marks[marks.index("start") : marks.index("stop")]
    assert recorded.count("step") == 1
    assert recorded.index("text encoding") < recorded.index("step") < recorded.index("conv_in")
    assert recorded.index("conv_in") < recorded.index("decoding")


def test_nans_are_an_error_and_the_old_image_stays(refusal):
    pipe = models.sd_pipeline()
    pipe.vae.decoder.conv_out.bias.data[0] = torch.nan
    pipe.save_pretrained("model")
    Path("a.png").write_text("old")
    assert "NaNs" in refusal(*PLAIN, "--model", "model")
    assert Path("a.png").read_text() == "old"


def test_loras_in_both_layouts_are_weighted_and_add_up(generate):
    save_lora("kohya.safetensors", "kohya")
    save_lora("peft.safetensors", "peft")

    def image(*loras):
        generate(*PLAIN, *(f"--lora={lora}" for lora in loras))
        return pixels("a.png")

    whole = image("kohya.safetensors")
    without = image()
    assert abs(whole - without).max() > 20
    assert abs(image("kohya.safetensors:0.25", "peft.safetensors:0.75") - whole).max() <= 1
    assert np.array_equal(image("peft.safetensors:0"), without)


@pytest.mark.parametrize("saved", ["model/adapter_model.safetensors", "unet/pytorch_lora_weights.safetensors"])
def test_a_unet_lora_saved_by_peft_keeps_its_alpha(generate, saved):
    pipe = od.load_pipeline("demo", bits=16, device="cpu")
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_v", "conv1"], init_lora_weights=False)
    if saved.startswith("model"):
        peft.get_peft_model(pipe.unet, config).save_pretrained("model")
    else:
        pipe.unet.add_adapter(config)
        pipe.unet.save_lora_adapter("unet")
    generate(*PLAIN, "--lora", saved, "--prompt", "a star", "--timestep_spacing", "leading")
    unmerged = sampling.generate(pipe, [1], prompt="a star", num_inference_steps=2)[0]
    assert abs(pixels("a.png") - np.asarray(unmerged, float)).max() <= 1  # merging rounds in another order


@pytest.mark.parametrize("fault", [{"channels": 48}, {"layer": "mid_block.attentions.7.proj_in"}])
def test_a_lora_for_another_model_is_refused(refusal, fault):
    save_lora("other.safetensors", "peft", **fault)
    assert "other.safetensors does not fit" in refusal(*PLAIN, "--lora", "other.safetensors")


def test_loading_and_saving_compiles_only_the_parts_that_have_no_file(generate):
    both = ["--bits", 16, "--load_graph", "--save_graph"]
    first = generate(*both, "--compile", "false", "--compile_text_encoder", "true")
    assert "no graphs in graphs yet for text_encoder," in first.stderr
    later = [generate(*both, "--compile_text_encoder", "true") for _ in range(2)]
    assert [done.stderr.count("Captured") for done in (first, *later)] == [1, 2, 0]


def test_saving_does_not_excuse_a_damaged_graph_file(refusal):
    Path("base_unet_compiled").write_text("text")
    assert "not a graph file" in refusal("--load_graph", "--save_graph", "--graph_dir", ".")


def test_sdxl_with_its_text_encoders_compiled_saved_and_loaded(generate, device):
    models.sdxl_pipeline().save_pretrained("xl")
    job = ["--model", "xl", "--bits", 16, "--device", device]
    compiling = [*job, "--compile_text_encoder", "yes", "--graph_dir", "my graphs"]
    generate(*job, "--compile", "false", "--saved_image", "plain.png")
    saving = generate(*compiling, "--save_graph")
    loading = generate(*compiling, "--load_graph", "--graph", "false", "--saved_image", "b.png")

    assert len(list(Path("my graphs").iterdir())) == saving.stderr.count("Captured") == 4
    assert not re.search("Captured|uncompiled", loading.stderr)
    assert np.array_equal(pixels("a.png"), pixels("b.png"))
    assert abs(pixels("a.png") - pixels("plain.png")).mean() < 1


def test_sd21_at_8_bits_with_a_given_calibration_and_a_lora(generate, device):
    pipe = models.sd_pipeline(use_linear_projection=True, upcast_attention=True)
    pipe.scheduler.register_to_config(prediction_type="v_prediction")
    pipe.save_pretrained("sd21")
    od.calibrate(pipe, prompt="a star", num_inference_steps=2).save("sd21.txt")
    save_lora("lora.safetensors", "kohya", channels=32)
    job = ["--model", "sd21", "--lora", "lora.safetensors:0.1", "--device", device]
    generate(*job, *PLAIN, "--saved_image", "plain.png")
    done = generate(*job, "--calibration", "sd21.txt")

    assert "sd21.txt" in done.stderr
    assert "uncompiled" not in done.stderr
    assert 0 < abs(pixels("a.png") - pixels("plain.png")).mean() < 10  # seeds give 4 to 6; unrelated images, 45


def test_a_png_names_its_files_and_no_folder(generate, tmp_path):
    models.sd_pipeline(sample_size=4).save_pretrained("private/model")
    od.calibrate(od.load_pipeline("private/model", bits=16), prompt="a", num_inference_steps=1).save("private/c.txt")
    save_lora("private/ink.safetensors", "kohya", channels=32)
    Image.new("RGB", (32, 32)).save("private/photo.png")
    files = {"model": "model", "calibration": "c.txt", "lora": "ink.safetensors", "image": "photo.png"}
    generate("--compile", "false", *(f"--{flag}={tmp_path}/private/{name}" for flag, name in files.items()))
    assert settings("a.png").items() >= (files | {"lora": [["ink.safetensors", 1.0]]}).items()
    assert b"private" not in Path("a.png").read_bytes()


def test_graphs_are_found_whether_the_command_or_save_pipe_wrote_them(generate):
    models.sd_pipeline(sample_size=4).save_pretrained("model")
    job = ["--model", "model", "--bits", 16]
    generate(*job, "--save_graph")
    pipe = od.compile_pipe(od.load_pipeline("model", bits=16, device="cpu"))
    od.load_pipe(pipe, "graphs")
    pipe("a star", num_inference_steps=1)
    assert [part.graph_stats().captures for part in (pipe.text_encoder, pipe.unet, pipe.vae.decoder)] == [[], [], []]

    od.save_pipe(pipe, "saved", ignores=["text_encoder"])
    loading = generate(*job, "--load_graph", "--graph_dir", "saved")
    assert "no graphs in saved yet for text_encoder," in loading.stderr
    assert re.findall(r"Captured (\w+)", loading.stderr) == ["CLIPTextModel"]


@pytest.mark.parametrize("allocate", [torch.empty, np.empty])
def test_running_out_of_host_memory_is_one_message(refusal, monkeypatch, allocate):
    monkeypatch.setattr(sampling, "to_images", lambda *_: allocate(2**58))
    assert refusal(*PLAIN, "--steps", 1).startswith("This machine ran out of memory")


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_bars_are_for_terminals(generate, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    shown = generate(*PLAIN, "--steps", 1).stderr
    assert ("Generating: 100%" in shown, "Loading pipeline components" in shown, "\r" in shown) == (terminal,) * 3
