"""Graphs cut between their blocks. FX runs the pieces here, since Inductor would take minutes."""

import contextlib
import itertools
import random
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

import onediff_sd as od
from onediff_sd.backends.inductor import building
from onediff_sd.backends.inductor.package import Package
from onediff_sd.backends.inductor.pieces import MIN_REPEATS
from onediff_sd.bench.transformer_architectures import ARCHITECTURES, step_arguments, transformer
from tests.backends.test_fused_transformers import no_gradients  # noqa: F401
from tests.compiler.common import backend_of
from tests.regional.common import SIZES, Block, Stack
from tests.scenarios.twins import notices


@pytest.fixture(autouse=True)
def packages(monkeypatch):
    """The pieces that were built, and how many earlier results were alive at each run of one."""
    seen = SimpleNamespace(built=[], alive=[])
    results = []

    def build(piece, fixed, *_):
        seen.built.append((piece, fixed))
        return "True", b"%d" % (len(seen.built) - 1)

    def run(package, tensors):
        (piece, fixed), rest = seen.built[int(package.archive)], iter(tensors)
        seen.alive.append(sum(result() is not None for result in results))
        outputs = fx.GraphModule({}, piece.graph)(*(building._whole(like, rest) for like in fixed), *rest)
        assert all(x.is_contiguous() for x in tensors[len(fixed) :])
        outputs = [output.clone() for output in outputs]  # which keeps a transposed layout
        results.extend(map(weakref.ref, outputs))
        return outputs

    monkeypatch.setattr(building, "build", build)
    monkeypatch.setattr(Package, "loaded", lambda package, _: SimpleNamespace(run=lambda x: run(package, x)))
    return seen


class Step(nn.Module):
    """One of several kinds of block, which hand on tuples' members, views, sizes and older results."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.layer = nn.Linear(8, 16)

    def forward(self, x, first, before):
        value, gate = self.layer(x).chunk(2, -1)
        if self.kind == 0:
            return x + value * gate.sigmoid()
        if self.kind == 1:
            return (value * first.cos()).transpose(0, 1).flip(0).transpose(0, 1)
        if self.kind == 2:
            return value.reshape(x.shape[0] * x.shape[1], 8).view_as(x) / x.shape[1] + before
        return gate


class Chain(nn.Module):
    def __init__(self, rng):
        super().__init__()
        kinds = [kind for _ in range(rng.randint(1, 4)) for kind in [rng.randrange(4)] * rng.randint(1, 8)]
        self.steps = nn.ModuleList(map(Step, kinds))
        self.order = [*range(len(kinds)), *rng.choices(range(len(kinds)), k=rng.randrange(3))]  # some run again
        self.kept = rng.choices(range(len(kinds)), k=2)

    def forward(self, x):
        results = [x, x]
        for index in self.order:
            results.append(self.steps[index](results[-1], x, results[-2]))
        return results[-1], x.shape[1] * 2, [results[index] for index in self.kept]


@pytest.mark.parametrize("seed", range(30))
def test_the_pieces_of_any_chain_do_what_it_does(seed):
    torch.manual_seed(seed)
    model = Chain(random.Random(seed))
    compiled = od.oneflow_compile(model, backend="inductor")
    for shape in ((2, 5, 8), (3, 7, 8)):
        assert_close(compiled(x := torch.randn(shape)), model(x))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_kind_of_block_is_built_once(name, packages):
    model = transformer(name, tiny=True, depth=sum(ARCHITECTURES[name].depths.values()))
    compiled = od.oneflow_compile(model, backend="inductor")
    for size in SIZES[:2]:
        arguments = step_arguments(name, model, size)
        assert_close(compiled(**arguments), model(**arguments), rtol=1e-4, atol=1e-4)
    kinds = 2 if name == "flux" else 1  # AuraFlow has too few of its first kind
    assert [piece.repeated for piece, _ in packages.built] == [False, *[True, False] * kinds]


@pytest.mark.parametrize(("depth", "count"), [(MIN_REPEATS, 1), (MIN_REPEATS + 1, 3)])
def test_few_blocks_stay_in_one_package(depth, count, packages):
    od.oneflow_compile(Stack(depth=depth), backend="inductor")(torch.ones(5, 8))
    assert len(packages.built) == count


def test_unlike_blocks_do_not_hide_the_others(packages):
    model = Stack(depth=10)
    for block in model.blocks[3::3]:
        block.norm.eps = 0.5
    assert_close(od.oneflow_compile(model, backend="inductor")(x := torch.randn(5, 8)), model(x))
    assert [piece.repeated for piece, _ in packages.built] == [False, True, False, False]


def test_blocks_stay_alike_when_a_float_of_each_varies(packages):
    class Scaled(Block):
        def forward(self, x):
            return x + self.down(self.up(x)) * self.scale

    model = Stack(Scaled, depth=8)
    x = torch.randn(5, 8)
    compiled = od.oneflow_compile(model, backend="inductor")
    for scale in (0.9, 0.5, 0.2):
        for index, block in enumerate(model.blocks):
            block.scale = scale + index / 64
        assert_close(compiled(x), model(x))
    assert [piece.repeated for piece, _ in packages.built] == [False, False, True, False]  # constants, then inputs


def test_results_are_freed_after_their_last_reader(packages):
    od.oneflow_compile(Stack(depth=20), backend="inductor")(torch.ones(5, 8))
    assert (len(packages.alive), max(packages.alive)) == (21, 2)


def test_room_is_made_once_for_all_builds(packages):
    @contextlib.contextmanager
    def making_room():
        events.append(len(packages.built))
        yield
        events.append(len(packages.built))

    compiled = od.oneflow_compile(Stack(depth=8), backend="inductor")
    events = []
    backend_of(compiled).making_room = making_room
    for length in (5, 6):
        compiled(torch.ones(length, 8))
    assert events == [0, 3]


def test_a_loader_need_not_repeat_the_options(packages, tmp_path):
    def compiled(*settings):
        options = od.OneflowCompileOptions(inductor=dict(settings))
        return od.oneflow_compile(model, backend="inductor", options=options)

    model = nn.Linear(2, 2)
    tuned = [("max_autotune", True), ("epilogue_fusion", False)]
    (first := compiled(*tuned))(torch.ones(3, 2))
    first.save_graph(tmp_path / "graph")
    with notices() as given:
        for settings in ((), *itertools.permutations(tuned)):
            compiled(*settings).load_graph(tmp_path / "graph")
        assert (len(packages.built), given) == (1, [])
        (other := compiled(tuned[0])).load_graph(tmp_path / "graph")
    assert len(packages.built) == 2
    assert "with epilogue_fusion=False, max_autotune=True, not with max_autotune=True, so it" in given[0]

    other.save_graph(tmp_path / "graph")
    (server := compiled()).load_graph(tmp_path / "graph")
    (program,) = server._compiled.runtime.programs.made.values()
    chosen = program.executable._chosen
    assert [package.settings for package in chosen.values()] == ["max_autotune=True"]  # the newest
