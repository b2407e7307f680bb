import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from onediff_sd.pipeline import tensor_files
from onediff_sd.pipeline.tensor_files import DTYPES, read_tensors, reading_ahead


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "RUN_BYTES", 100)
    tensors = {name: (torch.rand(3, 5) * 9).to(dtype) for name, dtype in DTYPES.items()}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.zeros(0, 4), "large": torch.randn(7, 11, 3)}
    save_file(tensors, tmp_path / "file", {"note": "any"})
    return tmp_path / "file", tensors


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def test_each_tensor_is_as_stored_and_has_its_own_memory(stored, device):
    path, expected = stored
    tensors = read_tensors(path, device, stays_on_host=lambda name: name == "scalar")
    assert_same(tensors, expected)
    assert tensors.pop("scalar").is_cpu
    for tensor in tensors.values():
        assert tensor.device.type == device.type
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        assert tensor._base is None


def test_a_file_that_was_read_ahead_is_not_read_again_and_serves_once(stored, device, tmp_path):
    path, expected = stored
    with reading_ahead([path], device):
        tensor_files._read_ahead[path.resolve(), device].result()
        path.unlink()
        assert_same(read_tensors(path, device), expected)
        with pytest.raises(FileNotFoundError):
            read_tensors(path, device)


def test_what_was_not_taken_is_dropped(stored, device):
    path, _ = stored
    with reading_ahead([path], device):
        pass
    save_file({"new": torch.ones(2)}, path)
    assert list(read_tensors(path, device)) == ["new"]


def test_a_damaged_file_fails_whoever_asks_for_it_and_nobody_else(stored, device):
    path, _ = stored
    path.write_bytes(path.read_bytes()[:-1])
    with reading_ahead([path], device):
        pass
    with reading_ahead([path], device), pytest.raises(SafetensorError):
        read_tensors(path, device)
