"""What a user can choose about compiling."""

import os
from dataclasses import dataclass, field

import torch


@dataclass(slots=True)
class OneflowCompileOptions:
    use_graph: bool = True  # replay each input shape as a CUDA graph; False launches the same kernels one by one
    dynamic: bool = True  # one capture serves all sizes; False captures each size
    max_cached_graph_size: int = 9  # CUDA graphs kept for each module; the least recently used goes first
    graph_file: str | os.PathLike[str] | None = None  # a prefix: load this architecture's file if present, else save it
    graph_file_device: str | torch.device | None = None  # as `load_graph`'s `device`
    debug_level: int = -1  # from 0 up, log each capture and its reason as a warning instead of as information
    inductor: dict[str, object] = field(default_factory=dict)  # for that backend, as `torch.compile`'s `options`
    fullgraph: bool = False  # raise CaptureError, instead of running what cannot be captured in Python
