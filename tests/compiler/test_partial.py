"""What cannot be captured runs in Python with its ancestors, and all else stays compiled."""

import copy
import pickle

import diffusers
import peft
import pytest
import torch
from diffusers.hooks import apply_group_offloading
from torch import nn

import onediff_sd as od
from onediff_sd.bench.architectures import step_arguments
from onediff_sd.bench.transformer_architectures import transformer
from onediff_sd.compiler import captures as capturing
from onediff_sd.compiler.partial import MAX_CAPTURES
from tests import models
from tests.compiler.common import Function, agree, captures, pair
from tests.scenarios.twins import Twins, generate, notices, step


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.linear = nn.Linear(8, 8)
        self.branches = self.counts = False
        self.calls = 0

    def forward(self, x):
        if self.counts:
            self.calls += 1
        if self.branches and x.sum() > 0:
            x = -x
        return x + self.linear(self.norm(x)) * (1 + self.calls)


def model():
    return nn.Sequential(nn.Sequential(Block(), Block(), Block()), nn.Sequential(Block(), Block()))


@pytest.fixture
def traces(monkeypatch):
    """The class of each module that is traced."""
    traced = []
    capture = capturing.capture
    monkeypatch.setattr(
        capturing, "capture", lambda state, *rest: traced.append(type(state.root)) or capture(state, *rest)
    )
    return traced


def hook(block):
    return block.register_forward_hook(lambda _, args, output: output / 2).remove


def switch(name):
    return lambda block: setattr(block, name, True) or (lambda: setattr(block, name, False))


def wrap(block):
    """As DeepCache does: it keeps its last output, and leaves the block's own forward there when it is done."""
    forward = block.forward
    cache = {}

    def cached(x):
        cache["last"] = forward(x) + cache.get("last", 0)
        return cache["last"]

    block.forward = cached
    return lambda: setattr(block, "forward", forward)


