from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from onediff_sd import OneDiffError, Request
from onediff_sd.generation.request import FIELDS


@pytest.mark.parametrize("loras", ["a:0.5", ["a:0.5"], ("a", 0.5), [("a", 0.5)], [[Path("a"), "0.5"]]])
def test_a_lora_may_be_written_in_any_of_the_usual_ways(loras):
    assert Request("a star", loras=loras).loras == ((Path("a"), 0.5),)


def test_text_numpy_and_none_read_as_the_plain_values():
    given = Request("a", steps="4", seed=np.int64(7), width=64.0, guidance_scale=np.float32(2), num_images=None)
    assert given == Request("a", steps=4, seed=7, width=64, guidance_scale=2.0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": None}, "prompt: it is not text"),
        ({"prompt": ["a", "b"]}, "prompt: it is not text"),
        ({"steps": 2.5}, "steps: '2.5' is not a whole number"),
        ({"seed": -(2**63) - 1}, "seed: .* is less than"),
        ({"num_images": 10**6}, "over the limit"),
        ({"image": np.zeros((8, 8, 3))}, "is not a path"),
        ({"strength": 0.5}, "strength needs image"),
        ({"ip_adapter_scale": 0}, "needs ip_adapter_image"),
        ({"control_image": ["a", "b", "c"], "control_scale": [1, 2]}, "one for each"),
    ],
)
def test_a_bad_field_is_refused_by_name(fields, message):
    with pytest.raises(OneDiffError, match=message):
        Request(**{"prompt": "a"} | fields)


def test_which_requests_fit_in_one_batch():
    image = Image.new("RGB", (8, 8))
    key = Request("a", image=image, control_image=image).batch_key()
    assert Request("b", "c", seed=9, num_images=2, image="other", control_image=image).batch_key() == key
    others = [{"image": None}, {"mask": image}, {"control_image": "other"}, {"loras": "a"}, {"steps": 4}]
    keys = {Request("a", **{"image": image, "control_image": image} | fields).batch_key() for fields in others}
    assert len(keys | {key}) == 6


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text("0189.-e:nax\0", max_size=6)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from(list(FIELDS)), st.recursive(SCALARS, st.lists, max_leaves=4))
def test_any_json_value_is_refused_or_parses_to_one_that_stays_as_it_is(name, value):
    fields = {"prompt": "a", "image": "a", "control_image": "a", "ip_adapter_image": "a"}
    try:
        request = Request(**fields | {name: value})
    except OneDiffError:
        return
    assert Request(**fields | {name: getattr(request, name)}) == request
