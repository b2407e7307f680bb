"""Joins narrow `wgmma` into one as wide as all, such as five of 32 columns, since Triton's widths are powers of two.

Each reads its left operand from shared memory, so one wide product reads less than several do.
"""

import re

MARK = "// side by side"  # a kernel's word that the right operands of the products up to its next wait are adjacent
RUN = re.compile(rf"{MARK}[^\n]*(?P<code>.*?)wgmma\.wait_group\S* (?P<pieces>\d+);", re.S)
PRODUCT = re.compile(r"(?P<name>wgmma\.mma_async\S*m64n)(?P<width>\d+)(?P<kind>\S+) \{(?P<sums>.*?)\}(?P<operands>.*;)")
FENCES_AND_COMMENTS = re.compile(r"wgmma\.(fence|commit_group)\S*;|//.*")


def join_products(ptx: str) -> str:
    """Each piece has a `wgmma` for each part of K. Code of another shape is left alone, which is right but slower."""
    return RUN.sub(_joined, ptx)


def _joined(run: re.Match[str]) -> str:
    pieces = int(run["pieces"])
    products = list(PRODUCT.finditer(run["code"]))
    rest = FENCES_AND_COMMENTS.sub("", PRODUCT.sub("", run["code"]))
    sums = {register for product in products for register in re.findall(r"%\w+", product["sums"])}
    if not products or len(products) % pieces or sums & set(re.findall(r"%\w+", rest)) or "$L__BB" in rest:
        return run[0]
    depth = len(products) // pieces
    lines = [rest, "wgmma.fence.sync.aligned;"]
    for index, first in enumerate(products[:depth]):
        all_sums = ",".join(product["sums"] for product in products[index::depth])
        lines.append(f"{first['name']}{pieces * int(first['width'])}{first['kind']} {{{all_sums}}}{first['operands']}")
    return "\n\t".join([*lines, "wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 1;"])
