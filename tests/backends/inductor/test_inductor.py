"""Ahead-of-time packages. Each build takes most of a minute, so a test goes through much with one."""

import copy
import io
import shutil
import zipfile
from pathlib import Path

import peft
import pytest
import torch
from diffusers import UNet2DConditionModel
from PIL import Image
from torch import nn
from torch._inductor.exc import InductorError, InvalidCxxCompiler
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

import onediff_sd as od
from onediff_sd.backends.inductor import building
from onediff_sd.backends.inductor.package import Package
from onediff_sd.bench.transformer_architectures import Size, step_arguments, transformer
from onediff_sd.compiler import graph_file
from tests import transformer_pipelines as pipelines
from tests.backends.test_fused_transformers import DTYPES, SIZES, TOLERANCES, error, no_gradients  # noqa: F401
from tests.compiler.common import Function, backend_of
from tests.models import relative_error
from tests.scenarios.twins import notices

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")


@pytest.fixture
def builds(monkeypatch):
    made = []
    build = building.build
    monkeypatch.setattr(building, "build", lambda *arguments: made.append(arguments) or build(*arguments))
    return made


def skip_on_an_old_cpu_backend(device, fault):
    if device.type == "cpu" and torch.__version__ < "2.13":
        pytest.skip(f"torch 2.11's C++ kernels {fault}")


def test_a_flux_package_serves_other_lengths_weights_and_adapters(device, builds, tmp_path):
    skip_on_an_old_cpu_backend(device, "leave out the rounding to bfloat16")
    first, tuned = (transformer("flux", device, torch.bfloat16, depth=2, tiny=True, seed=seed) for seed in (0, 1))
    compiled = od.oneflow_compile(first, backend="inductor")
    tolerance = TOLERANCES["cuda"]
    assert error(compiled, first, "flux", Size(128, 192, text=12)) < tolerance
    compiled.save_graph(tmp_path / "graph")

    loaded = od.oneflow_compile(copy.deepcopy(tuned), backend="inductor")
    loaded.load_graph(tmp_path / "graph")
    for size in (Size(256, 160, text=7), Size(64, 64, text=30), Size(128, 192, text=12)):
        assert error(loaded, tuned, "flux", size) < tolerance
    for model in (loaded, tuned):
        torch.manual_seed(0)
        model.add_adapter(peft.LoraConfig(r=4, target_modules=["proj_out"], init_lora_weights=False))
        model.x_embedder.weight.data.neg_()
    assert error(loaded, tuned, "flux", size) < tolerance
    assert (len(builds), loaded.graph_stats().captures) == (1, [])

    contents = graph_file.read(tmp_path / "graph")
    archive = zipfile.ZipFile(io.BytesIO(Package.from_json(contents["built"][0]).archive))
    assert [name for name in archive.namelist() if name.endswith(".cpp")] == []
    packaged = b"".join(map(archive.read, archive.namelist()))
    if device.type == "cpu":  # for a GPU, Inductor itself writes the kernels' paths into the source
        assert str(Path(torch.__file__).parent).encode() not in packaged
        assert default_cache_dir().encode() not in packaged
    contents["built"][0][0] = "an older CPU"
    graph_file.write(tmp_path / "graph", contents)
    elsewhere = od.oneflow_compile(first, backend="inductor")
    with notices() as given:
        elsewhere.load_graph(tmp_path / "graph", run_warmup=False)
    assert "for an older CPU, so it will be rebuilt" in given[0]
    assert not backend_of(elsewhere).built


