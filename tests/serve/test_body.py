import base64
import pickle
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onediff_sd.generation.request import FIELDS
from onediff_sd.serve import body
from onediff_sd.serve.config import Config
from onediff_sd.serve.errors import ApiError, without_folders

FILE = base64.b64encode(b"file").decode()


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loras")
    for name in ("ink", ".hidden", "../outside", "v1.5 été"):
        (folder / f"{name}.safetensors").touch()
    return Config("demo", lora_dir=folder, defaults={"steps": 4, "width": 96})


def parsed(config, **payload):
    return body.parse({"prompt": "a"} | payload, config).fields


@pytest.mark.parametrize("name", FIELDS)
def test_every_field_of_a_request_is_accepted(config, name):
    field = FIELDS[name]
    samples = {"text": "a", "integer": 8, "number": 0.5, "image": FILE, "lora": {"name": "ink"}}
    value = field.choices[0] if field.choices else samples[field.kind]
    expected = {"image": b"file", "lora": (config.lora_dir / "ink.safetensors", 1)}.get(field.kind, value)
    assert parsed(config, **{name: value})[name] == ((expected,) if field.repeatable else expected)


def test_the_servers_defaults_give_way(config):
    assert parsed(config, seed=1, size="auto", n=None) == {"prompt": "a", "seed": 1, "steps": 4, "width": 96}
    assert parsed(config, num_inference_steps=9)["steps"] == 9
    edit = parsed(config, images=[{"image_url": f"data:image/png;base64,{FILE}"}])
    assert (edit["image"], edit.get("width")) == (b"file", None)


@pytest.mark.parametrize(
    ("param", "value", "cause"),
    [
        ("prompt", None, "required"),
        ("prompt", "a" * 10_001, "10,000 characters"),
        ("prompt", "<lora:ink:1>", "use the field loras"),
        ("n", 11, "limit of 10"),
        ("n", True, "neither text nor a number"),
        ("num_inference_steps", 101, "limit of 100"),
        ("size", "4096x2048", "4,194,304 pixels"),
        ("size", "large", "WIDTHxHEIGHT"),
        ("guidance_scale", float("nan"), "finite"),
        ("guidance_scale", 1e300, "limit of 1000"),
        ("response_format", "url", "only b64_json"),
        ("stream", True, "only false"),
        ("output_format", "gif", "none of png, jpeg, webp"),
        ("cfg", 7, "no field"),
        ("loras", ["ink"], "such as"),
        ("loras", [{"name": "ink", "path": "x"}], "such as"),
        ("loras", [{"name": "ink"}] * 5, "limit of 4"),
        ("loras", [{"name": "../outside"}], "none named"),
        ("loras", [{"name": ".hidden"}], "none named"),
        ("image", "photos/a.png", "no path or URL"),
        ("image", {"image_url": "https://example.com/a.png"}, "no path or URL"),
        ("image", [FILE, FILE], "one value"),
    ],
)
def test_a_bad_field_is_named(config, param, value, cause):
    with pytest.raises(ApiError, match=cause) as caught:
        parsed(config, **{param: value})
    error = pickle.loads(pickle.dumps(caught.value))  # as it comes from a replica
    assert (error.param, error.status) == (param, 400)


def test_a_lora_is_named_with_or_without_its_suffix_and_never_by_its_path(config):
    path = config.lora_dir / "v1.5 été.safetensors"
    assert parsed(config, loras=[{"name": path.name}, {"name": path.stem}])["loras"] == ((path, 1),) * 2
    with pytest.raises(ApiError, match="none named"):
        parsed(config, loras=[{"name": str(path)}])


def test_a_value_too_deep_to_print_is_refused(config):
    value = []
    for _ in range(20_000):
        value = [value]
    with pytest.raises(ApiError, match="only false"):
        parsed(config, stream=value)


def test_base64_may_be_wrapped_in_lines(config):
    assert parsed(config, image=f" {FILE[:4]}\r\n{FILE[4:]}\n")["image"] == b"file"


def test_two_names_for_one_field_are_refused(config):
    with pytest.raises(ApiError, match="not both"):
        parsed(config, size="64x64", width=64)


NAMES = st.sampled_from([*FIELDS, *body.ALIASES, *body.OPTIONS, *body.SUPPORTED_VALUES, "size"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.just("ink")
KEYS = st.sampled_from(["name", "scale", "image_url"])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner), max_leaves=4)


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(name=NAMES, value=VALUES)
def test_any_value_is_read_or_refused_and_none_becomes_a_path(config, name, value):
    try:
        fields = parsed(config, **{name: value})
    except ApiError as error:
        assert 400 <= error.status < 500
    else:
        assert all(path.parent == config.lora_dir for path, _ in fields.pop("loras", ()))
        assert not any(isinstance(each, Path) for each in fields.values())


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("The LoRA /srv/my loras/ink.safetensors is damaged.", "The LoRA ink.safetensors is damaged."),
        ("of /a/b.safetensors in /a/c.json, which", "of b.safetensors in c.json, which"),
        (r"Cannot read C:\My Models\ink.safetensors.", "Cannot read ink.safetensors."),
        ("owner/name is served at http://127.0.0.1:8000/v1.", "owner/name is served at http://127.0.0.1:8000/v1."),
    ],
)
def test_messages_lose_their_folders(message, expected):
    assert without_folders(message) == expected