OBSTACLES = {
    "has a forward hook": hook,
    "tensor's values": switch("branches"),
    "calls": switch("counts"),
    "cache": wrap,
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_the_rest_stays_compiled_and_the_whole_graph_comes_back(device, traces, reason):
    compiled, plain = pair(model(), device)
    undo = [OBSTACLES[reason](module[0][1]) for module in (compiled, plain)]
    with notices() as given:
        for x in torch.randn(3, 2, 8, device=device):
            agree(compiled, plain, x)
        settled = len(traces)
        for x in torch.randn(6, 2, 8, device=device):
            agree(compiled, plain, x)
    (notice,) = given
    assert "runs 0.1 and the modules around it uncompiled" in notice
    assert reason in notice
    assert len(traces) == settled
    assert len(captures(compiled)) == 2  # one for the two blocks beside it, and one for the other half

    for remove in undo:
        remove()
    agree(compiled, plain, x)
    assert compiled.graph_stats().obstacle is None
    assert len(captures(compiled)) == 3


def test_a_subclass_of_a_layer_gets_no_graph_of_its_own(traces):
    class Casting(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight.to(x), self.bias.to(x))

    module = model()
    module[0][1].linear = Casting(8, 8)
    module[0][1].branches = True
    agree(*pair(module), torch.randn(2, 8))
    assert Block in traces and Casting not in traces


def test_a_wrapper_that_is_put_on_for_each_image_is_traced_once(traces):
    compiled, plain = pair(model())
    for image in range(3):
        undo = [wrap(module[0][1]) for module in (compiled, plain)]
        for x in torch.randn(3, 2, 8):
            agree(compiled, plain, x)
        for remove in undo:
            remove()
        settled = len(traces) if image == 0 else settled  # noqa: F821
    assert len(traces) == settled


def test_the_plain_module_and_its_copies_stay_plain():
    plain = model().requires_grad_(False)
    x = torch.randn(2, 8)
    plain[0][1].branches = True
    compiled = od.oneflow_compile(plain)
    compiled(x)
    rebinds = compiled.graph_stats().rebinds
    plain[1][0].linear.weight = nn.Parameter(torch.zeros(8, 8), requires_grad=False)
    for twin in (plain, copy.deepcopy(plain), pickle.loads(pickle.dumps(plain))):
        assert torch.equal(twin(x), plain(x))
    assert compiled.graph_stats().rebinds == rebinds
    agree(compiled, plain, x)


def test_the_parts_go_into_a_graph_file(tmp_path):
    (first, plain), (second, _), x = pair(model()), pair(model()), torch.randn(2, 8)
    second.load_state_dict(plain.state_dict())
    for module in (first, second, plain):
        hook(module[0][1])
    first(x)
    first.save_graph(tmp_path / "graph")
    second.load_graph(tmp_path / "graph")
    agree(second, plain, x)
    assert captures(second) == []


def test_a_bad_call_raises_its_own_error_and_costs_no_later_one():
    compiled, plain = pair(model())
    with notices() as given, pytest.raises(RuntimeError, match="normalized_shape") as error:
        compiled(torch.randn(2, 7))
    assert error.value.__context__ is None
    agree(compiled, plain, torch.randn(2, 8))
    assert (given, compiled.graph_stats().obstacle) == ([], None)


def test_what_a_first_call_sets_up_is_no_obstacle_to_the_second():
    def run(m, x):
        m.table = torch.arange(8.0) if m.table is None else m.table
        return x * m.table

    compiled, plain = pair(Function(run, table=None))
    for x in torch.randn(2, 8):
        agree(compiled, plain, x)
    assert compiled.graph_stats().obstacle is None


@pytest.mark.parametrize("calls_a_step", [1, 2])
def test_an_integer_that_changes_at_every_step_stops_being_captured(calls_a_step):
    compiled, plain = pair(Function(lambda m, x: m.block(x) * m.step, block=Block()))
    for index in range(2 * MAX_CAPTURES * calls_a_step):
        compiled.step = plain.step = index // calls_a_step
        agree(compiled, plain, torch.randn(2, 8))
    assert len(captures(compiled)) <= MAX_CAPTURES + 2
    assert "for every call" in compiled.graph_stats().obstacle


def test_a_forward_that_was_wrapped_before_compiling(device):
    plain = model().to(device).requires_grad_(False)
    x = torch.randn(2, 8, device=device)
    forward = plain.forward
    plain.forward = lambda x: forward(x) + 1
    compiled = od.oneflow_compile(plain)
    agree(compiled, plain, x)
    assert len(captures(compiled)) == 2
    plain.forward = forward
    agree(compiled, plain, x)
    assert (len(captures(compiled)), compiled.graph_stats().obstacle) == (3, None)


def test_forced_eager_runs_nothing_compiled_and_says_nothing():
    compiled, plain = pair(model())
    with notices() as given, torch.compiler.set_stance("force_eager"):
        agree(compiled, plain, torch.randn(2, 8))
    assert (given, captures(compiled)) == ([], [])


def test_deepcache(device):
    helper = pytest.importorskip("DeepCache").DeepCacheSDHelper
    twins = Twins(device, 16).compile()
    helpers = [helper(pipe) for pipe in (twins.tested, twins.plain)]
    for each in helpers:
        each.set_params(cache_interval=2)
        each.enable()
    twins.check(generate, num_inference_steps=4, slow="down_blocks.0")
    assert twins.tested.unet.graph_stats().captures
    for each in helpers:
        each.disable()
    twins.check(captures=1)
    assert twins.tested.unet.graph_stats().obstacle is None


@pytest.mark.parametrize("random", [False, True])
def test_token_merging(device, random):
    tomesd = pytest.importorskip("tomesd")

    def merged(pipe):
        torch.manual_seed(0)
        tomesd.apply_patch(pipe, ratio=0.5, max_downsample=2, use_rand=random)
        return step(pipe)

    twins = Twins(device, 16).compile()
    twins.check(merged, slow="transformer_blocks.0" if random else "_tome_info")
    assert twins.tested.unet.graph_stats().captures
    twins.change(tomesd.remove_patch)
    twins.check(step, captures=1)
    assert twins.tested.unet.graph_stats().obstacle is None


@torch.no_grad()
def test_a_peft_model():
    config = peft.LoraConfig(r=4, target_modules=["to_q"], init_lora_weights=False)
    unet = models.unet()
    arguments = step_arguments(unet, 1, seed=0, side=4)
    compiled, plain = pair(peft.get_peft_model(unet, config))
    agree(compiled, plain, **arguments)
    with compiled.disable_adapter(), plain.disable_adapter():
        agree(compiled, plain, **arguments)
    for module in (compiled, plain):
        module.merge_adapter()
    agree(compiled, plain, **arguments)
    assert len(captures(compiled)) == 1  # of the UNet inside


@torch.no_grad()
def test_a_cache_hook_of_diffusers(device):
    compiled, plain = pair(transformer("flux", tiny=True, depth=3).float(), device)
    config = plain.config
    given = {
        "hidden_states": torch.randn(1, 16, config.in_channels),
        "encoder_hidden_states": torch.randn(1, 5, config.joint_attention_dim),
        "pooled_projections": torch.randn(1, config.pooled_projection_dim),
        "img_ids": torch.rand(16, 3),
        "txt_ids": torch.zeros(5, 3),
        "guidance": torch.ones(1),
    }
    given = {name: tensor.to(device) for name, tensor in given.items()} | {"return_dict": False}
    for module in (compiled, plain):
        module.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.1))
    for timestep in (0.9, 0.9, 0.1):
        with compiled.cache_context("cond"), plain.cache_context("cond"):
            agree(compiled, plain, timestep=torch.full((1,), timestep, device=device), **given)
    assert "caching hook" in compiled.graph_stats().obstacle
    assert captures(compiled)
    for module in (compiled, plain):
        module.disable_cache()
    agree(compiled, plain, timestep=torch.ones(1, device=device), **given)
    assert compiled.graph_stats().obstacle is None


