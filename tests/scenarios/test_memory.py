"""Memory stays flat, is given back, and may run out. Pipelines move between devices."""

import copy
import gc
import itertools
import weakref

import accelerate
import diffusers
import pytest
import torch

import onediff_sd as od
from onediff_sd.compiler.weights import int8_of
from onediff_sd.quant.calibration.statistics import measure
from onediff_sd.quant.layers import quantize_module
from tests.models import relative_error
from tests.scenarios.twins import TOLERANCES, Twins, captures_of, denoise, generate, gpu_memory, step, unet_inputs

GPU = torch.device("cuda")
LARGE = {"height": 1024, "width": 1024}


@pytest.fixture
def assert_freed(bits):
    """Asserts that the GPU holds no more than now. PyTorch keeps some memory from a first use on, so that is past."""
    generate(Twins(GPU, bits).compile().tested, **LARGE)
    in_tensors, in_all = gpu_memory()

    def check():
        now = gpu_memory()
        assert now[0] <= in_tensors + (64 << 10)  # a tenth of the UNet
        assert now[1] <= in_all + (32 << 20)  # one activation of a large image

    return check


def alone_on_the_gpu(bits):
    twins = Twins(GPU, bits)
    del twins.plain
    return twins


def test_a_deleted_pipeline_is_collected(device, bits):
    pipe = Twins(device, bits).compile().tested
    generate(pipe)
    references = [weakref.ref(x) for x in (pipe.unet, pipe.unet.conv_in, pipe.vae.decoder, pipe.text_encoder)]
    del pipe
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


@pytest.mark.gpu
def test_memory_stays_flat_and_is_given_back(bits, assert_freed):
    pipe = Twins(GPU, bits).compile().tested
    sizes = itertools.cycle([64, 72, 128, 256, 512])

    def memory_after(images):
        for side in itertools.islice(sizes, images):
            generate(pipe, height=side, width=side, num_inference_steps=1)
        return gpu_memory()

    early = memory_after(100)
    late = memory_after(900)
    assert late[0] <= early[0]
    assert late[1] <= early[1]
    generate(pipe, **LARGE)
    pipe = None
    assert_freed()


@pytest.mark.gpu
def test_the_call_after_running_out_of_memory_works(bits):
    """The limit rises in small steps, so that memory runs out at each stage of a new shape's first call."""
    twins = Twins(GPU, bits).compile()
    unet = twins.tested.unet
    small = twins.check(step)
    inputs = unet_inputs(unet, (32, 128, 128))
    failures = 0
    while failures < 40:
        limit = gpu_memory()[1] + (16 << 20) * 1.2**failures
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
        try:
            with torch.no_grad():
                denoise(unet, *inputs)
            break
        except torch.OutOfMemoryError:
            failures += 1
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert torch.equal(step(twins.tested), small)
    assert 0 < failures < 40
    twins.check(step, shape=(32, 128, 128))


