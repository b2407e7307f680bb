"""The command, with an `Engine` on which some prompts stand for faults or for a long image."""

import sys
import time
from pathlib import Path
from unittest import mock

import torch

from onediff_sd.cli import main
from onediff_sd.generation import sampling
from onediff_sd.generation.engine import Engine

FAULTS = {
    "out of memory": torch.OutOfMemoryError,
    "CUDA error: out of memory": torch.AcceleratorError,  # as the runtime reports it, outside PyTorch's allocator
    "a bug": KeyError,
    "a fatal error": torch.AcceleratorError,
}
run = Engine._run


def scripted(self, requests, on_step):
    """The file `batches` gets a line for each batch. The prompt "hold" takes steps for as long as that file exists."""
    prompts = [request.prompt for request in requests]
    with Path("batches").open("a") as file:
        print(*prompts, sep=",", file=file)
    while "hold" in prompts and Path("hold").exists():
        on_step(1, 2)
        time.sleep(0.01)
    for prompt in FAULTS.keys() & prompts:
        with mock.patch.object(sampling, "generate", side_effect=FAULTS[prompt](f"{prompt} in {__file__}")):
            return run(self, requests, on_step)
    return run(self, requests, on_step)


if __name__ == "__main__":
    Engine._run = scripted
    sys.exit(main())
