"""Step caching through pipelines' own calls."""

import contextlib
import copy
import dataclasses
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch

import onediff_sd as od
from onediff_sd.compiler.step_caching import step_for
from onediff_sd.compiler.step_forecast import POLICY, Policy
from onediff_sd.compiler.step_schedule import full_steps, steps_of_the_same_cost
from onediff_sd.errors import notice_once
from onediff_sd.pipeline.noise_levels import noise_levels
from onediff_sd.pipeline.step_cache import enable_with_policy
from tests import models, transformer_pipelines
from tests.models import relative_error

STEPS = 12
ONLY_DENOISERS = ["vae", "text_encoder", "text_encoder_2"]


def schedule_of(pipe):
    """Whether each step of its last image was due to be skipped."""
    full = full_steps(noise_levels(pipe, STEPS), 2, POLICY.knee, POLICY.power)
    return [index not in full for index in range(STEPS)]


def usual_schedule():
    pipe = models.sd_pipeline()
    pipe.scheduler.set_timesteps(STEPS)
    return schedule_of(pipe)


SCHEDULE = usual_schedule()
LATE = max(index for index in range(STEPS) if SCHEDULE[index])


@pytest.fixture(scope="module")
def compiled_pipe():
    return od.compile_pipe(models.sd_pipeline(), ignores=ONLY_DENOISERS)


@pytest.fixture
def pipe(compiled_pipe):
    """A pipeline of its own around the shared modules."""
    pipe = sibling(compiled_pipe, diffusers.StableDiffusionPipeline)
    od.enable_step_cache(pipe)
    notice_once.cache_clear()
    return pipe


def sibling(pipe, kind, **parts):
    other = kind(**pipe.components | {"scheduler": copy.deepcopy(pipe.scheduler)} | parts)
    other.set_progress_bar_config(disable=True)
    return other


def generate(pipe, seed=0, steps=STEPS, **arguments):
    usual = {} if "image" in arguments else {"height": 32, "width": 32}
    usual["prompt"] = "a red star"
    generator = torch.Generator().manual_seed(seed)
    return pipe(**usual | arguments, num_inference_steps=steps, generator=generator, output_type="latent").images


def skips(module, function):
    """Whether each call of the module was a cached step, and the function's result."""
    steps = []
    with pytest.MonkeyPatch.context() as patch:
        compiled = module._compiled
        forward = compiled.forward
        patch.setattr(compiled, "forward", lambda *call: steps.append(step_for(module)) or forward(*call))
        result = function()
    return [bool(step and step.skipped) for step in steps], result


def at_step(when, change):
    """A callback that makes the change just before that step."""

    def callback(pipe, index, timestep, tensors):
        return (change(tensors) if index + 1 == when else None) or {}

    return {"callback_on_step_end": callback, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}


def test_a_seed_repeats_and_disabling_restores_the_image(device):
    pipe = od.compile_pipe(models.sd_pipeline().to(device), ignores=ONLY_DENOISERS)
    uncached = generate(pipe)
    od.enable_step_cache(pipe)
    skipped, cached = skips(pipe.unet, lambda: generate(pipe))
    assert skipped == SCHEDULE
    assert 1e-4 < relative_error(cached, uncached) < 0.5

    before = pipe.unet.graph_stats()
    generate(pipe, seed=1)
    assert torch.equal(generate(pipe), cached)
    od.disable_step_cache(pipe)
    assert torch.equal(generate(pipe), uncached)
    after = pipe.unet.graph_stats()
    assert sorted(after.shapes) == sorted(before.shapes)  # they are listed by their last use
    assert dataclasses.replace(after, shapes=before.shapes) == before
    assert len(before.captures) == 1
    assert not pipe.unet._forward_hooks and not pipe.unet._forward_pre_hooks


def test_the_demo_comes_4_db_closer_than_with_plain_steps_of_the_same_cost():
    pipe = od.compile_pipe(od.load_pipeline("demo", bits=16, device="cpu"), ignores=ONLY_DENOISERS)
    call = {"prompt": ["a red star on snow", "a blue ring on sand"] * 4, "height": 128, "width": 128}
    uncached = generate(pipe, steps=30, **call)

    def decibels(steps):
        return -10 * (generate(pipe, steps=steps, **call) - uncached).square().flatten(1).mean(1).log10().mean()

    plain = decibels(steps_of_the_same_cost(30, 2))
    enable_with_policy(pipe, 2, Policy(corrected=0))
    forecast_alone = decibels(30)
    od.enable_step_cache(pipe)
    assert decibels(30) > max(plain + 4, forecast_alone)


