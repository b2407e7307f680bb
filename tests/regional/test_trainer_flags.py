import argparse

import pytest
import torch
from torch.testing import assert_close

from onediff_sd.errors import OneDiffError
from onediff_sd.regional.trainer_flags import add_compile_arguments, apply_compile_arguments
from tests.regional.common import Stack, fresh_dynamo, gradients  # noqa: F401


def parse(flags):
    parser = argparse.ArgumentParser()
    add_compile_arguments(parser)
    return parser.parse_args(flags.split())


@pytest.fixture
def switches():
    backends = torch.backends
    pairs = [(backends.cuda.matmul, "allow_tf32"), (backends.cudnn, "allow_tf32"), (backends.cudnn, "benchmark")]
    before = [getattr(*pair) for pair in pairs]
    for pair in pairs:
        setattr(*pair, False)
    yield lambda: [getattr(*pair) for pair in pairs]
    for pair, value in zip(pairs, before):
        setattr(*pair, value)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("", [False] * 3), ("--cuda_allow_tf32", [True, True, False]), ("--cuda_cudnn_benchmark", [False, False, True])],
)
def test_cuda_flags_need_no_compiling(flags, expected, switches):
    model = apply_compile_arguments(parse(flags), Stack())
    assert switches() == expected
    assert "forward" not in vars(model.blocks[0])


@pytest.mark.parametrize(("word", "dynamic"), [("true", True), ("False", False), ("auto", None)])
def test_flags_reach_torch_compile(word, dynamic, monkeypatch):
    seen = {}

    def compile(**arguments):
        seen.update(arguments)
        return lambda _: lambda *_: torch._dynamo.config.recompile_limit

    monkeypatch.setattr(torch, "compile", compile)
    flags = f"--compile --compile_mode max-autotune --compile_dynamic {word} --compile_fullgraph"
    model = apply_compile_arguments(parse(f"{flags} --compile_cache_size_limit 32"), Stack())
    assert seen == {
        "backend": "inductor",
        "mode": "max-autotune",
        "options": None,
        "dynamic": dynamic,
        "fullgraph": True,
    }
    assert model.blocks[0](None) == 32


def test_a_model_trains_as_before():
    model = Stack()
    x = torch.randn(5, 8)
    expected = gradients(model, x)
    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    apply_compile_arguments(parse("--compile --compile_backend aot_eager"), model, [model.blocks], swapping=True)
    assert_close(gradients(model, x), expected)
    assert counts["unique_graphs"] == before + 3


def test_a_bad_flag_changes_nothing(switches):
    with pytest.raises(OneDiffError, match="inducter"):
        apply_compile_arguments(parse("--compile --compile_backend inducter --cuda_allow_tf32"), Stack())
    assert switches() == [False] * 3
