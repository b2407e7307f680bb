"""A quick start for a command that loads a model. Most of a short run is imports, so other work goes on beside them."""

import argparse
import contextlib
import ctypes
import gc
import importlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from onediff_sd.utils.gc import collector_paused

if TYPE_CHECKING:
    import torch

PACKED_FILES = ("*/diffusion_pytorch_model.int8.safetensors", "*/diffusion_pytorch_model.fp8.safetensors")
CLIP_ENTRIES = (["transformers", "CLIPTextModel"], ["transformers", "CLIPTextModelWithProjection"])  # in an index


@contextlib.contextmanager
def starting(args: argparse.Namespace) -> Iterator[None]:
    """Imports the engine, while the device starts and a packed model's weights are read. Load the model inside."""
    with contextlib.ExitStack() as stack:
        with collector_paused():
            loader = stack.enter_context(ThreadPoolExecutor(1, "onediff_sd-start"))
            if args.device != "cpu":
                loader.submit(_start_driver)

            from onediff_sd.pipeline.placement import usable_device
            from onediff_sd.pipeline.tensor_files import reading_ahead

            device = usable_device(args.device)
            loader.submit(_load_libraries, device)
            loader.submit(_load_kernels, device)
            stack.enter_context(reading_ahead(_files_to_read(args, device), device))
            importlib.import_module("onediff_sd.generation.engine")
            gc.freeze()  # the libraries' million objects stay to the end, so no collection need search them
        yield


def _files_to_read(args: argparse.Namespace, device: "torch.device") -> list[Path]:
    """A packed model's 8-bit parts, then those CLIP text encoders that need no cast, which would take more memory."""
    from onediff_sd.pipeline.models import CLIP_WEIGHTS, INDEX, read_config
    from onediff_sd.pipeline.placement import default_dtype, float_dtype
    from onediff_sd.pipeline.tensor_files import holds_only

    packed = [path for pattern in PACKED_FILES for path in Path(args.model).glob(pattern)]
    if not packed or args.offload or args.bits == 16:
        return []
    dtype = float_dtype(args.dtype or default_dtype(args.model, device))
    index = read_config(args.model, INDEX)
    encoders = [Path(args.model, part, CLIP_WEIGHTS) for part, entry in index.items() if entry in CLIP_ENTRIES]
    return packed + [path for path in encoders if holds_only(path, dtype)]


def _start_driver() -> None:
    """Or PyTorch would wait for this when it is first asked for a GPU. Without a driver it fails, and no one minds."""
    ctypes.CDLL("libcuda.so.1").cuInit(0)


def _load_libraries(device: "torch.device") -> None:
    """The first convolution and GEMMs load cuDNN and cuBLAS, which takes most of a second."""
    import torch
    import torch.nn.functional as F

    x = torch.zeros(64, 64, device=device)
    F.conv2d(x.view(1, 4, 32, 32), x[:4, :4].reshape(4, 4, 1, 1))
    F.linear(x.half(), x.half(), x[0].half())
    torch.mm(x.half(), x.half())


def _load_kernels(device: "torch.device") -> None:
    """CUDA loads each of PyTorch's kernels at its first launch. An image runs these, besides ours."""
    import torch
    import torch.nn.functional as F

    x = torch.randn(64, 64, device=device, generator=torch.Generator(device))
    x.to(torch.int8).sum(1, dtype=torch.int32)
    torch._foreach_copy_([torch.empty_like(x)], [x.half()])

    # CLIP. Its causal attention may be cuDNN's, which loads further libraries.
    ids = torch.arange(64, device=device)
    tokens = F.embedding(ids, x.half())
    tokens[ids, (ids == 0).int().argmax()]
    heads = tokens.new_zeros(2, 77, 12, 64).transpose(1, 2)
    F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    # Activations, the time embedding, the scheduler and the image's bytes.
    for y in (x, tokens):
        for function in (F.gelu, F.silu, torch.sigmoid, torch.exp, torch.sin, torch.cos, torch.round):
            function(y)
        torch.cat([y + y, y * y, y / 2]).clamp(0, 1).isnan().any()
