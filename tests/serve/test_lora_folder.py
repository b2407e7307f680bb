import pytest

from onediff_sd.serve import lora_folder
from onediff_sd.serve.errors import ApiError


def test_a_node_whose_lora_differs_or_is_missing_refuses_it(tmp_path):
    path = tmp_path / "ink.safetensors"
    path.write_bytes(b"ink")
    expected = lora_folder.contents_of([(path, 1)])
    lora_folder.check_same(expected)

    path.write_bytes(b"other ink")
    with pytest.raises(ApiError, match="ink is not the same on every node"):
        lora_folder.check_same(expected)
    path.unlink()
    with pytest.raises(ApiError, match="ink is not the same on every node"):
        lora_folder.check_same(expected)
    path.write_bytes(b"ink")
    lora_folder.check_same(expected)


def test_a_folder_that_has_gone_is_named_as_the_cause(tmp_path):
    with pytest.raises(ApiError, match="folder of LoRAs cannot be read") as caught:
        lora_folder.names(tmp_path / "unmounted")
    assert caught.value.status == 503
