import copy
import functools
import pickle
import types

import diffusers
import peft
import pytest
import torch
from torch import nn

import onediff_sd as od
from onediff_sd.bench.architectures import step_arguments
from onediff_sd.compiler.guards import snapshot
from tests import models
from tests.compiler.common import Function, agree, captures, pair


class Config(dict):
    pass


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def forward(m, x):
    scale = m.number * m.items[0] * m.table["a"] * m.settings.factor * m.tensor * getattr(m.config, "late", 1)
    scale += len(m.more)
    return m.finish(m.layers(x)) * scale * getattr(m, "lora_scale", 1) + sum(m.used) + ("on" in m.flags)


def model():
    torch.manual_seed(0)
    attributes = {"number": 1, "items": [1.0], "table": {"a": 1.0}, "settings": types.SimpleNamespace(factor=1.0)}
    attributes |= {"tensor": torch.tensor(1.0), "config": Config(a=1), "finish": torch.tanh}
    attributes |= {"flags": {"off": True}, "used": [0], "spare": [1, 2], "more": {}}
    return Function(forward, layers=nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)), **attributes)


def reorder(m):
    m.layers._modules["0"] = m.layers._modules.pop("0")


CHANGES = {
    "number": lambda m: setattr(m, "number", 3),
    "list item": lambda m: m.items.__setitem__(0, 2.0),
    "dict item": lambda m: m.table.update(a=0.5),
    "empty dict filled": lambda m: m.more.update({"a": 1}),
    "dict key": lambda m: m.flags.update(on=m.flags.pop("off")),
    "item moved between lists": lambda m: m.used.append(m.spare.pop(0)),
    "a name that diffusers' models ignore": lambda m: setattr(m, "lora_scale", 2.0),
    "attribute of a dict": lambda m: setattr(m.config, "late", 4),
    "nested object": lambda m: setattr(m.settings, "factor", -1.0),
    "all attributes at once": lambda m: setattr(m.layers, "__dict__", vars(nn.Sequential(nn.Tanh()))),
    "tensor attribute": lambda m: m.tensor.fill_(7),
    "function": lambda m: setattr(m, "finish", torch.sin),
    "partial": lambda m: setattr(m, "finish", functools.partial(torch.clamp, max=0.1)),
    "submodule": lambda m: m.layers.__setitem__(1, nn.GELU()),
    "one more submodule": lambda m: m.layers.append(nn.Sigmoid()),
    "order": reorder,
    "class": lambda m: setattr(m.layers[0], "__class__", Doubled),
    "a submodule's forward": lambda m: setattr(m.layers[1], "forward", lambda x: -x),
    "no bias": lambda m: setattr(m.layers[2], "bias", None),
    "weight through data": lambda m: m.layers[0].weight.data.mul_(2),
    "weight transposed in place": lambda m: setattr(m.layers[0].weight, "data", m.layers[0].weight.data.T),
    "tied weights": lambda m: setattr(m.layers[2], "weight", m.layers[0].weight),
    "hook": lambda m: m.layers[0].register_forward_hook(lambda *args: args[2] + 1),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen(device, change):
    (compiled, plain), x = pair(model(), device), torch.randn(3, 4, device=device)
    before = compiled(x)
    change(compiled)
    change(plain)
    assert not torch.allclose(plain(x), before)
    agree(compiled, plain, x)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen_where_dicts_have_no_versions(monkeypatch, change):
    monkeypatch.setattr(snapshot, "VERSIONED", ())
    test_a_change_is_seen("cpu", change)


def test_a_store_that_the_interpreter_has_specialized_is_seen():
    (compiled, plain), x = pair(model()), torch.randn(3, 4)
    for factor in [1.0] * 300 + [2.0, 3.0]:
        for module in (compiled, plain):
            module.settings.factor = factor
        agree(compiled, plain, x)


@pytest.mark.parametrize("value", [0.5, [0.5], {}, [{"down": [0.5]}], {"a"}, (torch.device("cpu"), torch.Size([1]))])
def test_setting_an_equal_value_at_each_step_costs_nothing(value):
    (compiled, _), x = pair(model()), torch.randn(3, 4)
    for _ in range(3):
        compiled.layers[0].setting = pickle.loads(pickle.dumps(value))
        compiled(x)
    assert compiled.graph_stats().rebinds == 1


def test_an_equal_list_in_place_of_another_is_watched_too():
    (compiled, plain), x = pair(model()), torch.randn(3, 4)
    compiled(x)
    compiled.items = [1.0]
    compiled(x)
    compiled.items[0] = plain.items[0] = 5.0
    agree(compiled, plain, x)


def test_the_order_and_kind_of_containers_in_a_call():
    def run(_, parts, **more):
        return torch.cat([*(parts.values() if isinstance(parts, dict) else parts), *more.values()]) * isinstance(
            parts, list | dict
        )

    (compiled, plain), a, b = pair(Function(run)), torch.ones(2), torch.zeros(2)
    for parts in ({"a": a, "b": b}, {"b": b, "a": a}, [a], (a,)):
        agree(compiled, plain, parts)
    agree(compiled, plain, [], a=a, b=b)
    agree(compiled, plain, [], b=b, a=a)


def test_the_plain_module_can_still_view_a_convolutions_output(device):
    plain = Function(lambda m, x: m.conv(x).view(len(x), -1), conv=nn.Conv2d(2, 4, 3)).to(device).requires_grad_(False)
    compiled = od.oneflow_compile(plain)
    x = torch.randn(2, 2, 5, 5, device=device)
    for _ in range(2):
        torch.testing.assert_close(compiled(x), plain(x), rtol=5e-3, atol=5e-3)  # cuDNN may use TF32
        plain.conv.weight.data.neg_()


class Subclass(diffusers.UNet2DConditionModel):
    pass


@pytest.mark.parametrize("wrapped", [False, True])
@torch.no_grad()
def test_lora_scale_reaches_a_subclassed_or_wrapped_unet(wrapped):
    unet = Subclass(**models.UNET).eval()
    unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))
    compiled, plain = pair(Function(lambda m, **call: m.unet(**call), unet=unet) if wrapped else unet)
    agree(compiled, plain, **step_arguments(unet, 1, 0, side=4) | {"cross_attention_kwargs": {"scale": 0.25}})
    assert len(captures(compiled)) == 1  # of the UNet, which a wrapper calls from Python
    assert (compiled.graph_stats().obstacle is not None) == wrapped


