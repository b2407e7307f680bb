import contextlib
import copy
import functools
from unittest import mock

import diffusers
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.clip import modeling_clip

import onediff_sd as od
from onediff_sd.pipeline.paired_prompts import encodes_twice
from tests import models

LONG = "a red star " * 40


@pytest.fixture(scope="module")
def plain():
    return models.sd_pipeline()


@pytest.fixture(scope="module")
def pipe(plain):
    return od.compile_pipe(copy.copy(plain), ignores=["unet", "vae"])


@pytest.mark.parametrize(
    ("prompt", "options", "calls"),
    [
        ("a star", {}, 1),
        ("a star", {"negative_prompt": "blue"}, 1),
        (["a star", "a ring"], {}, 1),
        (["a star", "a ring"], {"negative_prompt": ["blue", "snow"]}, 1),
        ("a star", {"negative_prompt": LONG}, 2),
        (LONG, {}, 2),
    ],
)
def test_the_embeddings_are_diffusers_own(plain, pipe, prompt, options, calls):
    before = pipe.text_encoder._compiled.calls
    with torch.no_grad():
        expected = plain.encode_prompt(prompt, "cpu", 3, True, **options)
        actual = pipe.encode_prompt(prompt, "cpu", 3, True, **options)
    torch.testing.assert_close(actual, expected)
    assert pipe.text_encoder._compiled.calls - before == calls


class Centered(nn.Module):
    def forward(self, x):
        return x - x.mean()


def last_norm(encoder):
    return getattr(encoder, "text_model", encoder).final_layer_norm


def center_any_norm(module, _, y):
    return y - y.mean((0, 1)) if isinstance(module, nn.LayerNorm) else y


def stress_a_word(_module, _args, output):
    output[0][0, 2] *= 2


def centering(owner, name):
    own = getattr(owner, name)

    @functools.wraps(own)
    def patch(*args, **kwargs):
        result = own(*args, **kwargs)
        return result - result.mean((0, 1))

    return mock.patch.object(owner, name, patch)


class CenteringMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result - result.mean((0, 1)) if function is F.layer_norm else result


def centered_values(own):
    return lambda module, query, key, value, *a, **k: own(module, query, key, value - value.mean(0), *a, **k)


@contextlib.contextmanager
def eager_attention_that_centers(encoder):
    patch = centered_values(modeling_clip.eager_attention_forward)
    with (
        mock.patch.object(encoder.config, "_attn_implementation_internal", "eager"),
        mock.patch.object(modeling_clip, "eager_attention_forward", patch),
    ):
        yield


MIXING_ROWS = {
    "a layer's class": lambda _: centering(modeling_clip.CLIPTextEmbeddings, "forward"),
    "a function of PyTorch": lambda _: centering(F, "embedding"),
    "an operator": lambda _: centering(torch, "sigmoid"),
    "a mode": lambda _: CenteringMode(),
    "a function beside its class": eager_attention_that_centers,
    "a registered attention": lambda _: mock.patch.dict(
        ALL_ATTENTION_FUNCTIONS._local_mapping, sdpa=centered_values(ALL_ATTENTION_FUNCTIONS["sdpa"])
    ),
    "a hook": lambda encoder: encoder.register_forward_hook(stress_a_word),
    "a layer's hook": lambda encoder: last_norm(encoder).register_forward_hook(center_any_norm),
    "a global hook": lambda _: nn.modules.module.register_module_forward_hook(center_any_norm),
    "a layer's forward": lambda encoder: mock.patch.object(last_norm(encoder), "forward", Centered().forward),
    "a layer": lambda encoder: mock.patch.dict(
        getattr(encoder, "text_model", encoder)._modules, final_layer_norm=Centered()
    ),
}


@pytest.mark.parametrize("patch", MIXING_ROWS.values(), ids=MIXING_ROWS)
@torch.no_grad()
def test_a_users_code_in_the_encoder_gets_each_prompt_alone(plain, pipe, patch):
    arguments = ("a red star", "cpu", 1, True, "snow")
    with patch(plain.text_encoder):  # whose layers and hooks the compiled one shares
        torch.testing.assert_close(pipe.encode_prompt(*arguments), plain.encode_prompt(*arguments))


def test_a_pipeline_whose_tokenizer_has_another_name_is_left_alone():
    assert encodes_twice(diffusers.StableDiffusionImg2ImgPipeline)
    assert not encodes_twice(diffusers.UniDiffuserPipeline)


@torch.no_grad()
def test_an_embedding_of_several_vectors_is_spelled_out_on_both_sides():
    plain = models.sd_pipeline()
    plain.load_textual_inversion({"<ink>": torch.randn(2, plain.text_encoder.config.hidden_size)})
    pipe = od.compile_pipe(copy.copy(plain))
    arguments = ("an <ink> star", "cpu", 1, True, "<ink>")
    torch.testing.assert_close(pipe.encode_prompt(*arguments), plain.encode_prompt(*arguments))


@torch.no_grad()
def test_what_was_given_or_not_asked_for_is_left_so(pipe):
    embeddings, negative = pipe.encode_prompt("a star", "cpu", 1, False)
    assert negative is None
    assert torch.equal(pipe.encode_prompt("a ring", "cpu", 1, True, negative_prompt_embeds=embeddings)[1], embeddings)
    assert torch.equal(pipe.encode_prompt(None, "cpu", 1, True, prompt_embeds=embeddings)[0], embeddings)


@pytest.mark.parametrize(("negative", "error"), [("blue", TypeError), (["blue"], ValueError)])
@torch.no_grad()
def test_negatives_that_do_not_fit_get_diffusers_error(pipe, negative, error):
    with pytest.raises(error, match="negative_prompt"):
        pipe.encode_prompt(["a star", "a ring"], "cpu", 1, True, negative)


def test_a_method_patched_after_compiling_gets_the_callers_arguments(pipe, monkeypatch):
    monkeypatch.setattr(diffusers.StableDiffusionPipeline, "encode_prompt", lambda _, *args: args)
    assert pipe.encode_prompt("a star", "cpu", 1, True) == ("a star", "cpu", 1, True)
