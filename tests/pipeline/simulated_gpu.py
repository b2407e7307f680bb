"""A device that computes on the CPU, and fails wherever CUDA would make the host wait, or would refuse."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
DEVICE = torch.device("meta")
READ_BACK = {aten._local_scalar_dense, aten.nonzero, aten._linalg_check_errors, aten.equal, aten.is_nonzero}
TAKE_HOST_SCALARS = {aten.add, aten.sub, aten.mul, aten.div}


class Wait(AssertionError):
    pass


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        tensor = cls._make_wrapper_subclass(cls, host.shape, host.stride(), dtype=host.dtype, device=DEVICE)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return NotImplemented  # only inside `SimulatedGpu`


class SimulatedGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = 0  # that ran on the device, views aside

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or we would take it for a user's mode, and trace no step

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_host = [tensor for tensor in tensors if not isinstance(tensor, OnDevice)]
        reads_device = len(on_host) < len(tensors)
        writes_device = kwargs["device"] == DEVICE if kwargs.get("device") else reads_device
        if any(tensor.is_meta for tensor in on_host):
            raise Wait("torch.tensor(..., device=) copies and waits")
        if reads_device and (func.overloadpacket in READ_BACK or not writes_device):
            raise Wait(f"{func} reads from the device")
        if func.overloadpacket is aten._to_copy and on_host and writes_device:
            if on_host[0].numel() and not kwargs.get("non_blocking"):
                raise Wait("a blocking copy to the device")
        elif reads_device and any(x.ndim or func.overloadpacket not in TAKE_HOST_SCALARS for x in on_host):
            raise Wait(f"{func} is given tensors on both devices")
        if kwargs.get("device"):
            kwargs["device"] = torch.device("cpu")
        args, kwargs = tree_map_only(OnDevice, lambda tensor: tensor.host, (args, kwargs))
        result = func(*args, **kwargs)
        self.operations += writes_device and not func.is_view
        return tree_map_only(torch.Tensor, OnDevice, result) if writes_device else result


@contextlib.contextmanager
def waits_forbidden(device):
    """The same check on a real GPU."""
    with contextlib.ExitStack() as restore:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            restore.callback(torch.cuda.set_sync_debug_mode, "default")
        yield
