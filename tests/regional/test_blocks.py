import copy
import inspect
import pickle

import accelerate
import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import onediff_sd as od
from onediff_sd.bench.transformer_architectures import ARCHITECTURES, step_arguments, transformer
from onediff_sd.quant.calibration.statistics import measure
from onediff_sd.regional.blocks import compile_blocks
from onediff_sd.regional.repeated_blocks import find_blocks
from tests.regional.common import SIZES, Block, Recorder, Stack, fresh_dynamo, gradients  # noqa: F401


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_one_body_serves_all_blocks_of_a_kind(name):
    model = transformer(name, tiny=True)
    recorder = Recorder()
    arguments = step_arguments(name, model, SIZES[0])
    keys = list(model.state_dict())
    expected = model(**arguments)
    assert compile_blocks(model, backend=recorder, fullgraph=True) is model
    assert_close(model(**arguments), expected)
    assert len(recorder.graphs) == len(ARCHITECTURES[name].depths)
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_block_is_found(name):
    model = transformer(name, tiny=True)
    lists = [child for child in model.children() if isinstance(child, nn.ModuleList)]
    assert find_blocks(nn.ModuleDict({"wrapped": model})) == [block for blocks in lists for block in blocks]


def test_layers_in_adapters_are_not_blocks():
    model = inject_adapter_in_model(LoraConfig(target_modules=["embed.0", "embed.2", "up"]), Stack())
    assert find_blocks(model) == list(model.blocks)


def test_blocks_can_be_given_in_any_form():
    model = Stack()
    for given in (Block, "Block", model.blocks, [model.blocks], list(model.blocks), [Block, model.blocks[0].up]):
        assert find_blocks(model, given) == list(model.blocks)
    assert find_blocks(model, model.blocks[1]) == find_blocks(model, model.blocks[1:2]) == [model.blocks[1]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"blocks": "Blok"}, "'Blok', which is no part of the Stack"),
        ({"blocks": [Block()]}, "this Block, which is no part"),
        ({"blocks": 3}, "3, which is no part"),
        ({"blocks": []}, "no repeated blocks"),
        ({"swapping": True, "fullgraph": True}, "Leave out fullgraph"),
        ({"swapping": True, "hierarchical": True}, "Leave out hierarchical"),
        ({"backend": "inducter"}, "inducter"),
        ({"mode": "fast"}, "fast"),
        ({"options": {"max_autotun": True}}, "max_autotun"),
        ({"cache_size_limit": 0}, "at least 1"),
        ({"dynamic": "false"}, "True, False or None, not 'false'"),
    ],
)
def test_bad_arguments_are_refused_and_change_nothing(arguments, cause):
    model = Stack()
    with pytest.raises(od.OneDiffError, match=cause):
        compile_blocks(model, **arguments)
    assert not any("forward" in vars(module) for module in model.modules())


def test_what_has_no_blocks_to_compile_is_refused():
    causes = {"no repeated blocks": Stack(depth=1), "pipe.transformer": {}, "already": od.oneflow_compile(Stack())}
    for cause, model in causes.items():
        with pytest.raises(od.OneDiffError, match=cause):
            compile_blocks(model)


@pytest.mark.parametrize("one_graph", ["fullgraph", "hierarchical"])
@pytest.mark.parametrize("training", [False, True])
def test_a_graph_break_under_fullgraph_names_its_line(one_graph, training):
    class Branching(Block):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with torch.set_grad_enabled(training), pytest.raises(od.CaptureError, match=r"x\.sum\(\) > 0"):
        compile_blocks(Stack(Branching), backend="eager", **{one_graph: True})(torch.ones(2, 8))


