import functools

import diffusers
import pytest
import torch
import transformers

import onediff_sd as od
from onediff_sd.errors import OneDiffError
from onediff_sd.generation.prompts import chunk_count, encode_prompts
from tests import models
from tests.pipeline.simulated_gpu import waits_forbidden

NAMES = ("prompt_embeds", "negative_prompt_embeds", "pooled_prompt_embeds", "negative_pooled_prompt_embeds")
FULL = "a " * 75  # one chunk


def t5(tokenizer, width):
    config = transformers.T5Config(vocab_size=len(tokenizer), d_model=width, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    return transformers.T5EncoderModel(config).eval()


def flux():
    sd = pipeline("sd")
    return diffusers.FluxPipeline(None, None, sd.text_encoder, sd.tokenizer, t5(sd.tokenizer, 16), sd.tokenizer, None)


def sd3():
    clip = pipeline("sdxl").text_encoder_2
    tokenizer = pipeline("sdxl").tokenizer
    encoders = [clip, tokenizer, clip, tokenizer, t5(tokenizer, 64), tokenizer]
    return diffusers.StableDiffusion3Pipeline(None, None, None, *encoders)


def qwen():
    tokenizer = pipeline("sd").tokenizer
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    config = transformers.Qwen2Config(vocab_size=len(tokenizer), hidden_size=8, intermediate_size=8, **heads)
    return diffusers.QwenImagePipeline(None, None, transformers.Qwen2Model(config).eval(), tokenizer, None)


@functools.cache
def pipeline(kind):
    unets = {"sd": models.sd_pipeline, "sdxl": models.sdxl_pipeline, "refiner": models.refiner_pipeline}
    return (unets | {"flux": flux, "sd3": sd3, "qwen": qwen})[kind]()


def encode(kind, prompt, negative=None, clip_skip=None):
    return encode_prompts(pipeline(kind), [prompt], [negative], guided=True, clip_skip=clip_skip)


@pytest.mark.parametrize(("kind", "clip_skip"), [("sd", None), ("sdxl", None), ("sdxl", 1), ("refiner", None)])
@pytest.mark.parametrize("negative", [None, "", "blue"])
def test_a_short_prompt_gives_diffusers_embeddings(kind, clip_skip, negative):
    prompt = "A (red) star, [on] snow!"
    options = {"device": "cpu", "num_images_per_prompt": 1, "do_classifier_free_guidance": True}
    expected = pipeline(kind).encode_prompt(prompt, negative_prompt=negative, clip_skip=clip_skip, **options)
    torch.testing.assert_close(encode(kind, prompt, negative, clip_skip), dict(zip(NAMES, expected)))


def test_clip_skip_on_sd_norms_an_earlier_layer():
    pipe = pipeline("sd")
    ids = pipe.tokenizer("a star", padding="max_length", return_tensors="pt").input_ids
    layers = pipe.text_encoder(ids, output_hidden_states=True).hidden_states
    expected = torch.nn.functional.layer_norm(layers[-2], [32])
    torch.testing.assert_close(encode("sd", "a star", clip_skip=1)["prompt_embeds"], expected)
    with pytest.raises(OneDiffError, match="can skip 0 to"):
        encode("sd", "a star", clip_skip=len(layers))


@pytest.mark.parametrize("kind", ["sd", "sdxl"])
@pytest.mark.parametrize("long_side", [0, 1])
def test_a_long_prompt_is_its_chunks_in_a_row(kind, long_side):
    def states(text):
        return encode(kind, text)["prompt_embeds"]

    texts = ["blue", "blue"]
    texts[long_side] = FULL + "red star"
    actual = encode(kind, *texts)
    assert chunk_count(pipeline(kind), *texts) == 2
    torch.testing.assert_close(actual[NAMES[long_side]], torch.cat([states(FULL), states("red star")], dim=1))
    torch.testing.assert_close(actual[NAMES[1 - long_side]], torch.cat([states("blue"), states("")], dim=1))


def test_a_word_is_not_split_between_chunks():
    actual = encode("sd", "a " * 74 + "zqzq")["prompt_embeds"]
    torch.testing.assert_close(actual[:, 77:], encode("sd", "zqzq")["prompt_embeds"])


def test_without_guidance_the_negative_prompt_is_not_read():
    arguments = encode_prompts(pipeline("sd"), ["a"], [FULL * 2], guided=False)
    assert {name: value.shape for name, value in arguments.items()} == {"prompt_embeds": (1, 77, 32)}
    assert chunk_count(pipeline("sd"), "a", FULL * 2, guided=False) == 1


@pytest.mark.parametrize(("kind", "position"), [("sd", 2), ("sdxl", 2), ("flux", 2), ("sd3", 77 + 2)])
def test_a_weight_scales_its_own_tokens_distance_from_the_empty_prompt(kind, position):
    expected = encode(kind, "a b c")["prompt_embeds"]
    empty = encode(kind, "")["prompt_embeds"]
    expected[0, position] += 0.5 * (expected - empty)[0, position]
    torch.testing.assert_close(encode(kind, "a (b:1.5) c")["prompt_embeds"], expected)


def test_a_weight_scales_qwens_own_tokens():
    plain = encode("qwen", "a b c")["prompt_embeds"]
    weighted = encode("qwen", "a (b:2) c")["prompt_embeds"]
    changed = (plain != weighted).any(dim=-1)
    assert changed.sum() == 1
    assert torch.equal(weighted[changed], 2 * plain[changed])


def test_companions_in_a_batch_change_nothing():
    requests = [("a star", None), ("a (red:1.2) star", "blue"), ("a star", None)]
    batch = encode_prompts(pipeline("sdxl"), *zip(*requests), guided=True)
    for index, request in enumerate(requests):
        for name, alone in encode("sdxl", *request).items():
            assert torch.equal(batch[name][index], alone[0])
    with pytest.raises(ValueError, match="one chunk count"):
        encode_prompts(pipeline("sdxl"), ["a", FULL * 2], [None, None], guided=True)


def test_sd3_gets_diffusers_embeddings_and_more_room_for_a_long_prompt():
    expected = pipeline("sd3").encode_prompt("a star", None, None, negative_prompt="blue", clip_skip=1)
    actual = encode("sd3", "a star", "blue", clip_skip=1)
    torch.testing.assert_close([actual[name] for name in NAMES], list(expected))
    assert encode("sd3", "a", "a " * 300)["prompt_embeds"].shape[1] == 77 + 512


@pytest.mark.parametrize(("kind", "words"), [("sd", 2000), ("flux", 500), ("sd3", 500), ("qwen", 800)])
def test_the_last_word_counts_and_more_than_the_limit_is_refused(kind, words):
    one, other = (encode(kind, "a " * words + last)["prompt_embeds"] for last in "bc")
    assert not torch.equal(one, other)
    with pytest.raises(OneDiffError, match="Shorten it"):
        chunk_count(pipeline(kind), "a", "a " * 2 * words)


def test_compiled_encoders_give_the_same_and_never_make_the_host_wait(device):
    def encoded(pipe):
        return encode_prompts(pipe, [FULL + "(red:1.2)"], ["blue"], guided=True, clip_skip=1)

    pipe = models.sdxl_pipeline().to(device)
    expected = encoded(pipe)
    od.compile_pipe(pipe)
    for _ in range(2):  # to capture, and to record
        encoded(pipe)
    with waits_forbidden(device):
        actual = encoded(pipe)
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-2)
