"""Switching adapters while the model is moved, loaded, quantized, offloaded and shared."""

import copy
import gc
import os
import pickle
import sys
import weakref

import accelerate
import diffusers
import pytest
import torch
from safetensors.torch import load_file

import onediff_sd as od
from onediff_sd.generation.loras import state, switching, weights
from tests import models
from tests.generation.loras.common import assert_weights, save, weights_of
from tests.scenarios.twins import TOLERANCES, _calibration, generate, notices, pipeline, step


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loras")
    text_encoder = pipeline(models.sd_pipeline, torch.device("cpu")).text_encoder
    first = models.lora(models.unet(), ("to_q", "conv1")) | models.lora(text_encoder, ("fc1",), part="text_encoder")
    second = models.lora(models.unet(), ("to_q", "conv2"), rank=2, seed=1)
    return save(folder / "a", first), save(folder / "b", second)


@pytest.fixture(params=[16, 8])
def bits(request):
    return request.param


@pytest.fixture
def model(device, bits):
    return pipeline(models.sd_pipeline, device, bits)


def test_the_weights_depend_only_on_the_active_adapters(model, files, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    a, b = files
    seen = {}
    for loras in [(), ((a, 1),), ((b, 1),), ((a, 0.5), (b, 2)), ((a, 1),), (), ((a, 0.5), (b, 2)), ((b, 1),)]:
        with torch.inference_mode():
            od.set_loras(model, loras)
        assert_weights(model, seen.setdefault(loras, weights_of(model)))
    od.set_loras(model, [(a, 0)])
    assert_weights(model, seen[()])
    assert len({sum(x.abs().sum().item() for x in found.values()) for found in seen.values()}) == len(seen)


def test_a_small_adapter_survives_at_8_bits(device, file):
    model = pipeline(models.sd_pipeline, device, 8)
    tensors = models.lora(models.unet(), ("mid_block.resnets.0.conv1",), size=0.003)
    down, up = (factor.flatten(1) for factor in tensors.values())
    int8 = model.unet.mid_block.resnets[0].conv1.weight.int8
    before = int8.dequantize()
    od.set_loras(model, [(save(file, tensors), 1)])
    assert models.projection((int8.dequantize() - before).cpu(), up @ down) == pytest.approx(1, abs=0.15)


def test_a_repeat_does_no_work_and_a_recent_file_is_not_read_again(model, files, monkeypatch):
    a, b = files
    od.set_loras(model, [(a, 1)])
    od.set_loras(model, [(b, 1)])
    monkeypatch.delattr(switching, "read_adapter")
    od.set_loras(model, [(a, 1)])
    monkeypatch.delattr(weights, "write_all")
    od.set_loras(model, [(str(a), 1.0)])


def test_inactive_adapters_stay_within_the_limit(pipe, files, monkeypatch):
    recent = state.State.of(pipe.unet).recent
    for path in files:
        od.set_loras(pipe, [(path, 1)])
    first, second = recent.values()
    monkeypatch.setattr(state, "CACHE_BYTES", first.nbytes + second.nbytes - 1)
    od.set_loras(pipe, [])
    assert list(recent.values()) == [second]


def test_a_file_replaced_on_disk_is_read_again(pipe, file):
    tensors = models.lora(pipe.unet, ("to_q",))
    od.set_loras(pipe, [(save(file, tensors), -1)])
    expected = weights_of(pipe)
    od.set_loras(pipe, [(file, 1)])
    times = file.stat()
    save(file, {key: -tensor if "lora_B" in key else tensor for key, tensor in tensors.items()})
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))  # as `cp -p` leaves it
    od.set_loras(pipe, [(file, 1)])
    assert_weights(pipe, expected)


def write_through_data(unet, checkpoint):
    for name, parameter in unet.named_parameters():
        parameter.data.copy_(checkpoint[name])


def replace_data(unet, checkpoint):
    for name, parameter in unet.named_parameters():
        parameter.data = checkpoint[name]


@pytest.mark.parametrize(
    "load",
    [
        lambda unet, checkpoint: unet.load_state_dict(checkpoint),
        lambda unet, checkpoint: unet.load_state_dict(checkpoint, assign=True),
        write_through_data,
        replace_data,
    ],
    ids=["load_state_dict", "assign", "copy_", "data"],
)
def test_a_checkpoint_loaded_meanwhile_is_the_new_original(model, files, device, bits, load):
    fresh = pipeline(models.sd_pipeline, device, bits)
    checkpoint = models.fine_tuned(pipeline(models.sd_pipeline, device).unet)
    load(fresh.unet, copy.deepcopy(checkpoint))
    od.set_loras(model, [(files[0], 1)])
    with notices() as given:
        load(model.unet, checkpoint)
        od.set_loras(model, [(files[0], 1)])
    assert "were replaced" in given[0]
    without = weights_of(fresh)
    od.set_loras(fresh, [(files[0], 1)])
    assert_weights(model, weights_of(fresh))
    od.set_loras(model, [])
    assert_weights(model, without)


