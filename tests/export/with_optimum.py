"""Generates from exports with Optimum, in a process that has its versions of the libraries.

Each argument is an export's folder. Its `call.pt` holds the call, and `images.pt` gets the results.
"""

import sys
from pathlib import Path

import torch
from optimum.onnxruntime import ORTDiffusionPipeline

for folder in map(Path, sys.argv[1:]):
    call = torch.load(folder / "call.pt")
    images = {}
    for io_binding in (False, True):
        pipe = ORTDiffusionPipeline.from_pretrained(folder, use_io_binding=io_binding)
        images[io_binding] = pipe(**call).images
    torch.save(images, folder / "images.pt")
