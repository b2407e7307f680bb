"""Run as a script, without the interpreter: compiles each kernel for a GPU, and prints what it found as JSON."""

import json
import re
import sys
from unittest import mock

import torch

from onediff_sd.kernels import (
    attention,
    conv2d,
    cross_attention,
    group_norm,
    int8_attention,
    layer_norm,
    linear,
    tiles,
    upsampled_conv2d,
)
from onediff_sd.kernels.checksum import Checksum
from onediff_sd.kernels.jit import build, launch
from onediff_sd.kernels.jit import gpu as gpus
from onediff_sd.kernels.jit.main_loop import PTX_LOOP
from onediff_sd.kernels.jit.variant import parameters_of
from onediff_sd.kernels.merge_lora import Factors, Merge, merge_loras
from onediff_sd.kernels.norm_rotary import norm_rotary
from onediff_sd.kernels.quantize import quantize, reference
from tests.kernels import common
from tests.kernels.common import consumer, operands, randn, tables


def calls(gpu):
    """Each kernel with its most demanding options, and each tile."""
    x, weight = operands((128, 1280), (1280, 1280), "static", runs=1)
    # Ada's candidates are those of sm_86.
    for tile in tiles.OTHERS if gpu.capability == 89 else tiles.candidates(gpu.capability, geglu=False):
        with (
            mock.patch.object(tiles, "choose", return_value=tile),
            mock.patch.object(linear, "cooperates", return_value=False),
        ):
            linear.linear(x, weight, randn(1280), randn(128, 1280))
    for tile in tiles.HOPPER_GEGLU if gpu.hopper else list(tiles.OTHERS)[:1]:
        with mock.patch.object(tiles, "choose", return_value=tile):
            linear.linear(x, weight, randn(1280), geglu=True, to=consumer(640, "static"))
    linear.linear(*operands((8192, 640), (640, 640), None, runs=1), randn(640), randn(8192, 640))
    wide = operands((4096, 512), (4096, 512), "measured", runs=4096)
    linear.linear(*wide, randn(4096), geglu=True)
    linear.linear(*operands((1536, 640), (1280, 640), "measured", runs=1536), randn(1280), randn(1536, 1280))
    if gpus.has_gluon(gpu):
        from onediff_sd.kernels import persistent_gemm

        for tile in persistent_gemm.TILES:
            with mock.patch.object(persistent_gemm, "TILES", [tile]):
                linear.linear(*wide, None, randn(4096, 4096))
        for head_size, prescale in ((64, True), (128, False), (160, False)):
            attention.by_flash(*randn(3, 1, 2, 300, head_size, dtype=torch.bfloat16), None, torch.float16, prescale)
    for dtype in (torch.bfloat16, torch.float16):
        int8_attention.int8_attention(*randn(3, 1, 2, 300, 128, dtype=dtype))
    conv2d.conv2d(randn(1, 8, 8, 128), randn(3, 128, 3, 3), randn(3), 1, 1)
    attention.wide_attention(*randn(3, 1, 1, 16, 16), scale=1.0)
    tokens_and_layer = operands((2, 64, 1280), (1280, 1280), "measured", runs=128)
    prompt = randn(2, 77, 20, 64).transpose(1, 2)
    cross_attention.cross_attention(*tokens_and_layer, None, prompt, prompt, None)
    if gpu.capability >= 89:
        linear.linear(*operands((8192, 640), (1280, 640), "fp8", runs=1), None, geglu=True, to=consumer(640, "fp8"))
    tokens = operands((2, 2048, 640), (1280, 640), "measured", runs=4096)
    linear.linear(*tokens, randn(1280), randn(2, 2048, 1280), gelu=True, gate=randn(2, 1, 1280))
    norm_rotary(randn(1, 4, 5120), weight=randn(5120), eps=1e-6, centered=True, **tables(1, 4, 128))
    filters = operands((320,), (320, 320, 3, 3), "measured", runs=1)[1]
    for batch in (1, 2, 4):  # one wave of tiles, two, and enough for the persistent kernel
        images = reference(randn(batch, 64, 64, 320), filters, True, padding=1)
        conv2d.conv2d(images, filters, randn(320), 1, 1, randn(batch, 1, 1, 320))
    merge_loras([Merge(weight.clone(), weight, [Factors(randn(1280, 4), randn(4, 1280))])])
    Checksum([randn(8)])()
    conv2d.conv2d(*operands((2, 8, 8, 1280), (640, 1280, 3, 3), "static", runs=1), randn(640), 1, 1)
    upsampled_conv2d.upsampled_conv2d(randn(2, 32, 32, 640), None, randn(640, 640, 3, 3), None)
    upsampled_conv2d.upsample.upsample(randn(1, 8, 8, 128), None)
    attention.attention(*(randn(1, 77, 2, 160).transpose(1, 2) for _ in range(3)))
    attention.attention(*(randn(1, 154, 2, 128).transpose(1, 2) for _ in range(3)))
    for side, ranges in ((16, "static"), (64, "static"), (64, "measured")):
        image = randn(1, side, side, 320)
        to = consumer(640, ranges, (3, 3))
        group_norm.group_norm(image, 32, randn(640), randn(640), 1e-5, True, to, image, 1)
    quantize(randn(1, 4, 4, 320), to, per_sample=True, beside=randn(1, 4, 4, 320), padding=1)
    to = consumer(640, "measured")
    layer_norm.layer_norm(randn(4, 640), randn(640), None, 1e-5, to, randn(4, 640), randn(640))
    quantize(randn(1, 4, 320), to, beside=randn(1, 4, 320))
    quantize(randn(2, 12, 640)[:, 5:], to)


