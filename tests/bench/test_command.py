"""The slow tests of bench: transformers, torch.compile and the whole command."""

import json
import sys

import diffusers
import gguf
import pytest
import torch
import transformers
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

import onediff_sd as od
from onediff_sd.bench import commands, gguf_weights, image_rows, plan, run, subjects, variants
from onediff_sd.bench.transformer_architectures import ARCHITECTURES, step_arguments, transformer
from onediff_sd.cli import main
from onediff_sd.errors import CaptureError
from onediff_sd.pipeline.models import DEMO
from onediff_sd.quant.layers import integer_layers
from onediff_sd.regional.blocks import compile_blocks
from tests import transformer_pipelines as pipelines
from tests.regional.common import SIZES, Recorder, fresh_dynamo  # noqa: F401


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    tokenizer = transformers.CLIPTokenizer.from_pretrained(DEMO / "tokenizer")
    folder = tmp_path_factory.mktemp("aura")
    text = transformers.UMT5Config(vocab_size=len(tokenizer), d_model=64, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8,) * 4,
        norm_num_groups=4,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
    )
    parts = transformers.UMT5EncoderModel(text), vae, transformer("auraflow", tiny=True)
    diffusers.AuraFlowPipeline(tokenizer, *parts, diffusers.FlowMatchEulerDiscreteScheduler()).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    """The tiny AuraFlow, quantized and written by GGUF's own library."""
    model = transformer("auraflow", tiny=True)
    path = tmp_path_factory.mktemp("gguf") / "auraflow-Q8_0.gguf"
    writer = gguf.GGUFWriter(path, "aura")
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    for key, weight in model.state_dict().items():
        if key in gguf_weights.quantized_keys(model):
            writer.add_tensor(key, gguf.quantize(weight.numpy(), q8_0), raw_dtype=q8_0)
        else:
            writer.add_tensor(key, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("name", "billions"),
    [("flux", 11.9), ("qwen-image-edit", 20.4), ("wan", 14.3), ("ltx-video", 1.9), ("auraflow", 6.9)],
)
def test_architectures_have_the_published_sizes(name, billions):
    architecture = ARCHITECTURES[name]
    with torch.device("meta"):
        model = getattr(diffusers, architecture.model_class)(**architecture.published, **architecture.depths)
    assert round(model.num_parameters() / 1e9, 1) == billions
    assert name in plan.ARCHITECTURES


@pytest.mark.parametrize(("depth", "expected"), [(2, (1, 1)), (4, (2, 2)), (12, (4, 8)), (57, (19, 38))])
def test_a_depth_keeps_the_proportion_of_blocks(depth, expected):
    model = transformer("flux", tiny=True, depth=depth)
    assert (len(model.transformer_blocks), len(model.single_transformer_blocks)) == expected


def test_the_command_in_new_processes(tmp_path, capsys):
    flags = "--model auraflow --tiny --depth 2 --strategies int8 --also sizes --output"
    assert main(["bench", *flags.split(), str(tmp_path / "out.json")]) == 0
    figures = json.loads((tmp_path / "out.json").read_text())["results"]["auraflow"]["int8"]
    assert 0.0001 < figures["error"] == figures["warm_error"] < 0.05
    assert figures["warm_compilations"] == 0
    assert [(size["height"], size["text"], size["compilations"]) for size in figures["sizes"]] == [
        (96, 12, 0),
        (160, 9, 0),
    ]
    assert all(0.0001 < size["error"] < 0.05 for size in figures["sizes"])
    assert "auraflow, tiny: 2 blocks, 192\u00d7128, 16 tokens" in capsys.readouterr().out


def test_torch_compiles_strategies(bench):
    results = bench("ltx-video", "--tiny --depth 2 --strategies full regional hierarchical --height 64")
    assert list(results) == ["eager", "full", "regional", "hierarchical"]
    assert results["eager"]["setting"] == {
        "batch": None,
        "height": 64,
        "width": 192,
        "text": 16,
        "frames": 9,
        "depth": 2,
        "tiny": True,
    }
    for figures in list(results.values())[1:]:
        assert figures["error"] == figures["warm_error"] < 0.01
        assert figures["cold_s"] > figures["step_ms"] / 1e3 > 0


def test_a_failure_is_recorded_and_the_rest_go_on(bench, monkeypatch, capsys):
    def refuse(*_, **__):
        raise CaptureError("It branches.")

    monkeypatch.setattr(od, "compile_blocks", refuse)
    results = bench("auraflow", "--tiny --depth 2 --strategies regional default --skip warm", status=1)
    assert results["regional"] == {"failed": {"step": "It branches."}}
    assert "step_ms" in results["default"]
    assert "warm_s" not in results["default"]
    assert "regional failed on auraflow, at step: It branches." in capsys.readouterr().err


