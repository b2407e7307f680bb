import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import onediff_sd.kernels
from onediff_sd.kernels.jit.gpu import GLUON_RELEASES, triton_release

SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227}
GLUON = {"persistent_gemm", "cooperative_gemm", "flash_attention"}


@pytest.mark.parametrize("capability", SHARED_KB)
def test_every_kernel_compiles_for(capability):
    command = [sys.executable, "-m", "tests.kernels.compile_for", str(capability)]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, stdout=subprocess.PIPE, check=True)
    compiled = json.loads(done.stdout)

    sources = "".join(path.read_text() for path in Path(onediff_sd.kernels.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"\blaunch(?:_gemm)?\(\s*(\w+),", sources)) - {"kernel"}
    launched -= set() if capability == 90 else {"project_and_attend"}
    launched -= set() if capability == 90 and triton_release() in GLUON_RELEASES else GLUON
    assert {kernel["kernel"] for kernel in compiled} == launched
    for kernel in compiled:
        assert kernel["shared"] <= SHARED_KB[capability] * 1024
        assert kernel["parameters"] == kernel["passed"]  # our launcher lays them out as Triton does
        assert not kernel["has_a_path"]
        assert kernel["waits"] == (capability == 90)
        assert kernel["dependencies"][:1] == ["wait"] * (capability == 90)
        assert not kernel["reads_as_constant"]  # the assembler may move such a load ahead of that wait
    assert any("launch_dependents" in kernel["dependencies"] for kernel in compiled) == (capability == 90)

    for kernel in compiled:
        if kernel["kernel"] in ("persistent_gemm", "cooperative_gemm"):
            assert kernel["dependencies"].count("wait") == kernel["partitions"]
            offsets = kernel["barriers"]  # one that shared its memory with other data would lie apart from the rest
            assert max(offsets) - min(offsets) < 16 * len(offsets)

    for name, widths in (("cooperative_gemm", {"128", "160"}), ("persistent_gemm", {"128", "160", "192"})):
        if name in launched:  # their pieces were joined
            loops = "".join(kernel["loop"] for kernel in compiled if kernel["kernel"] == name)
            assert widths <= set(re.findall(r"m64n(\d+)k32", loops)), name

    for gemm in (kernel for kernel in compiled if kernel["kernel"] in ("linear_gemm", "conv2d_gemm")):
        loop = gemm["loop"]
        if capability == 100:
            int8 = [] if triton_release() in ("3.5", "3.6", "3.7") else ["i8"]  # those use the old tensor cores
            assert gemm["tcgen05"] in ([int8] if gemm["int8"] else [["f16"], ["f8f6f4"]])
            continue
        assert bool(re.search(r"mma.*\.s32\.s8\.s8", loop)) == gemm["int8"]
        if capability == 90:
            assert "cp.async.bulk" in loop
            assert loop.count("bar.sync") == 1
            assert re.findall(r"wgmma.wait_group\S* (\d)", loop) in (["1"], ["2"])
        else:
            assert "cp.async.cg" in loop
            assert "ld.global" not in loop
