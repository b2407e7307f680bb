"""The five transformers on the fused backend."""

import copy
from collections import Counter

import diffusers
import peft
import pytest
import torch

import onediff_sd as od
from onediff_sd.bench.transformer_architectures import ARCHITECTURES, Size, step_arguments, transformer
from onediff_sd.quant.calibration.statistics import measure
from onediff_sd.quant.layers import quantize_module
from tests import transformer_pipelines as pipelines
from tests.compiler.common import graph_of, ops_of
from tests.models import relative_error
from tests.scenarios.twins import captures_of, notices

SIZES = [Size(128, 192, text=12, frames=9), Size(256, 160, text=7, frames=25)]
DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}
TOLERANCES = {"cpu": 1e-5, "cuda": 0.02}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def error(compiled, plain, name, size, **options):
    arguments = step_arguments(name, plain, size, **options)
    return relative_error(compiled(**arguments)[0], plain(**arguments)[0])


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_one_saved_graph_serves_other_lengths_and_8_bits(device, name, tmp_path):
    plain = transformer(name, device, DTYPES[device.type], depth=2, tiny=True)
    first, second = (od.oneflow_compile(copy.deepcopy(plain)) for _ in range(2))
    assert error(first, plain, name, SIZES[0], batch=2) < TOLERANCES[device.type]
    first.save_graph(tmp_path / "graph")
    second.load_graph(tmp_path / "graph")
    assert error(second, plain, name, SIZES[1], batch=3) < TOLERANCES[device.type]
    quantize_module(second, measure(plain, lambda: plain(**step_arguments(name, plain, SIZES[0], seed=1))))
    assert 1e-4 < error(second, plain, name, SIZES[1], batch=2) < 0.03
    assert second.graph_stats().captures == []


@pytest.mark.parametrize("first_batch", [1, 2])
@pytest.mark.parametrize("name", ["flux", "wan", "ltx-video", "auraflow"])
def test_one_graph_serves_one_sample_and_many(device, name, first_batch):
    plain = transformer(name, device, DTYPES[device.type], depth=2, tiny=True)
    compiled = od.oneflow_compile(copy.deepcopy(plain))
    least = Size(32, 32, text=1, frames=1)
    for size, batch in [(SIZES[0], first_batch), (SIZES[1], 1), (SIZES[1], 3), (least, 1), (least, 2)]:
        assert error(compiled, plain, name, size, batch=batch) < TOLERANCES[device.type], (size, batch)
    assert compiled.graph_stats().captures == ["first call"]


def test_flux_runs_on_fused_ops():
    model = transformer("flux", dtype=torch.bfloat16, depth=4, tiny=True)
    arguments = step_arguments("flux", model, SIZES[0])
    quantize_module(model, measure(model, lambda: model(**arguments)))
    compiled = od.oneflow_compile(model)
    assert relative_error(compiled(**arguments)[0], model(**arguments)[0]) < 0.03
    ops = ops_of(compiled)
    found = Counter(op.partition("+")[0] for op in ops[ops.index("layer_norm+to") :])
    assert not found.keys() & {"mul", "gelu", "rms_norm", "stack", "to"}
    assert (found["join_streams"], found["cat"]) == (2 * 3, 1)  # Q, K and V of the two streams, and then the streams
    assert found["norm_rotary"] == 2 * 2  # Q and K of the single blocks; the others are turned as they are joined
    assert found["quantize"] == 2 * 4 + 2  # attention's and the feed-forward's outputs, in two streams and then joined


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_no_block_leaves_its_norms_or_rotary_embedding_to_pytorch(name):
    def ops(depth):
        compiled = od.oneflow_compile(model := transformer(name, dtype=torch.bfloat16, depth=depth, tiny=True))
        assert error(compiled, model, name, SIZES[0]) < 0.02
        nodes = graph_of(compiled).nodes
        on_tokens = (node for node in nodes if node.meta.get("shape", ())[1:2] not in [(), (1,), (6,)])
        return Counter(node.target.__name__ for node in on_tokens if node.op == "call_function")

    of_a_block = {op.partition(".")[0] for op in ops(4) - ops(2)}
    views = {"slice", "permute", "reshape", "flatten", "unflatten", "getitem", "detach"}
    unfused = {"ltx-video": {"scaled_dot_product_attention"}, "auraflow": {"silu", "mul"}, "flux": {"cat"}}
    fused = {"linear", "layer_norm", "norm_rotary", "join_streams", "attention"}
    assert of_a_block - views - fused == unfused.get(name, set())
    assert of_a_block & {"norm_rotary", "join_streams"}


def test_qwen_image_that_modulates_its_images_apart():
    config = transformer("qwen-image-edit", depth=1, tiny=True).config
    plain = diffusers.QwenImageTransformer2DModel.from_config(config, zero_cond_t=True).eval()
    compiled = od.oneflow_compile(plain)
    assert all(error(compiled, plain, "qwen-image-edit", size) < 1e-5 for size in SIZES)


def test_a_flux_pipeline_with_a_lora_and_at_8_bits():
    def generate(pipe, **call):
        small = {"height": 32, "width": 48, "max_sequence_length": 12, "num_inference_steps": 2, "output_type": "pt"}
        return 2 * pipe("a star", generator=torch.Generator().manual_seed(0), **small | call).images - 1

    plain = pipelines.flux()
    pipe = od.compile_pipe(pipelines.flux())
    assert relative_error(generate(pipe), before := generate(plain)) < 1e-4
    assert len(captures_of(pipe)) == 4  # both text encoders, the transformer and the decoder
    od.quantize(pipe, od.calibrate(plain, prompt="a ring", height=32, width=32, max_sequence_length=12))
    for each in (plain, pipe):
        torch.manual_seed(0)
        each.transformer.add_adapter(peft.LoraConfig(r=4, target_modules=["proj_out"], init_lora_weights=False))
    call = {"joint_attention_kwargs": {"scale": 0.5}}
    assert (
        relative_error(generate(pipe, **call), expected := generate(plain, **call))
        < relative_error(before, expected) / 5
    )
    generate(pipe, height=64, max_sequence_length=20)
    generate(pipe, num_images_per_prompt=2)
    assert len(captures_of(pipe)) == 4
    for each in (plain, pipe):
        each.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=10))
    with notices() as given:
        assert relative_error(generate(pipe, num_inference_steps=4), generate(plain, num_inference_steps=4)) < 0.03
    assert "caching hook" in given[0]