@torch.no_grad()
def decode(pipe, side):
    latents = torch.randn(1, 4, side // 8, side // 8, generator=torch.Generator().manual_seed(0))
    return pipe.vae.decode(latents.to(pipe.device, pipe.dtype)).sample.float().cpu()


@pytest.mark.parametrize("tiled", [False, True])
def test_decoding_a_large_image(device, tiled):
    twins = Twins(device, 16).compile()
    side = 2048 if device.type == "cuda" else 256
    for vae in (twins.tested.vae, twins.plain.vae) if tiled else ():
        vae.enable_tiling()
        vae.tile_sample_min_size, vae.tile_latent_min_size = side // 4, side // 32
    assert twins.check(decode, side=side).shape == (1, 3, side, side)


@pytest.mark.gpu
@torch.no_grad()
def test_activations_with_more_elements_than_32_bits_count():
    """Nine images of 2048² in 64 channels. Both precisions share the test, so that they never need 20 GB at once."""
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    vae = diffusers.AutoencoderKL(block_out_channels=(64, 64), mid_block_add_attention=False, **blocks)
    plain = vae.decoder.eval().to(GPU, torch.float16)
    latents = torch.randn(9, 4, 1024, 1024, device=GPU, dtype=torch.float16)
    for dtype in (torch.float16, torch.int8):
        decoder = copy.deepcopy(plain)
        if dtype == torch.int8:
            quantize_module(decoder, measure(plain, lambda: plain(latents[:1])))
        images = od.oneflow_compile(decoder)(latents)
        del decoder
        gpu_memory()
        errors = [relative_error(images[index], plain(latents[index, None])[0]) for index in range(9)]
        assert all(error < TOLERANCES[dtype] for error in errors), errors
    gpu_memory()


def offloaded(twins, when):
    if when == "before compiling":
        twins.tested.enable_model_cpu_offload(device=twins.device)
    twins.compile()
    if when == "after compiling":
        twins.tested.enable_model_cpu_offload(device=twins.device)
    return twins


@pytest.mark.parametrize("when", ["before compiling", "after compiling"])
def test_model_offload_generates_the_same_image_compiled(twins, when):
    image = twins.check()
    other = offloaded(Twins(twins.device, twins.bits), when)
    for _ in range(3):  # diffusers installs its hooks anew after each image
        assert torch.equal(other.check(fresh=False), image)


@pytest.mark.gpu
@pytest.mark.parametrize("when", ["before compiling", "after compiling"])
def test_model_offload_frees_the_gpu(bits, when, assert_freed):
    pipe = offloaded(alone_on_the_gpu(bits), when).tested
    for _ in range(3):
        generate(pipe, **LARGE)
        assert_freed()


def test_a_move_fuses_nothing_again(device):
    twins = Twins(device, 8).compile()
    unet = twins.tested.unet
    first = step(twins.tested)
    programs = dict(unet._compiled.runtime.programs.made)
    unet._apply(torch.clone)  # as moving it to the CPU and back does
    for int8 in filter(None, map(int8_of, unet.parameters())):
        int8.gain = int8.gain.clone()
    assert torch.equal(step(twins.tested), first)
    assert unet._compiled.runtime.programs.made == programs


def test_sequential_offload_takes_the_slow_path(twins):
    for part in (twins.tested.text_encoder, twins.tested.unet, twins.tested.vae):
        accelerate.cpu_offload(part, twins.device)  # as `enable_sequential_cpu_offload` does, which needs a GPU
    twins.check(slow="offloading")


@pytest.mark.gpu
def test_to_the_cpu_and_back(bits, assert_freed):
    pipe = alone_on_the_gpu(bits).compile().tested
    image = generate(pipe)
    generate(pipe, **LARGE)
    pipe.to("cpu")
    assert_freed()
    assert relative_error(generate(pipe), image) < TOLERANCES[torch.int8 if bits == 8 else torch.float16]
    before = captures_of(pipe)
    pipe.to(GPU)
    for _ in range(2):
        assert torch.equal(generate(pipe), image)
    assert captures_of(pipe) == before
    assert pipe.unet.graph_stats().shapes


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_to_a_second_gpu(bits, assert_freed):
    twins = Twins(GPU, bits).compile()
    twins.check()
    twins.change(lambda pipe: pipe.to("cuda:1"))
    twins.check()
    assert_freed()


@pytest.mark.gpu
@torch.no_grad()
def test_a_model_that_becomes_garbage_does_not_spoil_a_recording(monkeypatch):
    def begin_and_drop(*args, **kwargs):
        begin(*args, **kwargs)
        cycle = [old.pop()]
        cycle.append(cycle)
        del cycle
        return [[] for _ in range(100_000)]  # enough to start the collector

    layer = torch.nn.Linear(8, 8).cuda()
    x = torch.randn(4, 8, device="cuda")
    begin = torch.cuda.CUDAGraph.capture_begin
    first = od.oneflow_compile(copy.deepcopy(layer))
    first(x)
    old = [first._compiled.runtime.cuda_graphs.recordings.popitem()]
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", begin_and_drop)
    torch.testing.assert_close(od.oneflow_compile(layer)(x), layer(x))
    assert not old
