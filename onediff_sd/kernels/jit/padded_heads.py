"""Spares FlashAttention's `wgmma` the zeros that pad a head to a power of two, as Triton's blocks need.

For a head of 40 in a block of 64, the scores take three products along K instead of four, and the values

    wgmma.mma_async...m64n64k16... {32 sums}, {weights}, values, ...
    wgmma.mma_async...m64n40k16... {20 sums}, {weights}, values, ...

The sums that are left out keep their zeros.
"""

import math
import re

MARK = "// head size"
SIZES = re.compile(rf"{MARK} (\d+) of (\d+)")
GROUP = re.compile(r"wgmma\.fence.*?wgmma\.commit_group", re.S)
FROM_MEMORY = re.compile(r"wgmma\.mma_async\S* \{[^}]*\}, %[^;]*;")
DEPTH = 16  # of one product in 16 bits


def skip_padding(ptx: str) -> str:
    """For a kernel whose mark says that all its products are those of attention."""
    sizes = SIZES.search(ptx)
    if sizes is None or sizes[1] == sizes[2]:
        return ptx
    used, width = map(int, sizes.groups())

    def shallower(group: re.Match[str]) -> str:
        code = group[0]
        products = list(FROM_MEMORY.finditer(code))
        if len(products) * DEPTH != width:
            return code
        for product in reversed(products[math.ceil(used / DEPTH) :]):
            code = code[: product.start()] + code[product.end() :]
        return code

    def narrower(product: re.Match[str]) -> str:
        sums = ",".join(product["sums"].split(",")[: used // 2])
        return f"m64n{used}{product['kind']} {{{sums}}}, {{"

    from_registers = re.compile(rf"m64n{width}(?P<kind>k{DEPTH}\S*) \{{(?P<sums>[^}}]*)\}}, \{{")
    return from_registers.sub(narrower, GROUP.sub(shallower, ptx))