def test_an_interrupted_image_leaves_nothing_behind(pipe):
    def interrupt(*_):
        raise KeyboardInterrupt

    expected = generate(pipe)
    with pytest.raises(KeyboardInterrupt), pipe.unet.register_forward_hook(interrupt):
        generate(pipe, seed=1)
    with pytest.raises(KeyboardInterrupt):
        generate(pipe, seed=1, **at_step(LATE, interrupt))
    assert step_for(pipe.unet) is None
    assert torch.equal(generate(pipe), expected)


def test_threads_that_share_a_denoiser_each_get_their_own_image(pipe):
    pipes = [pipe, *(sibling(pipe, diffusers.StableDiffusionPipeline) for _ in range(2))]
    od.enable_step_cache(pipes[1])
    prompt = dict(zip(("prompt_embeds", "negative_prompt_embeds"), pipe.encode_prompt("a", "cpu", 1, True)))
    expected = [generate(pipes[seed], seed, prompt=None, **prompt) for seed in range(3)]
    barrier = threading.Barrier(3, timeout=60)

    def in_lockstep(*_):
        barrier.wait()
        return {}

    def in_thread(seed):
        return generate(pipes[seed], seed, prompt=None, **prompt, callback_on_step_end=in_lockstep)

    with ThreadPoolExecutor(3) as threads:
        assert all(map(torch.equal, threads.map(in_thread, range(3)), expected))


def test_img2img_has_a_schedule_for_the_steps_that_it_runs(pipe):
    img2img = sibling(pipe, diffusers.StableDiffusionImg2ImgPipeline)
    od.enable_step_cache(img2img)
    start = {"image": torch.rand(1, 3, 32, 32), "strength": 0.5}
    assert skips(pipe.unet, lambda: generate(img2img, steps=2 * STEPS, **start))[0] == schedule_of(img2img)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (diffusers.HeunDiscreteScheduler, lambda due: [skipped for skipped in due for _ in range(2)][:-1]),
        (diffusers.PNDMScheduler, lambda due: [False, *due]),
    ],
)
def test_a_scheduler_that_repeats_timesteps(pipe, kind, expected):
    pipe.scheduler = kind.from_config(pipe.scheduler.config, skip_prk_steps=True)
    assert skips(pipe.unet, lambda: generate(pipe))[0] == expected(schedule_of(pipe))


