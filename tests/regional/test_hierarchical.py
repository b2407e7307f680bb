import copy
import functools

import pytest
import torch
from torch.testing import assert_close

from onediff_sd.bench.transformer_architectures import ARCHITECTURES, step_arguments, transformer
from onediff_sd.errors import OneDiffError
from onediff_sd.regional.blocks import compile_blocks
from tests.regional.common import SIZES, Block, Recorder, Stack, fresh_dynamo, gradients  # noqa: F401


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_one_graph_with_one_body_for_each_kind_of_block(name):
    model = transformer(name, tiny=True)
    recorder = Recorder("aot_eager")
    arguments = step_arguments(name, model, SIZES[0])
    expected = model(**arguments)
    assert_close(compile_blocks(model, hierarchical=True, backend=recorder)(**arguments), expected)
    assert (len(recorder.graphs), len(recorder.regions())) == (1, 4)
    assert len(set(recorder.regions())) == len(ARCHITECTURES[name].depths)


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_a_full_graph_needs_no_help(name):
    model = transformer(name, tiny=True, depth=2)
    arguments = step_arguments(name, model, SIZES[0])
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(**arguments), model(**arguments))


@torch.no_grad()
def test_later_sizes_share_one_more_graph():
    plain, model = (transformer("auraflow", tiny=True, depth=2) for _ in range(2))
    compile_blocks(
        model, ["AuraFlowSingleTransformerBlock"], hierarchical=True, backend=(recorder := Recorder("aot_eager"))
    )
    for size in SIZES:
        arguments = step_arguments("auraflow", model, size)
        assert_close(model(**arguments), plain(**arguments))
    assert len(recorder.graphs) == 2


class Marked(Block):
    @torch.compiler.nested_compile_region
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize(("block", "hierarchical"), [(Block, True), (Marked, True), (Marked, False)])
def test_inductors_gradients_are_eagers(device, block, hierarchical):
    model = Stack(block).to(device)
    x = torch.randn(5, 8, device=device)
    expected = gradients(model, x)
    assert_close(gradients(compile_blocks(model, hierarchical=hierarchical), x), expected)


def test_inductor_runs_and_trains_wan():
    model = transformer("wan", tiny=True, depth=2).requires_grad_()
    recorder = Recorder("inductor")
    arguments = step_arguments("wan", model, SIZES[0])
    result = model(**arguments)
    expected = gradients(model, **arguments)
    compile_blocks(model, hierarchical=True, backend=recorder)
    assert_close(gradients(model, **arguments), expected)
    with torch.no_grad():
        assert_close(model(**arguments), result)
    assert len(recorder.regions()) == 2


@pytest.mark.parametrize("hierarchical", [False, True])
@torch.no_grad()
def test_a_change_to_a_later_block_is_seen(hierarchical):
    plain = Stack()
    x = torch.randn(5, 8)
    model = compile_blocks(copy.deepcopy(plain), hierarchical=hierarchical, backend="eager")
    assert_close(model(x), plain(x))
    model.blocks[2].norm.eps = plain.blocks[2].norm.eps = 3.0
    assert_close(model(x), plain(x))


@pytest.mark.parametrize("hierarchical", [False, True])
@pytest.mark.parametrize("called_first", [False, True])
@torch.no_grad()
def test_a_hook_in_a_later_block_runs(hierarchical, called_first):
    plain = Stack()
    x = torch.randn(5, 8)
    model = compile_blocks(copy.deepcopy(plain), hierarchical=hierarchical, backend="eager")
    if called_first:
        model(x)
    for twin in (model, plain):
        twin.blocks[1].up.register_forward_hook(lambda layer, args, result: result * 3)
    assert_close(model(x), plain(x))


@torch.no_grad()
def test_passing_the_limit_is_named():
    model = compile_blocks(Stack(), hierarchical=True, backend="eager", cache_size_limit=1)
    model(torch.ones(5, 8))
    model.blocks[0].norm.eps = 3.0
    with pytest.raises(OneDiffError, match="as often as cache_size_limit allows"):
        model(torch.ones(5, 8))


@torch.no_grad()
def test_marking_twice_nests_nothing():
    for model in (Stack(), Stack(Marked)):
        recorder = Recorder("aot_eager")
        x = torch.randn(5, 8)
        expected = model(x)
        for _ in range(2):
            compile_blocks(model, [model.blocks, model.blocks[0]], hierarchical=True, backend=recorder)
        assert_close(model(x), expected)
        assert [name for name, _ in recorder.graphs[0].named_modules()] == ["", "subgraph_0"]
        assert len(recorder.regions()) == 3


def test_a_decorator_over_a_marked_forward_is_refused():
    class Doubled(Block):
        @functools.wraps(Marked.forward)
        def forward(self, x):
            return 2 * Marked.forward(self, x)

    model = Stack(Doubled)
    with pytest.raises(OneDiffError, match=r"Doubled\.forward has a decorator"):
        compile_blocks(model, hierarchical=True)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("marked_first", [False, True])
@torch.no_grad()
def test_another_model_of_the_class_stays_unmarked(marked_first):
    marked = Stack()
    other = Stack()
    recorder = Recorder("aot_eager")
    x = torch.randn(5, 8)
    expected = marked(x), other(x)
    compile_blocks(marked, hierarchical=True, backend=recorder)
    turns = [(marked, expected[0], 3), (torch.compile(other, backend=recorder, fullgraph=True), expected[1], 0)]
    for model, result, regions in turns if marked_first else reversed(turns):
        assert_close(model(x), result)
        assert len(recorder.regions()) == regions
    assert_close(other(x), expected[1])


class Rotary(Block):
    """As in Wan's own code. diffusers' Wan has real rotary tensors, and its Qwen-Image complex ones."""

    def forward(self, x, turns):
        pairs = torch.view_as_complex(self.norm(x).double().unflatten(-1, (-1, 2)))
        return x + self.down(self.up(torch.view_as_real(pairs * turns).flatten(-2).float()))


class Rotating(Stack):
    def __init__(self):
        super().__init__(Rotary)
        self.turns = torch.polar(torch.ones(32, 4, dtype=torch.float64), torch.randn(32, 4, dtype=torch.float64))

    def forward(self, x):
        turns = torch.cat([part[: len(x)] for part in self.turns.to(x.device).split(2, dim=1)], dim=1)
        for block in self.blocks:
            x = block(x, turns)
        return x


@torch.no_grad()
def test_inductor_takes_complex_rotary_tensors(device):
    model = Rotating().to(device)
    recorder = Recorder("inductor")
    x = torch.randn(5, 8, device=device)
    expected = model(x)
    assert_close(compile_blocks(model, hierarchical=True, backend=recorder)(x), expected)
    assert recorder.regions() == ["subgraph_0"] * 3


def test_gradients_pass_complex_rotary_tensors(device):
    model = Rotating().to(device)
    x = torch.randn(5, 8, device=device)
    expected = gradients(model, x)
    assert_close(gradients(compile_blocks(model, hierarchical=True), x), expected)


class HoldsTurns(Rotary):
    def __init__(self):
        super().__init__()
        self.turns = torch.polar(torch.ones(5, 4), torch.randn(5, 4))

    def forward(self, x):
        return super().forward(x, self.turns)


def test_gradients_pass_complex_attributes():
    model = Stack(HoldsTurns)
    x = torch.randn(5, 8)
    expected = gradients(model, x)
    assert_close(gradients(compile_blocks(model, hierarchical=True, backend="aot_eager"), x), expected)
