"""Lets a Hopper kernel start before the one ahead of it has ended (programmatic dependent launch).

Each waits for that one's results before it touches memory. It starts when that one's programs have all ended, or have
called `make_way`.
"""

from __future__ import annotations

import re

from onediff_sd.kernels.jit.language import ON_GPU, constexpr, jit, tl

ENTRY = re.compile(r"^// %bb\.0:.*\n", re.M)  # the label of a kernel's first instruction
WAIT = "griddepcontrol.wait;"
# Marks, since other GPUs have no such instruction.
START_NEXT = "/* start the next kernel */"
LEAVES_SHARED = "/* leaves shared memory */"
MAKE_WAY = constexpr(f"{{ .reg .pred few; setp.ne.b32 few, $1, 0; {START_NEXT} }} // $0")
MAKE_ROOM = constexpr(f"{LEAVES_SHARED} // $0")
FEW_PROGRAMS = constexpr(1000)  # each one's signal takes time: with twice as many, an SDXL step loses 1%


def with_prologue(ptx: str) -> str:
    """The kernel then first waits for that one, unless it has waits of its own."""
    ptx = ptx.replace(START_NEXT, "@few griddepcontrol.launch_dependents;")
    return ptx if WAIT in ptx else ENTRY.sub(rf"\g<0>\t{WAIT}\n", ptx)


@jit
def make_way(BESIDE: tl.constexpr = False) -> None:
    """Where little of a kernel is left to run. Not before its own wait, or kernels would pile up on the SMs.

    With BESIDE, it makes do with the smallest L1 cache, so that a GEMM's shared memory fits on the same SM.
    Programs are counted along the grid's first two axes.
    """
    if ON_GPU:
        few = (tl.num_programs(0) * tl.num_programs(1) <= FEW_PROGRAMS).to(tl.int32)
        tl.inline_asm_elementwise(MAKE_WAY, "=r,r", [few], tl.int32, is_pure=False, pack=1)
        if BESIDE:
            tl.inline_asm_elementwise(MAKE_ROOM, "=r,r", [few], tl.int32, is_pure=False, pack=1)
