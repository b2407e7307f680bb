"""A compiled pipeline beside a plain one, and what it means for them to match."""

import contextlib
import copy
import functools
import gc
import inspect
import logging.handlers
import pickle
import tempfile
from operator import attrgetter
from pathlib import Path

import pytest
import torch

import onediff_sd as od
from onediff_sd.errors import log, notice_once
from onediff_sd.quant.calibration.statistics import measure
from tests import models
from tests.models import projection, relative_error

DTYPES = {"cpu": torch.float32, "cuda": torch.float16}
# Of a whole image. Float16's allows for SDXL's VAE, which computes in bfloat16 where diffusers upcasts it.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.04, torch.bfloat16: 0.12, torch.int8: 0.12}
FOLDER = tempfile.TemporaryDirectory(prefix="onediff_sd-tests-")


def noise(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def request(pipe, seed=0, **call):
    """The arguments of a short, small call of any kind of pipeline."""
    usual = {
        "prompt": None if "prompt_embeds" in call else "a red star on snow",
        "num_inference_steps": 2,
        "guidance_scale": 2.0,
        "height": 64,
        "width": 64,
        "image": noise(1, 3, 64, 64),
        "mask_image": noise(1, 1, 64, 64).round(),
        "strength": 0.5,
        "generator": torch.Generator().manual_seed(seed),
        "output_type": "pt",
    }
    accepted = inspect.signature(pipe.__call__).parameters
    return {name: value for name, value in usual.items() if name in accepted} | call


def generate(pipe, **call):
    """Images from -1 to 1, or latents."""
    images = pipe(**request(pipe, **call)).images.float().cpu()
    return images if call.get("output_type") == "latent" else 2 * images - 1


def unet_inputs(unet, shape=(2, 8, 8), tokens=77, seed=0):
    generator, (batch, *sides) = torch.Generator().manual_seed(seed), shape
    sample, text = (torch.randn(size, generator=generator) for size in ((batch, 4, *sides), (batch, tokens, 32)))
    return sample.to(unet.device, unet.dtype), 500, text.to(unet.device, unet.dtype)


def denoise(unet, *inputs, **call):
    """As a pipeline calls it."""
    return unet(*inputs, return_dict=False, **call)[0]


def step(pipe, shape=(2, 8, 8), tokens=77, seed=0, mode=torch.no_grad, **call):
    """One call of an SD 1.x pipeline's UNet."""
    with mode():
        return denoise(pipe.unet, *unet_inputs(pipe.unet, shape, tokens, seed), **call).float().cpu()


@contextlib.contextmanager
def notices():
    """A list that, after the block, holds the notices given in it."""
    handler = logging.handlers.BufferingHandler(capacity=1000)
    messages = []
    handler.setLevel(logging.WARNING)
    notice_once.cache_clear()
    log.addHandler(handler)
    try:
        yield messages
    finally:
        log.removeHandler(handler)
        messages += [record.getMessage() for record in handler.buffer]


def gpu_memory():
    """This process's bytes in tensors, and in all."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


@functools.cache
def _template(build):
    """Pickled, because that copies several times faster than `deepcopy`."""
    return pickle.dumps(build())


@functools.cache
def _calibration(build):
    pipe = pickle.loads(_template(build))

    def run():
        generate(pipe, num_inference_steps=4, num_images_per_prompt=4, output_type="latent")
        if build is models.sd_pipeline:
            step(pipe, (8, 16, 16), seed=99)

    return measure(pipe.unet, run)


def pipeline(build, device, bits=16, dtype=None):
    """A new copy, not compiled."""
    pipe = pickle.loads(_template(build)).to(device, dtype or DTYPES[device.type])
    return od.quantize(pipe, _calibration(build)) if bits == 8 else pipe


@functools.cache
def graphs(build, device, dtype):
    """A folder with the graphs of one image, so that most tests need not capture."""
    pipe = od.compile_pipe(pipeline(build, device, dtype=dtype))
    folder = Path(tempfile.mkdtemp(dir=FOLDER.name))
    generate(pipe)
    od.save_pipe(pipe, folder)
    return folder


def captures_of(pipe):
    parts = (part for part in pipe.components.values() if isinstance(part, torch.nn.Module))
    compiled = (module for part in parts for module in part.modules() if hasattr(module, "graph_stats"))
    return [reason for module in compiled for reason in module.graph_stats().captures]


class Twins:
    """`tested` is to be compiled, and may have 8 bits. `plain` is a separate float pipeline that never is."""

    def __init__(self, device, bits, build=models.sd_pipeline, dtype=None):
        self.device = device
        self.bits = bits
        self.build = build
        self.dtype = dtype or DTYPES[device.type]
        self.tested = pipeline(build, device, bits, dtype)
        self.plain = pipeline(build, device, 16, dtype)

    @property
    def tolerance(self):
        return TOLERANCES[torch.int8 if self.bits == 8 else self.dtype]

    def at_16_then_8_bits(self):
        """Loop over this to make slow captures only once: they serve both precisions."""
        yield
        od.quantize(self.tested, _calibration(self.build))
        self.bits = 8
        yield

    def compile(self, **options):
        od.compile_pipe(self.tested, options=od.OneflowCompileOptions(**options))
        for path in graphs(self.build, self.device, self.dtype).iterdir():
            attrgetter(path.name)(self.tested).load_graph(path, run_warmup=False)
        return self

    def change(self, change):
        change(self.tested)
        change(self.plain)

    def become(self, kind, **parts):
        """Turn both into another kind of pipeline, with copies of any further parts."""
        self.tested, self.plain = (
            kind.from_pipe(pipe, torch_dtype=self.dtype, **copy.deepcopy(parts)).to(self.device)
            for pipe in (self.tested, self.plain)
        )
        self.change(lambda pipe: pipe.set_progress_bar_config(disable=True))
        od.compile_pipe(self.tested)

    def check(self, run=generate, *, captures=0, slow=None, fresh=True, **call):
        """Assert that both give the same result, and return it.

        At most `captures` are made, and there is no notice, unless `slow` gives the reason for which some of it runs
        uncompiled. Its other parts are then captured one by one.
        """
        before = len(captures_of(self.tested))
        with notices() as given:
            actual = run(self.tested, **call)
        reasons = captures_of(self.tested)
        assert slow or len(reasons) - before <= captures, reasons
        assert any("uncompiled" in text and slow in text for text in given) if slow else not given, given
        expected = run(self.plain, **call)
        assert actual.shape == expected.shape
        assert relative_error(actual, expected) < self.tolerance
        if self.bits == 8 and fresh and not slow:
            assert torch.equal(actual, run(self._with_fresh_unet(), **call))
        self.last = actual, expected
        return actual

    def follow(self, change=None, within=0.2, **check):
        """Make a change and check. However small its effect since the last check, both must show it."""
        actual_before, expected_before = self.last
        if change:
            self.change(change)
        actual = self.check(**check)
        assert projection(actual - actual_before, self.last[1] - expected_before) == pytest.approx(1, abs=within)
        return actual

    def _with_fresh_unet(self):
        """At 8 bits the least difference grows as large as the rounding, so only this comparison is sharp."""
        pipe = copy.copy(self.tested)
        path = Path(FOLDER.name) / "fresh"
        self.tested.unet.save_graph(path)
        pipe.unet = copy.deepcopy(self.tested.unet)
        pipe.unet.load_graph(path, run_warmup=False)
        return pipe
