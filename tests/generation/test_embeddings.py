import copy
import os

import pytest
import torch
from safetensors.torch import save_file

import onediff_sd as od
from onediff_sd.errors import OneDiffError
from onediff_sd.generation.embeddings import add_embeddings, load_embeddings, remove_embeddings
from onediff_sd.generation.prompts import encode_prompts
from tests import models


@pytest.fixture(scope="module")
def pristine():
    return models.sd_pipeline()


@pytest.fixture
def pipe(pristine):
    return copy.deepcopy(pristine)


def encode(pipe, prompt):
    return encode_prompts(pipe, [prompt], [None], guided=False)


def vectors_of(pipe, words, part="text_encoder"):
    """An embedding of these must act just as the words do."""
    ids = pipe.tokenizer(words, add_special_tokens=False).input_ids
    return getattr(pipe, part).get_input_embeddings().weight[ids].detach()


LAYOUTS = {
    "Ink.safetensors": lambda vectors: {"emb_params": vectors},
    "Ink.pt": lambda vectors: {"string_to_param": {"*": torch.nn.Parameter(vectors)}, "name": "other", "step": 9},
    "ink.pt": lambda vectors: {"string_to_param": torch.nn.ParameterDict({"*": vectors})},
    "learned_embeds.bin": lambda vectors: {"ink": vectors},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_name_stands_for_its_vectors(pipe, tmp_path, name):
    expected = encode(pipe, "a (b c d:1.2), pink inky")
    save = save_file if name.endswith("safetensors") else torch.save
    save(LAYOUTS[name](vectors_of(pipe, "b c d")), tmp_path / name)
    load_embeddings(pipe, [tmp_path / name])
    torch.testing.assert_close(encode(pipe, "a (INK:1.2), pink inky"), expected, rtol=0, atol=0)


def test_sdxl_pools_at_the_end_of_the_prompt_and_its_own_call_agrees(tmp_path):
    pipe = models.sdxl_pipeline()
    pipe.text_encoder_2.text_model.eos_token_id = 2  # as in the published config
    expected = encode(pipe, "a b c d")
    both = {"clip_l": vectors_of(pipe, "b c"), "clip_g": vectors_of(pipe, "b c", "text_encoder_2")}
    save_file(both, tmp_path / "ink.safetensors")
    assert load_embeddings(pipe, [tmp_path / "ink.safetensors"]) == ["ink"]
    torch.testing.assert_close(encode(pipe, "a ink d"), expected)
    torch.testing.assert_close(pipe.encode_prompt("a ink d")[0], expected["prompt_embeds"])
    remove_embeddings(pipe, ["ink"])
    torch.testing.assert_close(encode(pipe, "a b c d"), expected)
    with pytest.raises(OneDiffError, match=r"for SD 1\.x"):
        add_embeddings(pipe, {"ink": both["clip_l"]})


def test_removing_one_keeps_the_others_and_removing_all_restores_the_model(pipe, pristine):
    random_state = torch.get_rng_state()
    add_embeddings(pipe, {"Ink": vectors_of(pipe, "b c"), "<oil>": vectors_of(pipe, "d e")})
    remove_embeddings(pipe, ["Ink"])
    torch.testing.assert_close(encode(pipe, "ink <oil>"), encode(pristine, "ink d e"))
    remove_embeddings(pipe, ["<oil>"])
    assert pipe.tokenizer.get_vocab() == pristine.tokenizer.get_vocab()
    torch.testing.assert_close(pipe.text_encoder.state_dict(), pristine.text_encoder.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


class Code:
    def __reduce__(self):
        return os.getpid, ()


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"emb_params": torch.ones(2, 48)}, "vectors of 32"),
        ({"clip_l": torch.ones(32), "clip_g": torch.ones(32)}, "is for SDXL"),
        ({"emb_params": torch.full((1, 32), torch.nan)}, "NaNs"),
        ({"lora_unet.lora_up.weight": torch.ones(4, 32)}, "--lora"),
        ({"a": torch.ones(32)}, "clashes"),
        ({"good": torch.ones(32)}, "Two embeddings"),
        ({"ink": Code()}, "more than tensors"),
        (b"<html>", "damaged"),
        (b"", "damaged"),
    ],
)
def test_a_bad_file_is_refused_and_none_is_loaded(pristine, tmp_path, state, message):
    good = tmp_path / "good.pt"
    bad = tmp_path / "bad.pt"
    torch.save(torch.ones(32), good)
    bad.write_bytes(state) if isinstance(state, bytes) else torch.save(state, bad)
    with pytest.raises(OneDiffError, match=message):
        load_embeddings(pristine, [good, bad])
    assert "good" not in pristine.tokenizer.get_vocab()


def test_a_compiled_text_encoder_follows(pipe, pristine, device):
    od.compile_pipe(pipe.to(device), ignores=["unet", "vae"])
    expected = encode(pipe, "a b c")
    add_embeddings(pipe, {"ink": vectors_of(pristine, "b c")})
    torch.testing.assert_close(encode(pipe, "a ink"), expected)
    remove_embeddings(pipe, ["ink"])
    add_embeddings(pipe, {"oil": vectors_of(pristine, "d e f")})
    torch.testing.assert_close(encode(pipe, "oil"), encode(pipe, "d e f"))
    assert len(pipe.text_encoder.graph_stats().captures) <= 3