@pytest.mark.parametrize(
    "change",
    [
        lambda pipe: pipe.to(torch.bfloat16),
        lambda pipe: pipe.to("cpu", silence_dtype_warnings=True),
        lambda pipe: pipe.unet.to(memory_format=torch.channels_last),
        lambda pipe: setattr(pipe, "unet", pickle.loads(pickle.dumps(pipe.unet))),
        lambda pipe: setattr(pipe, "unet", copy.deepcopy(pipe.unet)),
    ],
    ids=["cast", "moved", "layout", "pickled", "copied"],
)
def test_the_originals_follow_the_model(model, files, device, bits, change):
    fresh = pipeline(models.sd_pipeline, device, bits)
    change(fresh)
    od.set_loras(model, [(files[0], 1)])
    change(model)
    od.set_loras(model, [(files[1], 1)])
    od.set_loras(model, [])
    assert_weights(model, weights_of(fresh))


@pytest.mark.parametrize("in_place", [True, False])
def test_a_small_edit_made_meanwhile_is_kept(pipe, files, in_place):
    weight = pipe.unet.mid_block.resnets[0].conv1.weight
    edit = 0.01 * weight.detach().std() * torch.randn_like(weight)
    expected = weights_of(pipe)
    expected["unet.mid_block.resnets.0.conv1.weight"] += 2 * edit
    od.set_loras(pipe, [(files[0], 1)])
    for _ in range(2):
        if in_place:
            weight.data.add_(edit)
        else:
            weight.data = weight.data + edit
        pipe.to("cpu")
    od.set_loras(pipe, [(files[1], 1)])
    od.set_loras(pipe, [])
    assert_weights(pipe, expected, atol=1e-6)


@pytest.mark.gpu
def test_leaving_the_gpu_frees_the_originals_and_the_factors(files, bits):
    def on_the_gpu():
        held = state.State.of(model.unet)
        originals = [weights.values_of(merged.original) for merged in held.weights._merged.values()]
        changes = [change for adapter in held.recent.values() for change in adapter.all_changes()]
        factors = [tensor for change in changes for tensor in change.tensors()]
        return {tensor.is_cuda for tensor in originals + factors}

    model = pipeline(models.sd_pipeline, torch.device("cuda"), bits)
    bare = weights_of(model)
    for path in files:
        od.set_loras(model, [(path, 0.01)])
    adapted = weights_of(model)
    with notices() as given:
        assert model.to("cpu", silence_dtype_warnings=True) is model
        assert on_the_gpu() == {False}
        model.to("cuda")
        assert on_the_gpu() == {True}
        for loras, expected in (([], bare), ([(files[1], 0.01)], adapted)):
            od.set_loras(model, loras)
            assert_weights(model, expected)
    assert not given


def test_moved_factors_give_their_memory_back(pipe, files):
    od.set_loras(pipe, [(files[0], 1)])
    (adapter,) = state.State.of(pipe.unet).recent.values()
    held = [weakref.ref(tensor.untyped_storage()) for change in adapter.all_changes() for tensor in change.tensors()]
    assert all(storage() is not None for storage in held)
    adapter.device = torch.device("meta")  # stands for another device
    adapter.follow(adapter.device)
    assert all(storage() is None for storage in held)


def test_a_compiled_pipeline_with_adapters_still_passes_for_its_class(pipe, files):
    od.set_loras(od.compile_pipe(pipe), [(files[0], 1)])
    other = diffusers.AutoPipelineForImage2Image.from_pipe(pipe)
    assert type(other) is diffusers.StableDiffusionImg2ImgPipeline
    assert other.unet is pipe.unet
    assert type(pickle.loads(pickle.dumps(pipe))) is type(pipe)


def test_quantizing_does_not_bake_an_adapter_in(device, files):
    model = pipeline(models.sd_pipeline, device)
    fresh = pipeline(models.sd_pipeline, device, 8)
    od.set_loras(model, [(files[0], 1)])
    od.quantize(model, _calibration(models.sd_pipeline))
    for loras in ([(files[0], 1)], []):
        od.set_loras(model, loras)
        od.set_loras(fresh, loras)
        assert_weights(model, weights_of(fresh))


def with_embedding(path, source):
    return save(path, load_file(source) | {"bundle_emb.InkStyle.string_to_param.*": torch.randn(2, 32)})


def offload_models(pipe, device):
    pipe.enable_model_cpu_offload(device=device)


def offload_layers(pipe, device):
    """As `enable_sequential_cpu_offload` does, which needs a GPU."""
    for part in (pipe.text_encoder, pipe.unet, pipe.vae):
        accelerate.cpu_offload(part, device)


