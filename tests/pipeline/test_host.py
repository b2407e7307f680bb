import copy
import inspect
import pickle
from unittest import mock

import diffusers
import pytest
import torch
import transformers
from PIL import Image

import onediff_sd as od
from onediff_sd.generation.schedulers import SCHEDULERS, scheduler_for
from onediff_sd.pipeline import host
from onediff_sd.pipeline.pixels import input_device
from tests import models


@pytest.fixture(scope="module")
def compiled():
    return od.compile_pipe(models.sdxl_pipeline())  # nothing is captured before a call


def keeps_timesteps_on_the_host(pipe):
    pipe.scheduler.set_timesteps(2, device="meta")
    return pipe.scheduler.timesteps.is_cpu


def test_other_pipelines_are_left_alone(compiled):
    assert keeps_timesteps_on_the_host(compiled)
    with pytest.raises(NotImplementedError, match="meta"):  # diffusers' own reads its sigmas back
        keeps_timesteps_on_the_host(models.sd_pipeline())


def test_it_saves_the_same_files(compiled, tmp_path):
    def saved(pipe, folder):
        pipe.save_pretrained(folder)
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}

    assert saved(compiled, tmp_path / "compiled") == saved(models.sdxl_pipeline(), tmp_path / "plain")


def test_it_lists_the_same_components_whatever_a_caller_does_to_the_list(compiled):
    for names in compiled._get_signature_keys(compiled):
        names.clear()
    assert list(compiled.components) == list(models.sdxl_pipeline().components)


def test_a_subclass_has_components_of_its_own(compiled):
    class Smaller(type(compiled)):
        def __init__(self, unet):
            self.register_modules(unet=unet)

    assert list(Smaller(compiled.unet).components) == ["unet"]


def test_it_passes_for_its_class(compiled):
    kind = diffusers.StableDiffusionXLPipeline
    assert isinstance(compiled, kind)
    assert inspect.signature(type(compiled).__call__) == inspect.signature(kind.__call__)


@pytest.mark.parametrize(
    "make",
    [
        copy.copy,
        copy.deepcopy,
        lambda pipe: pickle.loads(pickle.dumps(pipe)),
        diffusers.AutoPipelineForInpainting.from_pipe,
        diffusers.StableDiffusionXLImg2ImgPipeline.from_pipe,
        lambda pipe: type(pipe).from_pipe(pipe, scheduler=type(pipe.scheduler).from_config(pipe.scheduler.config)),
    ],
    ids=["copy", "deepcopy", "pickle", "auto", "from_pipe", "from_config"],
)
def test_copies_keep_the_speed(compiled, make):
    other = make(compiled)
    assert keeps_timesteps_on_the_host(other)
    assert type(other.vae) is type(compiled.vae)


def test_a_scheduler_assigned_later_is_taken_over_at_the_next_call(compiled):
    pipe = copy.copy(compiled)
    pipe.scheduler = diffusers.UniPCMultistepScheduler.from_config(pipe.scheduler.config)
    with pytest.raises(ValueError, match="prompt"):
        pipe()
    assert keeps_timesteps_on_the_host(pipe)


@pytest.mark.parametrize("name", ["encode_prompt", "_get_add_time_ids", "step", "set_timesteps"])
def test_a_method_patched_after_compiling_is_the_one_that_runs(compiled, name, monkeypatch):
    owner = compiled if hasattr(compiled, name) else compiled.scheduler
    monkeypatch.setattr(getattr(diffusers, type(owner).__name__), name, lambda *_: "patched")
    assert getattr(owner, name)(2) == "patched"


def test_an_embedding_of_several_vectors_is_still_spelled_out():
    plain = models.sd_pipeline()
    pipe = od.compile_pipe(copy.copy(plain))
    assert pipe.maybe_convert_prompt("a <ink> star", pipe.tokenizer) == "a <ink> star"
    pipe.tokenizer = copy.deepcopy(pipe.tokenizer)
    pipe.tokenizer.add_tokens(["<ink>", "<ink>_1"])
    assert pipe.maybe_convert_prompt("a <ink> star", pipe.tokenizer) == "a <ink> <ink>_1 star"


def test_only_a_text_encoder_on_the_calls_device_is_spared_the_search(monkeypatch):
    plain = models.sdxl_pipeline()
    pipe = copy.copy(plain)
    host.keep_host_ahead(pipe)
    home = inspect.getmodule(type(plain))
    if not hasattr(home, host.DEVICE_SEARCH):
        pytest.skip("this diffusers does not search")
    search = mock.Mock(return_value=torch.device("cpu"))
    monkeypatch.setattr(home, host.DEVICE_SEARCH, search)

    def searches(pipe, device):
        search.reset_mock()
        token = input_device.set(device)
        try:
            embeddings.append(pipe.encode_prompt("a star")[0])
        finally:
            input_device.reset(token)
        return search.called

    embeddings = []
    assert not searches(pipe, torch.device("cpu"))
    assert searches(pipe, torch.device("meta"))
    assert searches(plain, torch.device("cpu"))
    assert torch.equal(embeddings[0], embeddings[-1])


class Watermark:
    """Like invisible-watermark's, which returns float32 on the CPU."""

    def apply_watermark(self, images):
        return images.cpu().float().flip(-1)


def inpainting(device):
    pipe = diffusers.AutoPipelineForInpainting.from_pipe(models.sdxl_pipeline()).to(device)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def inpaint(pipe, **options):
    image = Image.radial_gradient("L").convert("RGB")
    mask = torch.ones(1, 1, 64, 64).tril()
    size = {"height": 64, "width": 64}
    return pipe("a star", image=image, mask_image=mask, generator=torch.manual_seed(0), **size, **options).images


def test_a_whole_call_gives_diffusers_image(device):
    pipe = inpainting(device)
    pipe.watermark = Watermark()
    expected = inpaint(pipe, num_inference_steps=3)
    od.compile_pipe(pipe, ignores=["text_encoder", "text_encoder_2", "unet", "vae"])
    assert inpaint(pipe, num_inference_steps=3) == expected


class Censor(torch.nn.Module):
    """Like diffusers' safety checker, with the first image flagged."""

    device = torch.device("cpu")

    def forward(self, images, clip_input):
        images[0] = 0
        return images, [True, False]


def test_the_safety_checker_still_blacks_out(device):
    pipe = models.sd_pipeline().to(device)
    pipe.safety_checker = Censor()
    pipe.feature_extractor = transformers.CLIPImageProcessor()
    od.compile_pipe(pipe, ignores=["text_encoder", "unet", "vae"])
    flagged, other = pipe(["a", "b"], num_inference_steps=1, height=32, width=32).images
    assert flagged.getbbox() is None
    assert other.getbbox() is not None


@pytest.mark.gpu
def test_nothing_between_two_steps_waits_for_the_gpu():
    def forbid_waits(pipe, index, timestep, tensors):
        torch.cuda.set_sync_debug_mode("error" if index in (1, 2) else "default")
        return tensors

    pipe = od.compile_pipe(inpainting("cuda").to(dtype=torch.float16))
    own = pipe.scheduler
    try:
        for name in SCHEDULERS:
            pipe.scheduler = scheduler_for(own, name, 6)
            assert inpaint(pipe, num_inference_steps=6, callback_on_step_end=forbid_waits)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [half.graph_stats().rebinds for half in (pipe.vae.encoder, pipe.vae.decoder)] == [1, 1]