def test_qwen_image_edit_with_its_text_encoder_offloaded(builds, monkeypatch):
    def edit(pipe, prompt, width):
        image = Image.linear_gradient("L").convert("RGB")
        generator = torch.Generator().manual_seed(0)
        small = {"height": 32, "width": width, "num_inference_steps": 2, "true_cfg_scale": 1, "output_type": "pt"}
        return 2 * pipe(image, prompt, generator=generator, **small).images - 1

    plain = pipelines.qwen_image_edit()
    moves = []
    pipe = od.compile_pipe(pipelines.qwen_image_edit(), backend="inductor", offload_text_encoder=True)
    monkeypatch.setattr(pipe.text_encoder, "to", lambda device: moves.append((str(device), len(builds))))
    for prompt, width in (("make it red", 32), ("make it a great deal darker", 64)):
        assert relative_error(edit(pipe, prompt, width), edit(plain, prompt, width)) < 1e-4
    assert moves == [("cpu", 0), ("cpu", 1)]
    assert len(builds) == len(pipe.transformer.graph_stats().captures) == 1


def test_packages_for_repeated_blocks_serve_padded_prompts_of_other_lengths(device, builds):
    plain = transformer("qwen-image-edit", device, DTYPES[device.type], depth=6, tiny=True)
    compiled = od.oneflow_compile(plain, backend="inductor")
    for size, batch in zip(SIZES, (2, 3)):
        arguments = step_arguments("qwen-image-edit", plain, size, batch=batch)
        result = compiled(**arguments)[0]
        assert relative_error(result, plain(**arguments)[0]) < TOLERANCES[device.type]
        arguments["encoder_hidden_states"][arguments["encoder_hidden_states_mask"] == 0] = 5
        assert torch.equal(compiled(**arguments)[0], result)
    assert [piece.repeated for piece, *_ in builds] == [False, True, False]


@pytest.mark.gpu
def test_a_package_built_with_max_autotune_serves_other_lengths():
    module = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)).to("cuda", torch.bfloat16)
    options = od.OneflowCompileOptions(inductor={"max_autotune": True, "max_autotune_gemm_backends": "TRITON"})
    compiled = od.oneflow_compile(module, backend="inductor", options=options)
    for length in (16, 40):
        x = torch.randn(2, length, 64).to("cuda", torch.bfloat16)
        assert relative_error(compiled(x), module(x)) < TOLERANCES["cuda"]
    (package,) = backend_of(compiled).built
    assert b"triton_tem_" in package.archive  # a GEMM from Inductor's templates, in place of cuBLAS


