"""The JSON file in which `onediff-sd tune` leaves a GPU's table of tiles."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from onediff_sd.errors import OneDiffError, notice_once
from onediff_sd.kernels.jit.gpu import Gpu
from onediff_sd.kernels.jit.variant import toolchain
from onediff_sd.utils.files import write_atomically
from onediff_sd.utils.types import JsonObject
from onediff_sd.utils.user_cache import user_cache

VERSION = 1
MAX_BYTES = 1 << 20  # a table takes a few KB

Parsed = TypeVar("Parsed")


def path_for(gpu: Gpu) -> Path:
    name = re.sub(r"\W+", "_", f"{gpu.name} sm{gpu.capability} {gpu.sms}", flags=re.ASCII)
    return user_cache() / "tiles" / f"{name}.json"


def write(gpu: Gpu, table: JsonObject) -> None:
    path = path_for(gpu)
    contents = {"version": VERSION, "toolchain": toolchain(), "table": table}
    try:
        write_atomically(path, json.dumps(contents, indent=1).encode())
    except OSError as error:
        raise OneDiffError(f"Cannot write {path}: {error.strerror}.") from error


def read(gpu: Gpu, parse: Callable[[JsonObject], Parsed]) -> Parsed | None:
    """None if there is no file, and with a notice if it cannot be used."""
    path = path_for(gpu)
    try:
        with path.open("rb") as file:
            contents = json.loads(file.read(MAX_BYTES))
        if contents["version"] != VERSION:
            problem = "is in another release's format"
        elif contents["toolchain"] != toolchain():
            problem = f"was timed with {contents['toolchain']}, and this is {toolchain()}"
        else:
            return parse(contents["table"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    except (KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        problem = f"is damaged ({type(error).__name__}: {error})"
    notice_once(f"{path} {problem}, so the built-in tiles are used. Run `onediff-sd tune` again, or delete it.")
    return None
