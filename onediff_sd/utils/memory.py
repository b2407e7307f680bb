"""Running out of memory, on the GPU or the host, as one message."""

import contextlib
import errno
import re
from collections.abc import Iterator

from onediff_sd.errors import OneDiffError

# PyTorch raises a plain RuntimeError when its CPU allocator, or the mapping of a file, fails.
HOST_ALLOCATION = re.compile(r"DefaultCPUAllocator|Cannot allocate memory|std::bad_alloc")


@contextlib.contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        if _is_host_memory(error):
            raise OneDiffError(
                "This machine ran out of memory (RAM). "
                "Close other programs, ask for fewer or smaller images, or try --vae_tiling."
            ) from error
        if type(error).__name__ == "OutOfMemoryError":  # by name, so that commands can start without PyTorch
            raise OneDiffError(
                "The GPU ran out of memory. Ask for fewer or smaller images, or try --vae_tiling and --offload."
            ) from error
        raise


def _is_host_memory(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or bool(HOST_ALLOCATION.search(str(error)))
