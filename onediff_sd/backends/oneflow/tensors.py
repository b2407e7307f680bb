"""Tensors between PyTorch and OneFlow."""

from collections.abc import Sequence

import oneflow as flow
import torch
from torch import Tensor

from onediff_sd.errors import OneDiffError

NAMES = ("bool", "uint8", "int32", "int64", "float16", "float32", "float64")
DTYPES = {getattr(torch, name): getattr(flow, name) for name in NAMES}
TORCH_DTYPES = {theirs: ours for ours, theirs in DTYPES.items()}


def flow_dtype(dtype: torch.dtype, on_gpu: bool) -> flow.dtype:
    if dtype not in DTYPES or (dtype == torch.float16 and not on_gpu):
        where = "a GPU" if on_gpu else "a CPU"
        raise OneDiffError(f"OneFlow cannot compute in {dtype} on {where}. Use float32 or the default backend.")
    return DTYPES[dtype]


def check_not_empty(shape: Sequence[int]) -> None:
    """Some of OneFlow's kernels would divide by zero."""
    if 0 in shape:
        raise OneDiffError("OneFlow cannot compute on a tensor with no elements. Use the default backend.")


def can_share(tensor: Tensor, device: torch.device) -> bool:
    """OneFlow's DLPack has no booleans, and its graphs copy what is not contiguous."""
    return tensor.device == device and tensor.dtype != torch.bool and tensor.is_contiguous()


def to_flow(tensor: Tensor, device: torch.device) -> flow.Tensor:
    """On the same memory, if `can_share`."""
    dtype = flow_dtype(tensor.dtype, device.type == "cuda")
    if tensor.dtype == torch.bool:
        return to_flow(tensor.to(torch.uint8), device).to(dtype)
    check_not_empty(tensor.shape)
    dense = tensor.detach().to(device).contiguous()
    dense = dense.view(-1).view(tensor.shape)  # with plain strides on axes of length one
    wait_for_torch(device)
    return flow.from_dlpack(torch.to_dlpack(dense))


def to_torch(tensor: flow.Tensor) -> Tensor:
    """A copy, made once OneFlow has computed it."""
    if tensor.dtype == flow.bool:
        return to_torch(tensor.to(flow.uint8)).bool()
    tensor = tensor.contiguous()
    flow._oneflow_internal.eager.Sync()
    copy = torch.from_dlpack(flow.to_dlpack(tensor)).clone()
    wait_for_torch(copy.device)
    return copy


def wait_for_torch(device: torch.device) -> None:
    """OneFlow has streams of its own."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
