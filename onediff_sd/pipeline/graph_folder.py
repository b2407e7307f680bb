"""A folder with a graph file for each compiled part.

`save_pipe` names a file after its part, and the commands name it as OneDiff's scripts do. Both are read.
"""

from collections.abc import Collection, Mapping
from pathlib import Path

from onediff_sd.compiler import graph_file
from onediff_sd.compiler.module import CompiledModule
from onediff_sd.errors import log
from onediff_sd.utils.files import check_writable

TEXT_ENCODERS = ("text_encoder", "text_encoder_2")
DENOISERS = ("unet", "transformer", "transformer_2")
PARTS = (*TEXT_ENCODERS, *DENOISERS, "controlnet", "vae.decoder", "vae.encoder")

Parts = Mapping[str, CompiledModule]  # by name, such as "vae.decoder"


def chosen_parts(*, denoising: bool, text: bool) -> list[str]:
    return [part for part in PARTS if (text if part in TEXT_ENCODERS else denoising)]


def script_name(part: str) -> str:
    return f"base_{part.removesuffix('.decoder').replace('.', '_')}_compiled"


def find(folder: Path, part: str) -> Path | None:
    """The part's file under either name. Of two, the newer."""
    files = [path for path in (folder / script_name(part), folder / part) if path.is_file()]
    return max(files, key=lambda path: path.stat().st_mtime_ns, default=None)


def check_loadable(folder: Path, parts: Collection[str], *, missing_ok: bool) -> None:
    """Find a damaged file, or a folder without the denoiser's, before the model is loaded."""
    files = {part: path for part in parts if (path := find(folder, part))}
    for path in files.values():
        graph_file.read_packed(path)
    if "unet" in parts and not missing_ok and not files.keys() & DENOISERS:
        graph_file.read_packed(folder / script_name("unet"))  # says what is missing, and how to make it


def check_savable(folder: Path, parts: Collection[str]) -> None:
    for part in sorted(parts, key=lambda part: part != "unet"):
        check_writable(folder / script_name(part))


def load(parts: Parts, folder: Path) -> None:
    """Load and warm up what the folder has, and give one notice of what it lacks."""
    missing = []
    for name, part in parts.items():
        if path := find(folder, name):
            part.load_graph(path)
        elif name != "vae.encoder":  # which only some jobs run
            missing.append(name)
    if missing:
        log.warning("There are no graphs in %s yet for %s, so the first run will compile.", folder, ", ".join(missing))


def save(parts: Parts, folder: Path) -> None:
    """Under the names of OneDiff's scripts."""
    for name, part in with_graphs(parts).items():
        part.save_graph(folder / script_name(name))


def with_graphs(parts: Parts) -> Parts:
    """Those that have run or been loaded."""
    return {name: part for name, part in parts.items() if part.graph_stats().graphs}