@pytest.mark.parametrize("offload", [offload_models, offload_layers])
def test_an_offloaded_model(model, device, bits, files, file, offload):
    a = with_embedding(file, files[0])
    plain = pipeline(models.sd_pipeline, device)
    call = {"prompt": "inkstyle", "num_inference_steps": 1, "output_type": "latent"}
    never_adapted = copy.deepcopy(model)
    od.set_loras(model, [(files[1], 1)])
    offload(model, device)
    for loras in ([(a, 1)], [(a, -1)], []):
        od.set_loras(plain, loras)
        od.set_loras(model, loras)
        error = models.relative_error(generate(model, **call), generate(plain, **call))
        assert error < (1e-3 if bits == 16 else TOLERANCES[torch.int8])
    offload(never_adapted, device)
    assert torch.equal(generate(model, **call), generate(never_adapted, **call))


def test_bundled_embeddings_come_and_go_with_their_adapter(pipe, files, file):
    before = weights_of(pipe)
    ids = pipe.tokenizer("inkstyle").input_ids
    od.set_loras(pipe, [(with_embedding(file, files[0]), 1)])
    table = pipe.text_encoder.get_input_embeddings().weight
    assert pipe.tokenizer("inkstyle").input_ids[1:-1] == [len(table) - 2]
    od.set_loras(pipe, [(files[1], 1)])
    assert pipe.tokenizer("inkstyle").input_ids == ids
    od.set_loras(pipe, [])
    assert_weights(pipe, before)


@pytest.mark.parametrize("failing", [2, 12, 19], ids=["restoring", "merging", "later"])
def test_a_switch_that_runs_out_of_memory_changes_nothing(model, files, failing, monkeypatch):
    def write_all(writes, real=weights.write_all):
        for write in writes:
            real([write])
            done.append(write)
            if len(done) == failing:
                raise torch.OutOfMemoryError

    done = []
    monkeypatch.setattr(weights, "BATCH", 5)
    od.set_loras(model, [(files[0], 1)])
    before = weights_of(model)
    monkeypatch.setattr(weights, "write_all", write_all)
    with pytest.raises(torch.OutOfMemoryError):
        od.set_loras(model, [(files[1], 1)])
    assert_weights(model, before)


def test_pipelines_that_share_modules_agree_and_free_them(files):
    pipe = pipeline(models.sd_pipeline, torch.device("cpu"))
    before = weights_of(pipe)
    other = od.compile_pipe(diffusers.StableDiffusionImg2ImgPipeline.from_pipe(pipe))
    od.set_loras(pipe, [(files[0], 1)])
    od.set_loras(other, [])
    assert_weights(pipe, before)
    kept = weakref.ref(state.State.of(pipe.unet))
    del pipe, other
    gc.collect()
    assert kept() is None


def test_under_a_hook(pipe, files):
    plain = copy.deepcopy(pipe)
    od.compile_pipe(pipe).unet.conv_in.register_forward_hook(lambda *_: None)
    for each in (pipe, plain):
        od.set_loras(each, [(files[0], 1)])
    assert models.relative_error(step(pipe), step(plain)) < 1e-4


def test_fused_projections_are_refused_until_they_are_unfused(pipe, files):
    before = weights_of(pipe)["unet.mid_block.resnets.0.conv1.weight"]
    pipe.unet.fuse_qkv_projections()
    with pytest.raises(od.OneDiffError, match="unfuse_qkv_projections"):
        od.set_loras(pipe, [(files[0], 1)])
    assert torch.equal(pipe.unet.mid_block.resnets[0].conv1.weight, before)
    pipe.unet.unfuse_qkv_projections()
    od.set_loras(pipe, [(files[0], 1)])
    assert not torch.equal(pipe.unet.mid_block.resnets[0].conv1.weight, before)


def test_onediffs_calls(pipe, files):
    def assert_active(*loras):
        od.set_loras(plain, loras)
        assert_weights(pipe, weights_of(plain))

    a, b = files
    plain = copy.deepcopy(pipe)
    od.load_and_fuse_lora(pipe, a.parent, "a", weight_name=a.name, lora_scale=0.5, offload_device="cpu")
    od.load_and_fuse_lora(pipe, load_file(b))
    assert_active((a, 0.5), (b, 1))
    od.unfuse_lora(pipe)
    assert_active()
    od.set_and_fuse_adapters(pipe, ["a", "default_0"], [2, -1])
    assert_active((a, 2), (b, -1))
    od.delete_adapters(pipe, "a")
    assert_active((b, -1))
    with pytest.raises(od.OneDiffError, match=r"No adapter is called a\. .* default_0"):
        od.set_and_fuse_adapters(pipe, "a")
    od.set_and_fuse_adapters(pipe, adapter_weights=0.3)
    assert_active((b, 0.3))
    od.delete_adapters(pipe)
    assert_active()
