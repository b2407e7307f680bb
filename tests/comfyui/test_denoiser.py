import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from onediff_sd.comfyui import hints
from onediff_sd.comfyui.denoiser import Denoiser, DenoiserWrapper
from onediff_sd.comfyui.graphs import compile_saving
from onediff_sd.comfyui.steps import step_index
from onediff_sd.compiler import graph_file
from onediff_sd.compiler.step_forecast import POLICY
from onediff_sd.compiler.step_schedule import full_steps
from onediff_sd.errors import notice_once
from tests.comfyui.stand_in import WIDTH, Block, Model, options


@pytest.fixture(autouse=True)
def as_in_comfyui(monkeypatch):
    monkeypatch.setitem(hints.KNOWN, f"{Model.__module__}.Model", "unet")
    monkeypatch.setattr(hints, "LIBRARIES", (*hints.LIBRARIES, f"{Model.__module__}."))
    with torch.inference_mode():
        yield


def wrapper_for(model, folder, cache_interval=1, can_run=True):
    denoiser = compile_saving(Denoiser(model, F.scaled_dot_product_attention), folder / "model")
    return DenoiserWrapper(denoiser, lambda: can_run, lambda: False, cache_interval)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.02 if actual.is_cuda else 1e-4)  # TF32 on a GPU


def test_one_capture_serves_all_sizes_and_runs_and_the_next_start(device, tmp_path):
    model = Model().to(device)
    wrapper = wrapper_for(model, tmp_path)
    for batch, side in ((2, 8), (1, 11), (3, 6)):
        x = torch.randn(batch, 4, side, side + 1, device=device)
        residual = torch.randn(batch, WIDTH, side, side + 1, device=device)
        actual = model(x, {"input": [residual]}, options(wrapper, cond_or_uncond=[0] * batch))
        assert_close(actual, model(x, {"input": [residual]}, options()))
    assert wrapper.denoiser.graph_stats().captures == ["first call"]

    second = wrapper_for(model, tmp_path)
    assert torch.equal(model(x, {"input": [residual]}, options(second, cond_or_uncond=[1])), actual)
    assert (second.denoiser.graph_stats().captures, second.denoiser.graph_stats().graphs) == ([], 1)


def test_a_damaged_graph_file_is_rebuilt_and_a_blocked_folder_is_no_error(tmp_path, caplog):
    model = Model()
    x = torch.randn(2, 4, 8, 8)
    expected = model(x, None, options(wrapper_for(model, tmp_path)))
    (path,) = tmp_path.glob("*.graph")
    whole = path.read_bytes()
    path.write_bytes(whole[:-10])
    assert torch.equal(model(x, None, options(wrapper_for(model, tmp_path))), expected)
    assert "is damaged" in caplog.text
    assert path.read_bytes() == whole

    assert torch.equal(model(x, None, options(wrapper_for(model, path))), expected)
    assert "Graphs are not saved" in caplog.text


def test_a_patch_that_reads_sigma_runs_in_python_around_compiled_blocks(tmp_path):
    def halve_early(hidden, options):
        return hidden / 2 if options["block"] == 1 and options["sigmas"][0].item() > 5 else hidden

    model = Model()
    wrapper = wrapper_for(model, tmp_path)
    x = torch.randn(2, 4, 8, 8)
    for sigma, prompts in ((9.0, [0, 1]), (1.0, [0]), (1.0, [1])):
        patched = {"sigma": sigma, "cond_or_uncond": prompts, "patches": [halve_early]}
        assert_close(model(x, None, options(wrapper, **patched)), model(x, None, options(**patched)))
    stats = wrapper.denoiser.graph_stats()
    assert stats.obstacle and stats.graphs == 1

    wrapper.finish()
    model(x, None, options(wrapper))
    assert wrapper.denoiser.graph_stats().obstacle is None


@pytest.mark.parametrize("base", [Exception, BaseException])  # it depends on the release
def test_a_cancel_during_the_first_trace_is_neither_lost_nor_held_against_the_model(tmp_path, monkeypatch, base):
    cancel = type("InterruptProcessingException", (base,), {})
    pending = [cancel()]
    uninterrupted = Block.forward

    def forward(self, x):
        if pending:
            raise pending.pop()
        return uninterrupted(self, x)

    monkeypatch.setattr(Block, "forward", forward)
    model = Model()
    wrapper = wrapper_for(model, tmp_path)
    x = torch.randn(2, 4, 8, 8)
    with pytest.raises(cancel):
        model(x, None, options(wrapper))
    wrapper.finish()
    assert_close(model(x, None, options(wrapper)), model(x, None, options()))
    assert wrapper.denoiser.graph_stats().obstacle is None