def test_a_graph_file_option_keeps_its_file_up_to_date(tmp_path):
    def run(activation):
        compiled, plain = pair(nn.Sequential(nn.Linear(4, 4), activation()), graph_file=tmp_path / "graphs" / "g")
        agree(compiled, plain, torch.randn(2, 4))
        return len(captures(compiled))

    assert [run(kind) for kind in (nn.ReLU, nn.ReLU, nn.Tanh, nn.Tanh, nn.ReLU)] == [1, 0, 1, 0, 0]


def test_a_closure_is_watched():
    scale = 1
    x = torch.ones(2)
    compiled = od.oneflow_compile(Function(lambda _, x: x * scale))
    compiled(x)
    scale = 2
    assert compiled(x).tolist() == [2, 2]


def test_a_float_that_has_changed_once_becomes_an_input(device):
    (compiled, plain), x = pair(model(), device), torch.randn(3, 4, device=device)
    for factor in (1.0, 0.9, 0.8, 0.7):
        compiled.settings.factor = plain.settings.factor = factor
        agree(compiled, plain, x)
    assert captures(compiled) == ["first call", "settings.factor changed from 1.0 to 0.9"]


def test_the_wrapper_is_the_module():
    plain = nn.Linear(4, 4).requires_grad_(False)
    x = torch.randn(2, 4)
    compiled = od.oneflow_compile(plain)
    assert isinstance(compiled, nn.Linear)
    assert compiled.state_dict().keys() == plain.state_dict().keys()
    assert od.oneflow_compile(compiled) is compiled.double().float() is compiled
    for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        agree(twin, plain, x)
        assert captures(twin) == ["first call"]
    assert captures(compiled) == []
    assert type(compiled)(4, 2)(x).shape == (2, 2)


def test_a_weight_cut_short_in_place():
    compiled = od.oneflow_compile(nn.Linear(4, 8, bias=False).requires_grad_(False))
    x = torch.randn(2, 4)
    whole = compiled(x)
    compiled.weight.data = compiled.weight.data[:3]
    torch.testing.assert_close(compiled(x), whole[:, :3])


def test_a_compiled_module_inside_another():
    inner = od.oneflow_compile(nn.Linear(4, 4).requires_grad_(False))
    x = torch.randn(2, 4)
    torch.testing.assert_close(od.oneflow_compile(nn.Sequential(inner, nn.ReLU()))(x), inner(x).relu())


def test_an_inner_module_compiled_twice_stays_right(device):
    (_, plain), x = pair(model(), device), torch.randn(3, 4, device=device)
    first = od.oneflow_compile(plain)
    second = od.oneflow_compile(plain)
    for compiled in (first, second, first):
        agree(compiled, plain, x)


def test_an_attribute_of_a_weight_is_followed():
    layer = nn.Linear(8, 8)
    compiled, plain = pair(Function(lambda self, x: self.layer(x) * getattr(self.layer.weight, "gain", 1), layer=layer))
    for gain in (2, 3):
        agree(compiled, plain, torch.ones(8))
        compiled.layer.weight.gain = plain.layer.weight.gain = gain
    agree(compiled, plain, torch.ones(8))
    assert compiled.graph_stats().obstacle is None


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_is_part_of_the_graph():
    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.utils.weight_norm(nn.Conv2d(8, 8, 3)), nn.SiLU()).requires_grad_(False)

    compiled, plain = od.oneflow_compile(network()), network()
    x = torch.randn(1, 8, 4, 4)
    agree(compiled, plain, x)
    for module in (compiled, plain):
        module[0].weight_g.mul_(2)
    agree(compiled, plain, x)
    assert compiled.graph_stats().obstacle is None
    assert len(captures(compiled)) == 1