def test_a_whole_pipeline(bench, pipeline):
    results = bench(pipeline, "--strategies int8 --height 64 --width 64 --text_length 12 --steps 4 --also sizes")
    assert results["eager"]["image_ms"] > results["eager"]["step_ms"]
    assert 0.0001 < results["int8"]["error"] == results["int8"]["warm_error"] < 0.05
    assert all(size["error"] < 0.05 for size in results["int8"]["sizes"])


@pytest.mark.parametrize(("name", "build"), [("flux", pipelines.flux), ("qwen-image-edit", pipelines.qwen_image_edit)])
def test_a_step_has_the_arguments_that_its_pipeline_passes(name, build, monkeypatch):
    def kinds(arguments):
        return {key: (x.ndim, x.dtype) if torch.is_tensor(x) else type(x) for key, x in arguments.items()}

    monkeypatch.setattr(subjects, "load_pipeline", lambda *_, **__: build())
    subject = subjects.TransformerPipeline(name, plan.Plan(size={"height": 64, "width": 64, "text": 16}))
    _, real = subject.call(subject.size)
    assert kinds(real) == kinds(step_arguments(name, subject.denoiser, subject.size))


def test_gguf_weights_get_the_strategies_that_can_read_them():
    assert run.variants_for("auraflow-gguf", plan.Plan()) == ("eager", "full", "regional", "hierarchical")


def test_a_pipeline_with_a_gguf_file(bench, pipeline, gguf_file):
    flags = f"--gguf {gguf_file} --strategies regional --skip warm --height 64 --width 64 --text_length 12 --steps 2"
    assert bench(pipeline, flags)["regional"]["error"] < 0.01


def test_gguf_bytes_are_not_taken_for_integer_weights():
    model = gguf_weights.as_q8_0(transformer("auraflow", tiny=True))
    name = next(name for name, layer in model.named_modules() if isinstance(layer, GGUFLinear))
    assert not integer_layers(model)
    with pytest.raises(od.OneDiffError, match="quantized already, as a GGUFParameter"):
        od.replace_sub_module_with_quantizable_module(model, name, [0, 0, [1]])


def test_a_damaged_gguf_file_is_named(bench, pipeline, gguf_file, tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(gguf_file.read_bytes()[:50_000])
    assert "Cannot load these GGUF weights" in bench(pipeline, f"--gguf {cut}", status=1)["eager"]["failed"]["step"]


@pytest.mark.parametrize("strategy", ["eager", "full", "regional", "hierarchical"])
@torch.no_grad()
def test_auraflow_from_gguf(strategy, pipeline, gguf_file):
    plain = transformer("auraflow", tiny=True)
    recorder = Recorder()
    arguments = step_arguments("auraflow", plain, SIZES[0])
    where = {"config": str(pipeline / "transformer")}
    expected = gguf_weights.load(type(plain), str(gguf_file), torch.float32, **where)(**arguments)[0]
    model = gguf_weights.as_q8_0(plain)
    assert model.single_transformer_blocks[0].attn.to_q.weight.dtype == torch.uint8
    if strategy == "full":
        model.compile(backend="eager", fullgraph=True)
    elif strategy != "eager":
        compile_blocks(model, hierarchical=strategy == "hierarchical", backend=recorder, fullgraph=True)
    result = torch.Tensor(model(**arguments)[0])  # a region that is only interpreted takes on its weights' class
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=0)
    assert len(recorder.graphs) == {"regional": 2, "hierarchical": 1}.get(strategy, 0)
    assert 1e-4 < (expected - plain(**arguments)[0]).norm() / expected.norm() < 0.02