def test_a_graph_file_does_not_say_where_a_patch_came_from(tmp_path):
    plug_in = {"__name__": "/home/someone/nodes"}  # as ComfyUI names the modules of its nodes
    exec("FACTOR = 2\ndef patch(hidden, options): return FACTOR * hidden", plug_in)
    model = Model()
    wrapper = wrapper_for(model, tmp_path)
    model(torch.randn(2, 4, 8, 8), None, options(wrapper, patches=[plug_in["patch"]]))
    (path,) = tmp_path.glob("*.graph")
    contents = str(graph_file.read(path))
    assert "nodes.FACTOR" in contents and "someone" not in contents


def test_code_that_reads_an_option_with_no_patch_gets_its_value(tmp_path, monkeypatch):
    unscaled = Model._forward

    def scaled(self, x, control, transformer_options):
        return unscaled(self, x, control, transformer_options) * transformer_options.get("cond_or_uncond", [5])[0]

    monkeypatch.setattr(Model, "_forward", scaled)
    model = Model()
    wrapper = wrapper_for(model, tmp_path)
    x = torch.randn(2, 4, 8, 8)
    for factor in (2, 3):
        assert_close(model(x, None, options(wrapper, cond_or_uncond=[factor])), factor * unscaled(model, x, None, {}))


def test_wrappers_on_both_sides_run_in_their_order(tmp_path):
    model = Model()
    wrapper = wrapper_for(model, tmp_path)
    x = torch.randn(2, 4, 8, 8)

    def earlier(executor, *args):
        return executor(*args) + 1

    def later(executor, x, *args):
        return executor(2 * x, *args) * 3

    assert_close(model(x, None, options(earlier, wrapper, later)), 3 * model(2 * x, None, options()) + 1)
    assert wrapper.denoiser.graph_stats().graphs == 1


def test_another_model_or_a_partly_loaded_one_is_left_alone(tmp_path):
    model = Model()
    x = torch.randn(2, 4, 8, 8)
    for wrapper in (wrapper_for(Model(), tmp_path), wrapper_for(model, tmp_path, can_run=False)):
        assert torch.equal(model(x, None, options(wrapper)), model(x, None, options()))
        assert wrapper.denoiser.graph_stats().graphs == 0


def test_each_prompt_has_a_step_cache_of_its_own_until_the_run_ends(tmp_path):
    model = Model()
    wrapper = wrapper_for(model, tmp_path, cache_interval=2)
    schedule = torch.linspace(12, 0, 13)
    inputs = {"positive": torch.randn(2, 4, 8, 8), "negative": torch.randn(2, 4, 8, 8)}

    def call(prompt, step, x):
        return model(x, None, options(wrapper, sigma=schedule[step].item(), sample_sigmas=schedule, uuids=[prompt]))

    full = full_steps(tuple(schedule[:-1].tolist()), 2, POLICY.knee, POLICY.power)
    cached = max(set(range(12)) - set(full))
    for step in range(cached):  # an input that stays is forecast exactly, unless it gets another's feature
        for prompt, x in inputs.items():
            assert_close(call(prompt, step, x), model(x, None, options()))
    other = torch.randn(2, 4, 8, 8)
    expected = model(other, None, options())
    assert (call("positive", cached, other) - expected).abs().max() > 0.1
    wrapper.finish()
    assert_close(call("positive", cached, other), expected)


@pytest.mark.parametrize(("visited", "saves"), [([*range(12), 10, 11], True), ([0, 1], False)])
def test_the_notice_that_nothing_was_saved_is_about_the_whole_run(tmp_path, caplog, visited, saves):
    notice_once.cache_clear()
    model = Model()
    wrapper = wrapper_for(model, tmp_path, cache_interval=2)
    schedule = torch.linspace(12, 0, 13)
    x = torch.randn(2, 4, 8, 8)
    for step in visited:  # heunpp2 goes back like this
        model(x, None, options(wrapper, sigma=schedule[step].item(), sample_sigmas=schedule, uuids=["positive"]))
    wrapper.finish()
    assert ("saved nothing" not in caplog.text) == saves


def test_step_index():
    schedule = [10.0, 5.0, 1.0, 0.0]
    assert [step_index(schedule, sigma) for sigma in (11.0, 10.0, 7.0, 5.0, 1.0, 0.0)] == [0, 0, 0, 1, 2, 2]
    assert step_index(schedule, 5.000001) == step_index(schedule, 4.999999) == 1


def test_it_imports_nothing_that_comfyui_lacks():
    modules = ", ".join(f"onediff_sd.comfyui.{name}" for name in ("denoiser", "graphs", "probes", "weights"))
    absent = ["accelerate", "diffusers", "peft", "skimage", "tabulate"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
