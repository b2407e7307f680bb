"""The Gluon kernels under NVIDIA's compute-sanitizer. Run as a script, this file makes their calls."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from unittest import mock

import pytest
import torch
import triton

from onediff_sd.kernels import attention, conv2d, int8_attention, linear
from onediff_sd.kernels.jit import launch
from onediff_sd.kernels.quantize import reference as quantize
from tests.kernels.common import ON_HOPPER, operands, randn

pytestmark = [*ON_HOPPER, pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit")]
KERNELS = {"cooperative_gemm", "persistent_gemm", "flash_attention"}


def calls():
    from onediff_sd.kernels import persistent_gemm

    x, weight = operands((131, 1168), (208, 1168), "measured", runs=131)
    linear.linear(x, weight, randn(208), randn(131, 208))
    linear.linear(*operands((2100, 528), (3104, 528), "measured", runs=2100), randn(3104), geglu=True)
    linear.linear(*operands((2100, 144), (3104, 144), "measured", runs=2100), None, randn(2100, 3104))
    linear.linear(*operands((2000, 1168), (1264, 1168), "measured", runs=2000), None)  # a tile of 128 + 32
    _, filters = operands((80,), (176, 80, 3, 3), "measured", runs=1)
    conv2d.conv2d(quantize(randn(3, 9, 17, 80), filters, per_sample=True, padding=1), filters, randn(176), 1, 1)
    images = quantize(randn(5, 65, 67, 80), filters, per_sample=True, padding=1)  # for the persistent kernel
    conv2d.conv2d(images, filters, randn(176), 1, 1, randn(5, 1, 1, 176))
    q, k, v = randn(3, 1, 70, 300, 40, dtype=torch.bfloat16)
    k[0, 0, 0] *= 500  # so that one head's sums overflow
    attention.by_flash(q, k, v, None, torch.float16, prescale=True)
    attention.by_flash(*randn(3, 1, 30, 300, 160, dtype=torch.bfloat16), None, torch.float16)
    q, k, v = randn(3, 1, 30, 300, 128, dtype=torch.bfloat16)
    k[0, 0, 1] *= 500
    int8_attention.int8_attention(q, k, v)
    x, weight = operands((3, 700, 144), (3104, 144), "measured", runs=2100)
    for tile in persistent_gemm.TILES[1:]:
        with mock.patch.object(persistent_gemm, "TILES", [tile]):
            linear.linear(x, weight, None)
            linear.linear(x, weight, None, randn(2100, 3104), gate=randn(3, 1, 6208)[..., 3104:])


def sanitized(tool):
    ours = [f"--kernel-name=kernel_name={kernel}" for kernel in KERNELS]
    command = ["compute-sanitizer", f"--tool={tool}", *ours, sys.executable, "-m", __name__]
    uncached = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # so that each tensor's bounds are known
    done = subprocess.run(command, env=uncached, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[:3000] + done.stderr[-1000:]
    return done.stdout


@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
def test_it_finds_no_error(tool):
    assert "ERROR SUMMARY: 0 errors" in sanitized(tool)


def test_the_only_race_is_that_of_every_warp_specialized_kernel():
    """Racecheck does not follow the barriers around the byte that tells each warp its partition, which is Triton's."""
    report = sanitized("racecheck")
    assert "RACECHECK SUMMARY" in report
    races = re.findall(r"Race reported between (.*)", report)
    assert set(races) <= set(re.findall(r"Partition: (.*)", report)), report[:3000]


def print_partition_loads(binary):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.cubin)
        file.flush()
        code = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)
    for address in re.findall(r"/\*(\w+)\*/\s+LDS\.U8", code):
        print(f"Partition: Read access at {binary.name}+{int(address, 16):#x}")


if __name__ == "__main__":
    with launch.precompile() as precompilation:
        calls()
    assert {variant.kernel for variant in precompilation.used} >= KERNELS
    calls()
    torch.cuda.synchronize()
    for variant in precompilation.used:
        print_partition_loads(launch.binaries[variant])