@pytest.mark.parametrize("hierarchical", [False, True])
@torch.no_grad()
def test_inductor_gives_plain_tensors_from_gguf_weights(hierarchical, device):
    def block():
        layer = GGUFLinear(32, 32, compute_dtype=torch.float32)
        layer.weight = GGUFParameter(gguf_weights._q8_0(layer.weight), quant_type=gguf.GGMLQuantizationType.Q8_0)
        return torch.nn.Sequential(layer)

    model = torch.nn.Sequential(block(), block()).to(device)
    x = torch.randn(4, 32, device=device)
    expected = model(x)
    result = compile_blocks(model, hierarchical=hierarchical)(x)
    assert type(result) is torch.Tensor
    torch.testing.assert_close(result, expected, atol=2e-3, rtol=0)  # eager rounds the weights to float16


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model auraflow-gguf --tiny --strategies int8", "int8 cannot read GGUF weights"),
        ("--model flux --tiny --gguf a.gguf", "whole pipeline"),
        ("--model flux --tiny --also ops", "--also ops is for UNets"),
        ("--model demo --depth 4", "--depth is for transformers"),
        ("--model {pipeline} --depth 4", "random weights"),
        ("--model {pipeline} --batches 4", "sets its transformer's batch itself"),
        ("--model demo --variants aot-fp8", "aot-fp8 is for transformers"),
        ("--model {pipeline} --gguf absent.gguf", "no file absent.gguf"),
    ],
)
def test_what_cannot_run_is_refused_at_once(flags, cause, pipeline, capsys):
    assert main(["bench", *flags.format(pipeline=pipeline).split()]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(("flags", "package"), [("auraflow-gguf", "gguf"), ("flux --strategies aot-fp8", "torchao")])
def test_a_missing_package_gives_its_install_command(flags, package, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    assert main(["bench", "--tiny", "--model", *flags.split()]) == 1
    assert f'pip install ".[{package}]"' in capsys.readouterr().err


def test_the_peer_compiles_each_part_once_for_steps_and_images(bench, short_images):
    """A second graph for the pipeline's call would double the peer's time to prepare."""
    counters = torch._dynamo.utils.counters
    counters.clear()
    results = bench("sdxl", "--tiny --variants full --steps 1 --also picture")
    assert results["full"]["image_ms"] > results["full"]["step_ms"]
    assert results["full"]["error"] < 0.01
    assert counters["stats"]["unique_graphs"] == 4  # the UNet, the decoder and two text encoders
    assert not counters["graph_break"]


def test_the_peer_gets_a_process_for_each_shape(bench, jobs):
    results = bench("flux", "--tiny --depth 2 --variants full --skip warm --resolutions 64x96 --batches 2")
    assert [job.name for job in jobs if job.variant == "full"] == ["step", "64x96", "batch 2"]
    assert all(shape["error"] < 0.01 for shape in results["full"]["shapes"].values())


def test_a_peer_that_cannot_compile_leaves_the_other_figures(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    flags = "--model sd15 --tiny --steps 1 --skip 16-bit run-time loaded fp8 full-fp8 --parallel 3 --output"
    assert main(["bench", *flags.split(), str(tmp_path / "out.json")]) == 1
    out, err = capfd.readouterr()
    results = json.loads((tmp_path / "out.json").read_bytes())["results"]["sd15"]
    assert f"{results['int8']['step_ms']:.2f} ms" in out
    assert "No working C++ compiler" in results["full"]["failed"]["step"]
    assert "Traceback" not in err


@pytest.mark.parametrize("model", ["sdxl", "flux"])
@torch.no_grad()
def test_the_layers_of_the_fp8_peer(model, monkeypatch, tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    chosen = {}

    def record(module, config, filter_fn=lambda layer, _: isinstance(layer, torch.nn.Linear)):
        layers = [layer for name, layer in module.named_modules() if filter_fn(layer, name)]
        chosen.update(dict.fromkeys(layers, type(config.granularity[0]).__name__))

    monkeypatch.setattr(quantization, "quantize_", record)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # so that it is put back
    subject = subjects.subject_class(model)(model, plan.Plan(tiny=True))
    variants.prepare_weights("full-fp8", subject, tmp_path / "unused")
    linears = {n: layer for n, layer in subject.denoiser.named_modules() if isinstance(layer, torch.nn.Linear)}
    names = {name for name, layer in linears.items() if layer in chosen}
    if model == "sdxl":
        assert set(chosen.values()) == {"PerTensor"}
        in_a_block = {name.partition("transformer_blocks.0.")[2] for name in names}
        assert in_a_block == {"attn1.to_qkv", "ff.net.0.proj", "ff.net.2"}
    else:
        assert set(chosen.values()) == {"PerRow"}
        assert names == {name for name in linears if "transformer_blocks." in name}
        assert "single_transformer_blocks.0.attn.to_qkv" in names


def test_every_row_of_whole_images(bench, short_images, monkeypatch, capsys):
    """SD 1.5's schedulers have a quick test."""
    monkeypatch.setattr(commands, "STEPS", 2)
    results = bench("sdxl", "--tiny --steps 1 --variants eager --also images")
    shown = capsys.readouterr().out
    for row in image_rows.ROWS:
        assert (f"| {row.name} " in shown) == (row.group != "schedulers" and image_rows.FLUX_UNCACHED not in row.name)
    for variant in ("eager", "int8"):
        times = results[variant]["images"]
        assert 0 < times[image_rows.PROCESS_START] < times[image_rows.PROCESS_END]
        assert times[image_rows.OFFLOADED] > 0
