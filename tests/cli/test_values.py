from pathlib import Path

import pytest

from onediff_sd.cli import values
from onediff_sd.generation import fields


def test_booleans_in_any_letter_case():
    assert all(map(values.boolean, ["true", "True", "1", "YES"]))
    assert not any(map(values.boolean, ["false", "FALSE", "0", "No"]))


@pytest.mark.parametrize(
    ("given", "path", "weight"),
    [
        ("a.safetensors", "a.safetensors", 1.0),
        ("a.safetensors:0.5", "a.safetensors", 0.5),
        ("a.safetensors:-2", "a.safetensors", -2.0),
        ("v1:final.safetensors", "v1:final.safetensors", 1.0),
        ("v1:final.safetensors:0", "v1:final.safetensors", 0.0),
        ("7", "7", 1.0),
    ],
)
def test_a_path_and_its_weight(given, path, weight):
    assert values.flag_type(fields.lora)(given) == (Path(path), weight)
