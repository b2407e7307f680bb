"""What a graph file, a calibration file or this machine is, as labelled lines of text."""

import math
import platform
import re
from collections import Counter
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onediff_sd.backends import BACKENDS, backend_class
from onediff_sd.compiler import graph_file
from onediff_sd.errors import CalibrationError, OneDiffError
from onediff_sd.quant.calibration.file import Calibration
from onediff_sd.utils.types import JsonObject

if TYPE_CHECKING:
    import torch

Description = dict[str, str]

GRAPH_START = b"onediff_sd graph"
PACKAGES = ("onediff-sd", "torch", "triton", "diffusers", "transformers", "accelerate", "numpy", "ray", "oneflow")
# The other two extras have checks of their own.
EXTRAS = {
    "lora": ["peft"],
    "onnx": ["onnx", "onnxscript", "onnxruntime"],
    "gguf": ["gguf"],
    "torchao": ["torchao"],
    "serve": ["fastapi", "uvicorn"],
}
DRIVER = Path("/proc/driver/nvidia/version")
MISSING = "not installed"


def describe_file(path: Path) -> Description:
    """Tells the two kinds apart by their contents. Neither needs PyTorch, and no code in a graph file is loaded."""
    try:
        with path.open("rb") as file:
            start = file.read(len(GRAPH_START))
    except OSError as error:
        raise OneDiffError(f"Cannot read {path}: {error.strerror}. Give a graph file or a calibration file.") from error
    if start == GRAPH_START:
        return _graph_file(path)
    try:
        return _calibration(Calibration.load(path))
    except CalibrationError as error:
        raise CalibrationError(f"{path} is neither a graph file nor a whole calibration file.\n{error}") from error


def _graph_file(path: Path) -> Description:
    contents = graph_file.read(path)
    if contents is None:
        return {"kind": "graph file in another release's format; loading it rebuilds its graphs"}
    try:
        return _graphs(contents)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise graph_file.damaged(path, f"it does not hold graphs ({error!r})") from error


def _graphs(contents: JsonObject) -> Description:
    shapes = [shape.strip("[]") for name, shape in contents["architecture"].items() if name]
    values = sum(math.prod(int(size) for size in shape.split(",") if size) for shape in shapes)
    saved_with = str(contents["torch"])
    installed = _version("torch")
    if saved_with.partition("+")[0] != installed.partition("+")[0]:
        saved_with += f"; here it is {installed}, so loading it rebuilds its graphs"
    description = {
        "kind": f"graph file, format {graph_file.VERSION}",
        "module": str(contents["architecture"][""]),
        "weights": f"none stored; it fits a module with {values:,} values in {len(shapes)} tensors",
        "torch": saved_with,
        "backend": str(contents["backend"]),
        "kernels": _kernels(contents["backend"], contents["built"]),
    }
    for number, capture in enumerate(contents["captures"], 1):
        inputs = [f"{name}: {capture['call'][name]}" for name in _input_names(capture)]
        description[f"graph {number}"] = "\n".join([f"{len(capture['nodes'])} nodes", *inputs])
        description[f"graph {number} ran at"] = "\n".join(map(_example, capture["examples"]))
    return description


def _kernels(backend: str, built: Any) -> str:
    if backend != "fused":
        machines = dict.fromkeys(machine for machine, *_ in built or ())
        return "\n".join(f"packages for {machine}" for machine in machines) or "none"
    counts = Counter(f"sm_{capability}" for (_, capability, *_), _ in built["kernels"])
    kernels = ", ".join(f"{count} for {gpu}" for gpu, count in counts.items())
    return f"{kernels} ({built['toolchain']})" if kernels else "none"


def _input_names(capture: JsonObject) -> list[str]:
    return [node["args"][0] for node in capture["nodes"] if node["op"] == "input"]


def _example(numbers: JsonObject) -> str:
    return ", ".join(f"{name} {value}" for name, value in numbers.items())


def _calibration(calibration: Calibration) -> Description:
    layers = calibration.layers
    smoothed = sum(layer.smoothing is not None for layer in layers.values())
    channels = sum(len(layer.weight_scales) for layer in layers.values())
    parts = Counter(name.partition(".")[0] for name in layers)
    return {
        "kind": "calibration file",
        "8-bit layers": f"{len(layers)}, with {channels:,} output channels",
        "SmoothQuant": f"in {smoothed} of {len(layers)} layers",
        "by part": ", ".join(f"{count} in {part}" for part, count in parts.items()),
    }


def describe_machine() -> Description:
    """What a support request needs. It has no path, user name or host name."""
    system = {"system": platform.platform(), "Python": platform.python_version(), "NVIDIA driver": _driver()}
    versions = {package: _version(package) for package in PACKAGES}
    return system | versions | _gpus() | _choices() | {f"extra {name}": _extra(name) for name in EXTRAS}


def _driver() -> str:
    found = DRIVER.is_file() and re.search(r" (\d+(?:\.\d+)+) ", DRIVER.read_text())
    return found[1] if found else "not found"


def _extra(name: str) -> str:
    versions = {package: _version(package) for package in EXTRAS[name]}
    if MISSING in versions.values():
        project = "." if _version("onediff-sd") == MISSING else "onediff-sd"  # pip must not seek the name elsewhere
        return f'no: run `pip install "{project}[{name}]"`'
    return f"yes ({', '.join(f'{package} {version}' for package, version in versions.items())})"


def _choices() -> Description:
    """Each backend and format is asked what a job would ask it, on the default device."""
    import torch

    from onediff_sd.cluster.joining import check_installed
    from onediff_sd.quant.layers import FORMATS, format_dtype

    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    backends = {f"backend {name}": _works(_check_backend, name, device) for name in BACKENDS}
    formats = {f"format {name}": _works(format_dtype, name, device) for name in FORMATS}
    return backends | formats | {"batch on Ray": _works(check_installed, "data")}


def _check_backend(name: str, device: "torch.device") -> None:
    from onediff_sd.compiler.options import OneflowCompileOptions

    backend_class(name)(OneflowCompileOptions()).check_compiles_for(device)


def _works(check: Callable[..., object], *arguments: object) -> str:
    try:
        check(*arguments)
    except (ImportError, OneDiffError) as error:
        return f"no: {error}"
    return "yes"


def _gpus() -> Description:
    import torch

    if not torch.cuda.is_available():
        why = "PyTorch finds no NVIDIA GPU or driver" if torch.version.cuda else "this PyTorch was built without CUDA"
        return {
            "GPU": f"none: {why}",
            "fused kernels": "no: they need a GPU, so PyTorch's slower ops run in their place, at 8 bits too",
            "CUDA graphs": "no: they need a GPU",
        }

    from onediff_sd.kernels.jit.gpu import gpu_of, has_kernels
    from onediff_sd.kernels.jit.variant import toolchain

    description = {"CUDA": f"{torch.version.cuda}"}
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        gpu = torch.cuda.get_device_properties(device)
        capability = gpu_of(device).capability
        description[f"{device}"] = f"{gpu.name}, sm_{capability}, {gpu.total_memory / 2**30:.0f} GiB"
        fused = (
            f"yes ({toolchain()})"
            if has_kernels(device)
            else "no: they need Triton, and NVIDIA's Ampere (sm_80) or later"
        )
        description[f"fused kernels on {device}"] = fused
    return description | {"CUDA graphs": "yes"}


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return MISSING
