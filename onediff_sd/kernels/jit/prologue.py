"""Lets a Hopper kernel start before the one ahead of it has ended (programmatic dependent launch)."""

import re

ENTRY = re.compile(r"^// %bb\.0:.*\n", re.M)  # the label of a kernel's first instruction
WAIT = "griddepcontrol.wait;"


def with_prologue(ptx: str) -> str:
    """The kernel then first waits for that one, unless it has waits of its own."""
    return ptx if WAIT in ptx else ENTRY.sub(rf"\g<0>\t{WAIT}\n", ptx)
