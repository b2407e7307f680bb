from pathlib import Path

import pytest

from onediff_sd.generation import fields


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
    assert fields.lora(given) == (Path(path), weight)