def test_compiled_blocks_calibrate_as_plain_ones_do():
    model = transformer("wan", tiny=True, depth=2)
    recorder = Recorder()
    x = step_arguments("wan", model, SIZES[0])
    expected = {name: line.input_scale for name, line in measure(model, lambda: model(**x)).layers.items()}
    compile_blocks(model, backend=recorder, fullgraph=True)(**x)
    measured = measure(model, lambda: model(**x)).layers
    assert {name: line.input_scale for name, line in measured.items()} == expected
    assert len(recorder.graphs) == 1


def test_inductor_gives_eagers_gradients(device):
    model = Stack().to(device)
    x = torch.randn(5, 8, device=device)
    expected = gradients(model, x)
    assert_close(gradients(compile_blocks(model), x), expected)


def test_a_lora_trains_under_gradient_checkpointing():
    model = transformer("auraflow", tiny=True).train()
    recorder = Recorder("aot_eager")
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False), model)
    model.enable_gradient_checkpointing()
    arguments = step_arguments("auraflow", model, SIZES[0])
    expected = gradients(model, **arguments)
    compile_blocks(model, "AuraFlowSingleTransformerBlock", backend=recorder)
    assert_close(gradients(model, **arguments), expected)
    assert (len(expected), len(recorder.graphs)) == (16, 1)


class Swapped(Stack):
    """As trainers swap: all blocks take turns in one block's worth of the device's memory."""

    def share_memory_on(self, device):
        self.to(device)
        self.slots = [torch.empty_like(layer.weight) for layer in (self.blocks[0].up, self.blocks[0].down)]
        self.homes = {}
        for block in self.blocks:
            for layer in (block.up, block.down):
                self.homes[layer] = layer.weight.data = layer.weight.data.cpu()
                layer.weight.requires_grad_(False)
            block.register_forward_pre_hook(self.swap_in)
        return self

    def swap_in(self, block, _):
        for layer, home in self.homes.items():
            layer.weight.data = home
        for layer, slot in zip((block.up, block.down), self.slots):
            layer.weight.data = slot.copy_(self.homes[layer])

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x


def test_swapped_blocks_train_with_their_linear_layers_uncompiled(device):
    model = Swapped(depth=10).to(device)
    recorder = Recorder("aot_eager")
    x = torch.randn(5, 8, device=device)
    expected = {name: g for name, g in gradients(model, x).items() if not name.endswith(("up.weight", "down.weight"))}
    compile_blocks(model.share_memory_on(device), swapping=True, backend=recorder)
    for _ in range(3):
        assert_close(gradients(model, x), expected)
    assert len(recorder.graphs) == 3  # before, between and after the two layers
    assert nn.functional.gelu in recorder.targets()
    assert nn.functional.linear not in recorder.targets()


@torch.no_grad()
def test_deeper_swapped_models_compile_no_more():
    counts = []
    for depth in (1, 3):
        torch.compiler.reset()
        model = transformer("wan", tiny=True, depth=depth)
        recorder = Recorder()
        arguments = step_arguments("wan", model, SIZES[0])
        expected = model(**arguments)
        assert_close(compile_blocks(model, swapping=True, backend=recorder)(**arguments), expected)
        assert nn.functional.linear not in recorder.targets()
        counts.append(len(recorder.graphs))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("swapping", [False, True])
