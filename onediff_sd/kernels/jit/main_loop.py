"""Two rewrites of Triton's output that keep Hopper's tensor cores busy from one K step of a GEMM to the next.

Each leaves alone any code that is not of the shape it knows.
"""

import re

LOOP = re.compile(r"^(?P<indent> +)(?P<name>%[\w.]+)(?::\d+)? = scf\.for .*?^(?P=indent)\}[^\n]*\n", re.M | re.S)
WAIT = re.compile(
    r"^ +(?P<name>%[\w.]+):3 = ttng\.warp_group_dot_wait (?P<sum>%[\w.]+), (?P<operands>.+?) \{pendings = 0 : i32\}"
    r" : (?P<type>tensor<\w+xi32, #\w+>), (?P<operand_types>.+?)(?: loc\(.*\))?\n",
    re.M,
)
PTX_LOOP = re.compile(r"^(\$L__BB\w+):(?:(?!^\$L__BB).)*?bra\s+\1;", re.M | re.S)
THREADS_TOUCH_SHARED = re.compile(r"(ld|st)\.shared|(ld|st)matrix|cp\.async\.c[ag]")
BARRIER = "bar.sync \t0;"


def overlap_steps(ir: str) -> str:
    """Triton lets a float32 `wgmma` run on into the next step, but waits for an int32 one at once.

    It buffers both alike, so this moves the waits in its GPU IR to where it puts them for floats:

        %acc = scf.for ... {                        %acc = scf.for ... {
          %d = warp_group_dot %a, %b, %c              %d = warp_group_dot %a, %b, %c
          %w = warp_group_dot_wait %d, pendings=0     %in_flight = warp_group_dot_wait %d, pendings=1
          scf.yield %w                                scf.yield %in_flight
        }                                           }
                                                    %drained = warp_group_dot_wait %acc, pendings=0
        epilogue(%acc)                              epilogue(%drained)

    With two accumulators, their two waits become one with `pendings=2`.
    """
    loops = [loop for loop in LOOP.finditer(ir) if WAIT.search(loop[0])]
    if len(loops) != 1 or re.search(r"ttg\.local_(alloc|load|store)", loops[0][0]):
        return ir
    (loop,) = loops
    body = loop[0]
    waits = list(WAIT.finditer(body))
    yielded = re.findall(r"scf\.yield (.+?) : ", body)[-1].split(", ")
    results = [f"{wait['name']}#0" for wait in waits]
    if any(result not in yielded or body.count(result) > 1 for result in results):
        return ir

    types = [wait["type"] for wait in waits]
    operands = [wait["sum"] for wait in waits] + ", ".join(wait["operands"] for wait in waits).split(", ")
    in_step = _wait("%in_flight", operands, len(waits), types + [wait["operand_types"] for wait in waits])
    rest = ir[loop.end() :]
    sums = [f"{loop['name']}#{yielded.index(result)}" for result in results]
    for index, wait in enumerate(waits):
        body = body.replace(wait[0], in_step if wait is waits[-1] else "")
        body = body.replace(results[index], f"%in_flight#{index}")
        rest = re.sub(re.escape(sums[index]) + r"\b", f"%drained#{index}", rest)
    return ir[: loop.start()] + body + _wait("%drained", sums, 0, types) + rest


def _wait(name: str, operands: list[str], pending: int, types: list[str]) -> str:
    return (
        f"{name}:{len(operands)} = ttng.warp_group_dot_wait {', '.join(operands)}"
        f" {{pendings = {pending} : i32}} : {', '.join(types)}\n"
    )


def drop_barriers(ptx: str) -> str:
    """Triton puts a barrier around each TMA copy, five a step.

    Where only TMA writes shared memory and only the tensor cores read it, one is enough: that between
    the wait for the previous step's `wgmma` and the copies into the buffers that it read.

        mbarrier.try_wait                 mbarrier.try_wait
        bar.sync
        wgmma.mma_async                   wgmma.mma_async
        wgmma.wait_group 1                wgmma.wait_group 1
        bar.sync                          bar.sync
        mbarrier.arrive.expect_tx         mbarrier.arrive.expect_tx
        bar.sync
        cp.async.bulk.tensor  (x)         cp.async.bulk.tensor  (x)
        bar.sync
        cp.async.bulk.tensor  (weight)    cp.async.bulk.tensor  (weight)
    """

    def thinned(loop: re.Match[str]) -> str:
        before, wait, after = loop[0].partition("wgmma.wait_group")
        between, barrier, rest = after.partition(BARRIER)
        if not barrier or "wgmma" in after or "cp.async" in before + between or THREADS_TOUCH_SHARED.search(loop[0]):
            return loop[0]
        return before.replace(BARRIER, "") + wait + between + barrier + rest.replace(BARRIER, "")

    return PTX_LOOP.sub(thinned, ptx)