def barrier_offsets(ptx):
    # Each register's first value: a loop may step it on later.
    sums = dict(reversed(re.findall(r"add\.s32\s+(%r\d+), %r\d+, (\d+);", ptx)))
    return [int(sums.get(register, 0)) for register in re.findall(r"mbarrier\.init\S*\s+\[(.*?)\]", ptx)]


def main(gpu):
    found = []

    def compile_only(kernel, variant, rewrite):
        _, (outputs, metadata) = build.lower(kernel, variant)
        types = {parameter.name: kind for parameter, kind in zip(parameters_of(kernel), variant.parameters)}
        ranks = [
            kind.partition("]")[0].count(",") + 1 for kind, _ in variant.parameters if kind.startswith("tensordesc")
        ]
        loops = [loop[0] for loop in PTX_LOOP.finditer(outputs["ptx"]) if "mma" in loop[0]]
        found.append({
            "kernel": variant.kernel,
            "int8": types.get("INT8", [None, False])[1],
            "shared": metadata["shared"],
            "parameters": len(re.findall(r"^\s*\.param .*_param_\d+", outputs["ptx"], re.M)),
            "passed": sum(kind != "constexpr" for kind, _ in variant.parameters) + 2 * sum(ranks) + 2,
            "has_a_path": b"onediff_sd/kernels" in outputs["cubin"],
            "waits": build.WAIT in outputs["ptx"],
            "dependencies": re.findall(r"griddepcontrol\.(\w+)", outputs["ptx"]),
            "partitions": 1 + (max(2, types["BANDS"][1]) if "BANDS" in types else types.get("CONSUMERS", [0, 0])[1]),
            "reads_as_constant": "ld.global.nc" in outputs["ptx"],
            "tcgen05": list(set(re.findall(r"tcgen05\.mma\S*kind::(\w+)", outputs["ptx"]))),
            "barriers": barrier_offsets(outputs["ptx"]),
            "loop": "".join(loops),
        })  # fmt: skip
        return mock.Mock()

    with (
        mock.patch.object(common, "DEVICE", "cpu"),
        mock.patch.object(gpus, "has_kernels"),
        mock.patch.object(gpus, "is_verified"),
        mock.patch.object(launch.driver, "Launch"),
        mock.patch.object(torch.cuda, "device"),
        mock.patch.object(build, "build", compile_only),
        mock.patch.object(gpus, "gpu_of", return_value=gpu),
        mock.patch.object(linear, "gpu_of", return_value=gpu),
        mock.patch.object(cross_attention, "gpu_of", return_value=gpu),
        mock.patch.object(conv2d, "gpu_of", return_value=gpu),
        mock.patch.object(attention, "gpu_of", return_value=gpu),
        mock.patch.object(int8_attention, "gpu_of", return_value=gpu),
        torch.no_grad(),
    ):
        calls(gpu)
    print(json.dumps(found))


if __name__ == "__main__":
    main(gpus.Gpu(int(sys.argv[1]), 108))