@pytest.mark.parametrize("first", [False, True])
def test_a_trainers_own_lora_may_replace_a_layers_forward(swapping, first):
    class Lora(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.delta = nn.Parameter(torch.randn_like(layer.weight))
            self.plain = layer.forward
            layer.forward = self.forward

        def forward(self, x):
            return self.plain(x) + x @ self.delta.T

    def adapt(model):
        torch.manual_seed(1)
        model.loras = nn.ModuleList(Lora(block.up) for block in model.blocks)
        return model

    model = Stack()
    recorder = Recorder()
    x = torch.randn(5, 8)
    expected = gradients(adapt(copy.deepcopy(model)), x)
    compile_blocks(adapt(model) if first else model, swapping=swapping, backend=recorder)
    assert_close(gradients(model if first else adapt(model), x), expected)
    assert 0 < len(recorder.graphs) <= (4 if swapping else 1)


@pytest.mark.parametrize("held_as", ["attribute", "buffer", "in a tuple"])
@pytest.mark.parametrize(("dynamic", "compiles"), [(True, 1), (None, 2), (False, 5)])
@torch.no_grad()
def test_a_tensor_attribute_may_change_its_size(held_as, dynamic, compiles):
    class Positioned(Block):
        def forward(self, x):
            return super().forward(x * (self.positions[0] if held_as == "in a tuple" else self.positions))

    plain = Stack(Positioned)
    recorder = Recorder()
    model = compile_blocks(copy.deepcopy(plain), backend=recorder, dynamic=dynamic)
    for length in (3, 5, 6, 7, 9):
        x = torch.randn(length, 8)
        positions = torch.randn(length, 8)
        for block in (*model.blocks, *plain.blocks):
            if held_as == "buffer":
                block.register_buffer("positions", positions, persistent=False)
            else:
                block.positions = (positions,) if held_as == "in a tuple" else positions
        assert_close(model(x), plain(x))
    assert len(recorder.graphs) == compiles
    assert torch._dynamo.config.force_nn_module_property_static_shapes


@torch.no_grad()
def test_the_cache_size_limit_is_this_models_own():
    recorder = Recorder()
    limit = torch._dynamo.config.recompile_limit
    model = compile_blocks(Stack(), backend=recorder, dynamic=False, cache_size_limit=limit + 2)
    for length in range(2, limit + 6):
        model(torch.ones(length, 8))
    assert len(recorder.graphs) == limit + 2
    assert torch._dynamo.config.recompile_limit == limit


@pytest.mark.parametrize("how", [{}, {"swapping": True}, {"hierarchical": True}])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@torch.no_grad()
def test_a_copy_uses_its_own_weights(how, duplicate):
    model = compile_blocks(Stack(), backend="eager", **how)
    other = Stack()
    x = torch.randn(5, 8)
    before = model(x)
    twin = duplicate(model)
    twin.load_state_dict(other.state_dict())
    assert_close(twin(x), other(x))
    assert_close(model(x), before)
    assert list(inspect.signature(model.forward).parameters) == ["x"]


@torch.no_grad()
def test_a_second_call_replaces_the_first():
    model = Stack()
    first = Recorder()
    second = Recorder()
    compile_blocks(model, backend=first, hierarchical=True)
    compile_blocks(model, backend=first, swapping=True)
    compile_blocks(model, backend=second)(torch.ones(2, 8))
    assert (len(first.graphs), len(second.graphs)) == (0, 1)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("library", ["accelerate", "diffusers"])
@torch.no_grad()
def test_offloading_may_come_before_or_after(library, first, device):
    def offload():
        if library == "accelerate":
            accelerate.cpu_offload_with_hook(model, device)
        else:
            model.enable_group_offload(device, offload_type="block_level", num_blocks_per_group=1)

    model = transformer("ltx-video", device, tiny=True)
    recorder = Recorder()
    arguments = step_arguments("ltx-video", model, SIZES[0])
    expected = model(**arguments)
    steps = [offload, lambda: compile_blocks(model, backend=recorder, hierarchical=library == "accelerate")]
    for step in steps if first else reversed(steps):
        step()
    assert_close(model(**arguments), expected)
    assert 0 < len(recorder.graphs) <= 2  # of four blocks; diffusers' hooks differ in the first


@pytest.mark.gpu
@pytest.mark.parametrize("hierarchical", [False, True])
@torch.no_grad()
def test_cuda_graphs_overwrite_no_result(hierarchical):
    model = Stack().cuda()
    inputs = torch.randn(4, 5, 8, device="cuda")
    expected = [model(x) for x in inputs]
    compile_blocks(model, mode="reduce-overhead", hierarchical=hierarchical)
    assert_close([model(x) for x in inputs], expected)