def test_the_text_encoder_is_put_back_when_building_fails(device, monkeypatch):
    pipe = pipelines.flux().to(device)
    seen = []
    move = pipe.text_encoder_2.to
    monkeypatch.setattr(pipe.text_encoder_2, "to", lambda to: seen.append(torch.device(to).type) or move(to))
    others = ["text_encoder", "text_encoder_2", "vae"]
    od.compile_pipe(pipe, backend="inductor", offload_text_encoder=True, ignores=others)
    monkeypatch.setattr(building, "aot_compile", lambda *_, **__: seen.append("build") or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pipe("a star", height=32, width=32, max_sequence_length=8)
    assert (seen, pipe.text_encoder_2.device.type) == (["cpu", "build", device.type], device.type)


def test_a_size_outside_a_packages_guards_gets_its_own(builds):
    """The capture allows for a length of one here, and Inductor does not."""

    def forward(m, x):
        return x[:, 1:].cumsum(1).sum(1) * m.layer.bias, x.shape[1], None, 3, x.shape[1] / 3, x.shape[1] > 4

    module = Function(forward, layer=nn.Linear(1, 1))
    compiled = od.oneflow_compile(module, backend="inductor")
    for length in (5, 9, 2):
        actual = compiled(x := torch.randn(3, length))
        expected = module(x)
        torch.testing.assert_close(actual[0], expected[0])
        assert repr(actual[1:]) == repr(expected[1:])
    assert len(builds) == 2


def test_a_unet_package_serves_other_sizes(device, builds):
    plain = UNet2DConditionModel(
        block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, cross_attention_dim=8, attention_head_dim=2,
        down_block_types=("DownBlock2D", "DownBlock2D"), up_block_types=("UpBlock2D", "UpBlock2D"),
    ).to(device).eval()  # fmt: skip
    compiled = od.oneflow_compile(copy.deepcopy(plain), backend="inductor")
    for shape in ((2, 4, 16, 24), (2, 4, 24, 32)):
        arguments = torch.randn(shape, device=device), 500, torch.randn(2, 7, 8, device=device)
        assert relative_error(compiled(*arguments).sample, plain(*arguments).sample) < 0.01  # cuDNN may use TF32
    assert len(builds) == 1


@torch.no_grad()
def test_an_8_bit_decoder_rounds_as_on_our_kernels():
    decoder = od.load_pipeline("demo", device="cpu").vae.decoder
    floats = od.load_pipeline("demo", bits=16, device="cpu").vae.decoder
    latents = torch.randn(2, 4, 8, 8)
    own_error = relative_error(decoder(latents), floats(latents))
    compiled = od.oneflow_compile(decoder, backend="inductor")
    assert own_error / 2 < relative_error(compiled(latents), floats(latents)) < 1.15 * own_error


def test_torchao_fp8_weights(device, builds):
    quantization = pytest.importorskip("torchao.quantization")
    skip_on_an_old_cpu_backend(device, "do not compile with FP8")
    on_a_gpu = quantization.Float8DynamicActivationFloat8WeightConfig(granularity=quantization.PerRow())
    config = on_a_gpu if device.type == "cuda" else quantization.Float8WeightOnlyConfig()
    config.set_inductor_config = False  # or the tests after this one would get TF32 and coordinate descent
    module = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)).to(device, torch.bfloat16)
    quantization.quantize_(module, config)
    inputs = [torch.randn(2, length, 64).to(device, torch.bfloat16) for length in (16, 40)]
    with pytest.raises(od.CaptureError, match=r'0.* has a Float8Tensor.*backend="inductor"'):
        od.oneflow_compile(module, options=od.OneflowCompileOptions(fullgraph=True))(inputs[0])
    compiled = od.oneflow_compile(module, backend="inductor")
    for x in inputs:
        assert relative_error(compiled(x), module(x)) < 0.03
        module[2].weight.scale.mul_(2)
    assert len(builds) == 1


def test_bad_settings_are_named():
    options = od.OneflowCompileOptions(inductor={"max_autotun": True})
    with pytest.raises(od.OneDiffError, match="no option 'max_autotun'"):
        od.oneflow_compile(nn.Linear(2, 2), backend="inductor", options=options)(torch.ones(2))
    options = od.OneflowCompileOptions(inductor="max-autotune")
    with pytest.raises(od.OneDiffError, match="is a dict, such as"):
        od.oneflow_compile(nn.Linear(2, 2), backend="inductor", options=options)(torch.ones(2))
    with pytest.raises(od.OneDiffError, match='needs backend="inductor"'):
        od.compile_pipe(pipelines.flux(), offload_text_encoder=True)


@pytest.mark.parametrize(
    ("cause", "message"),
    [(InvalidCxxCompiler(), "No working C.. compiler.*\nIt needs"), (torch.OutOfMemoryError("no room"), "no room$")],
)
def test_a_failed_build_is_named_and_not_blamed_on_the_graph_file(monkeypatch, tmp_path, cause, message):
    def fail(*_, options):
        given.append(options)
        raise InductorError(cause, None)

    module = nn.Linear(2, 2)
    given = []
    fused = od.oneflow_compile(module)
    fused(torch.ones(3, 2))
    fused.save_graph(tmp_path / "graph")
    monkeypatch.setattr(building, "aot_compile", fail)
    options = od.OneflowCompileOptions(inductor={"max_autotune": True})
    compiled = od.oneflow_compile(module, backend="inductor", options=options)
    with pytest.raises(od.OneDiffError, match=f"(?s)^Inductor could not build a package.*{message}"):
        compiled.load_graph(tmp_path / "graph")
    assert given[0]["max_autotune"]