@pytest.mark.parametrize("change", ["lora", "lora scale", "prompt"])
def test_a_change_in_a_callback_takes_effect_in_the_next_step(change):
    pytest.importorskip("peft")
    pipe = od.compile_pipe(models.sd_pipeline(), ignores=ONLY_DENOISERS)
    pipe.load_lora_weights(models.lora(pipe.unet, ("to_v",)), adapter_name="ink")
    od.enable_step_cache(pipe)
    scale = {"scale": 1.0}
    changes = {
        "lora": lambda _: pipe.set_adapters("ink", 0.5),
        "lora scale": lambda _: scale.update(scale=0.5),
        "prompt": lambda tensors: {"prompt_embeds": -tensors["prompt_embeds"]},
    }
    arguments = at_step(LATE, changes[change]) | {"cross_attention_kwargs": scale}
    skipped, _ = skips(pipe.unet, lambda: generate(pipe, **arguments))
    assert skipped == SCHEDULE[:LATE] + [False] * (STEPS - LATE)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_prompt_is_followed_by_its_values(pipe, in_place):
    def callback(pipe, index, timestep, tensors):
        prompt = tensors["prompt_embeds"] if in_place else tensors["prompt_embeds"].clone()
        return {"prompt_embeds": prompt.neg_() if index + 1 == LATE else prompt}

    arguments = {"callback_on_step_end": callback, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    skipped, _ = skips(pipe.unet, lambda: generate(pipe, **arguments))
    assert skipped == SCHEDULE[:LATE] + [False] * (STEPS - LATE)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("writer", ["callback", "hook"])
def test_a_write_to_the_prompt_that_advances_no_version_is_seen(pipe, mode, writer):
    calls = itertools.count()

    def callback(pipe, index, timestep, tensors):
        if index + 1 == LATE:
            tensors["prompt_embeds"].data.neg_()
        return {}

    def hook(unet, args, kwargs):
        if next(calls) == LATE:
            kwargs["encoder_hidden_states"].data.neg_()

    arguments = {"callback_on_step_end": callback, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    with mode(), contextlib.ExitStack() as stack:
        if writer == "hook":
            stack.enter_context(pipe.unet.register_forward_pre_hook(hook, with_kwargs=True))
            arguments = {}
        skipped, _ = skips(pipe.unet, lambda: generate(pipe, **arguments))
    assert skipped == SCHEDULE[:LATE] + [False] * (STEPS - LATE)


@pytest.mark.parametrize(("count", "guess_mode"), [(1, True), (2, False)])
def test_controlnets_skip_their_deep_part_and_the_image_stays_the_same(pipe, count, guess_mode):
    nets = [models.controlnet(seed) for seed in range(count)]
    image = torch.rand(1, 3, 32, 32)
    parts = {"controlnet": nets if count > 1 else nets[0]}
    controlled = sibling(pipe, diffusers.StableDiffusionControlNetPipeline, **parts)
    od.enable_step_cache(controlled)
    arguments = {"image": [image] * count if count > 1 else image, "guess_mode": guess_mode}
    arguments["control_guidance_end"] = (LATE + 0.5) / STEPS  # the scale is 0 from that step on
    od.compile_pipe(controlled, ignores=ONLY_DENOISERS)
    net = controlled.controlnet.nets[0] if count > 1 else controlled.controlnet
    skipped, actual = skips(net, lambda: generate(controlled, **arguments))
    assert skipped == SCHEDULE[:LATE] + [False] * (STEPS - LATE)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("onediff_sd.pipeline.cached_loop.RESIDUALS", ())
        skipped, expected = skips(net, lambda: generate(controlled, **arguments))
    assert not any(skipped)
    assert relative_error(actual, expected) < 1e-5


def test_the_two_calls_of_guidance_do_not_mix():
    pipe = od.compile_pipe(transformer_pipelines.flux(), ignores=ONLY_DENOISERS)
    od.enable_step_cache(pipe)
    usual = {"max_sequence_length": 8, "prompt": "a red star"}
    alone = generate(pipe, **usual)
    # With this scale the negative prompt has no effect, unless its feature goes to the other call.
    negative = {"negative_prompt": "snow", "true_cfg_scale": 1 + 1e-6}
    skipped, guided = skips(pipe.transformer, lambda: generate(pipe, **usual, **negative))
    assert skipped == [skipped for skipped in schedule_of(pipe) for _ in range(2)]
    assert relative_error(guided, alone) < 1e-5


def test_a_pipeline_that_iterates_over_its_progress_bar():
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    unet = diffusers.UNet2DModel(8, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=4, **blocks)
    pipe = od.compile_pipe(diffusers.DDIMPipeline(unet.eval(), diffusers.DDIMScheduler()))
    od.enable_step_cache(pipe)
    assert skips(pipe.unet, lambda: pipe(num_inference_steps=STEPS))[0] == schedule_of(pipe)
    assert not pipe.unet._forward_hooks


def test_too_few_steps_all_run(pipe, caplog):
    cached = generate(pipe, steps=4)
    od.disable_step_cache(pipe)
    assert torch.equal(cached, generate(pipe, steps=4))
    assert "gains nothing in 4 steps" in caplog.text


def test_a_denoiser_that_runs_in_parts_runs_every_step_and_says_so(caplog):
    pipe = od.compile_pipe(models.sd_pipeline(), ignores=ONLY_DENOISERS)
    pipe.unet.conv_out.register_forward_hook(lambda *_: None)
    uncached = generate(pipe)
    od.enable_step_cache(pipe)
    assert torch.equal(generate(pipe), uncached)
    assert "skipped nothing, because the denoiser does not run as one compiled graph" in caplog.text


def test_the_setting_is_copied_with_a_pipeline_and_is_not_saved(pipe):
    twin = pickle.loads(pickle.dumps(pipe))
    assert skips(twin.unet, lambda: generate(twin))[0] == SCHEDULE
    assert "cache" not in pipe.to_json_string()


@pytest.mark.parametrize("interval", [0, -2, 2.5, "2", True, None])
def test_a_bad_interval_is_refused(pipe, interval):
    with pytest.raises(od.OneDiffError, match="whole number from 1 up"):
        od.enable_step_cache(pipe, interval)


def test_the_denoiser_may_be_compiled_later_but_before_the_call(compiled_pipe):
    pipe = models.sd_pipeline()
    od.enable_step_cache(pipe)
    with pytest.raises(od.OneDiffError, match="compile_pipe first"):
        generate(pipe)
    pipe.unet = compiled_pipe.unet
    assert skips(pipe.unet, lambda: generate(pipe))[0] == SCHEDULE