@pytest.mark.parametrize("bits", [16, 8])
def test_group_offloading(device, bits):
    twins = Twins(device, bits).compile()
    twins.tested.unet.to("cpu")
    apply_group_offloading(twins.tested.unet, device, offload_type="block_level", num_blocks_per_group=1)
    for _ in range(2):
        twins.check(step, slow="offloading")
    assert {weight.device.type for weight in twins.tested.unet.parameters()} == {"cpu"}


def test_a_change_that_comes_with_a_wrapper_around_the_compiled_forward_is_seen():
    (compiled, plain), x = pair(model()), torch.randn(2, 8)
    compiled(x)
    for module in (compiled, plain):
        module.forward = lambda x, forward=module.forward: forward(x) + 1
        module[1][0].calls = 3
    agree(compiled, plain, x)


def test_code_that_catches_an_error_of_tracing_is_not_captured():
    def normalized(_, x):
        try:
            peak = x.abs().max().item()
        except RuntimeError:
            peak = 1.0
        return x / peak

    agree(*pair(Function(normalized)), torch.randn(2, 8))


def test_a_call_that_has_a_graph_takes_it_after_captures_have_stopped():
    compiled, plain = pair(Function(lambda _, x, factor: x * factor))
    for factor in [*range(MAX_CAPTURES + 2), 3]:
        agree(compiled, plain, torch.ones(2), factor)
    assert compiled.graph_stats().obstacle is None


def test_a_write_to_a_view_that_a_part_returned_reaches_its_base():
    def doubling_a_half(module, x):
        y = x + (1 if x.sum() > 0 else 2)
        module.half_of(y).mul_(2)
        return y

    agree(*pair(Function(doubling_a_half, half_of=Function(lambda _, x: x[:, :4]))), torch.randn(2, 8))
