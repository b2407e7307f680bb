import pytest
import torch

from onediff_sd.kernels import checksum as module
from onediff_sd.kernels.checksum import Checksum
from onediff_sd.kernels.jit import gpu
from tests.kernels.common import randn


@pytest.mark.parametrize("kernel", [True, False])
def test_any_write_shows(monkeypatch, kernel):
    monkeypatch.setattr(gpu, "has_kernels", lambda device: kernel)
    monkeypatch.setattr(module, "CHUNK_BYTES", 1024)
    tensors = [randn(41, 30).T, randn(9, dtype=torch.bfloat16)[1:], randn(0), randn(1, dtype=torch.float32)[0]]
    checksum = Checksum(tensors)
    seen = [checksum()]
    assert checksum() == seen[0]
    for part in (tensors[0][0, :1], tensors[0][-1, -1:], tensors[1][-1:], tensors[3]):
        part += 1
        seen.append(checksum())
    tensors[0][:, [0, 1]] = tensors[0][:, [1, 0]]
    assert len({*seen, checksum()}) == 6
