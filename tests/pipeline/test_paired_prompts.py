import copy

import diffusers
import pytest
import torch

import onediff_sd as od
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
    seen = []
    with torch.no_grad():
        expected = plain.encode_prompt(prompt, "cpu", 3, True, **options)
        with pipe.text_encoder.register_forward_hook(lambda *_: seen.append(1)):
            actual = pipe.encode_prompt(prompt, "cpu", 3, True, **options)
    torch.testing.assert_close(actual, expected)
    assert len(seen) == calls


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
