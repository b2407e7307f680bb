"""Clocks that wait for the GPU."""

import statistics
from collections.abc import Callable, Sequence

import torch

from onediff_sd.backends.cuda_graphs import side_stream
from onediff_sd.utils.gc import collector_paused
from onediff_sd.utils.profiling import timed


def seconds(device: torch.device, run: Callable[[], object], times: int = 1) -> float:
    """For so many runs back to back."""
    with timed(device) as timing:
        for _ in range(times):
            run()
    return timing.seconds


def milliseconds(device: torch.device, run: Callable[[], object], times: int, rounds: int = 5) -> float:
    """For one run: the median of some rounds, after one that warms up."""
    seconds(device, run, times)
    return statistics.median(seconds(device, run, times) for _ in range(rounds)) / times * 1e3


@collector_paused()
def microseconds(runs: Sequence[Callable[[], object]]) -> float:
    """The GPU's own time for one of these runs, from a CUDA graph of them all."""
    graph = torch.cuda.CUDAGraph()
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    # On the stream that recordings use, since cuBLAS keeps a workspace for each stream that it has seen.
    with torch.cuda.stream(side_stream(torch.device("cuda", torch.cuda.current_device()))):
        runs[0]()
        graph.capture_begin()
        for run in runs:
            run()
        graph.capture_end()
        graph.replay()
        start.record()
        for _ in range(3):
            graph.replay()
        end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / (3 * len(runs))
