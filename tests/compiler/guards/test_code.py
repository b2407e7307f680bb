"""A compiled module follows changes of code, in this process and from one to the next."""

import collections
import contextvars
import dataclasses
import functools
import importlib
import itertools
import logging
import os
import random
import sys
import textwrap
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onediff_sd as od
from onediff_sd.compiler import graph_file
from tests.compiler.common import Function, agree, captures, pair

SOURCE = """
    import functools, logging, types
    import numpy as np, torch, torch.nn.functional as F
    import helpers

    FACTOR, TABLE, ITEMS, SETTINGS, ARRAY = 2.0, {"a": 1.0}, [1.0], types.SimpleNamespace(gain=1.0), np.ones(2)
    CACHE, LOG, TOKEN = {}, logging.getLogger("model"), "a secret"

    def scaled_by(factor):
        def decorate(function):
            @functools.wraps(function)
            def wrapper(*args):
                return function(*args) * factor
            return wrapper
        return decorate

    @functools.cache
    def constant():
        return 1.5

    def width(key):
        if key not in CACHE:
            CACHE[key] = len(key)
        return CACHE[key]

    class Base(torch.nn.Linear):
        offset = 0.0

        @property
        def gain(self):
            return 1.0

        @scaled_by(1.0)
        def finish(self, x, shift=0.0):
            return helpers.act(x) + self.offset + shift

    class Net(Base):
        def forward(self, x):
            LOG.debug("running")
            y = F.silu(super().forward(x)) * FACTOR * TABLE["a"] * TABLE.get("b", 1) * ITEMS[-1] * SETTINGS.gain
            return self.finish(reversed(y)) * self.gain * constant() * float(ARRAY[0]) * width("x") * len(TOKEN)
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    """The Python module above. `model.edit` changes a file, and imports both anew as another process would."""
    files = {"model": textwrap.dedent(SOURCE), "helpers": "def act(x):\n    return x.tanh()\n"}
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edit(name="model", old="", new=""):
        assert old in files[name]
        files[name] = files[name].replace(old, new) if old else files[name]
        for file, text in files.items():
            (tmp_path / f"{file}.py").write_text(text)
            sys.modules.pop(file, None)
        importlib.invalidate_caches()
        module = importlib.import_module("model")
        module.edit = edit
        return module

    yield edit()
    for file in files:
        del sys.modules[file]


def compiled_net(model, device="cpu"):
    torch.manual_seed(0)
    net = model.Net(4, 4).to(device).requires_grad_(False)
    return od.oneflow_compile(net), net, torch.randn(3, 4, device=device)


def cell_of(function, name):
    return function.__closure__[function.__code__.co_freevars.index(name)]


PATCHES = {
    "a global": lambda m, patch: patch.setattr(m, "FACTOR", 3.0),
    "an item of a dict": lambda m, patch: patch.setitem(m.TABLE, "a", 2.0),
    "a new item of a dict": lambda m, patch: patch.setitem(m.TABLE, "b", 2.0),
    "a list": lambda m, patch: m.ITEMS.append(2.0),
    "an object's attribute": lambda m, patch: patch.setattr(m.SETTINGS, "gain", 2.0),
    "an array": lambda m, patch: m.ARRAY.fill(2),
    "a global that hides a builtin": lambda m, patch: patch.setattr(m, "len", lambda _: 3, raising=False),
    "a class attribute": lambda m, patch: patch.setattr(m.Base, "offset", 1.0),
    "an override": lambda m, patch: patch.setattr(m.Net, "offset", 1.0, raising=False),
    "a property": lambda m, patch: patch.setattr(m.Base, "gain", property(lambda _: 2.0)),
    "a method": lambda m, patch: patch.setattr(m.Base, "finish", lambda _, x: -x),
    "a decorator's cell": lambda m, patch: patch.setattr(cell_of(m.Base.finish, "factor"), "cell_contents", 2.0),
    "a default": lambda m, patch: patch.setattr(m.Base.finish.__wrapped__, "__defaults__", (1.0,)),
    "a cached function": lambda m, patch: patch.setattr(m, "constant", functools.cache(lambda: 4.0)),
    "another module's function": lambda m, patch: patch.setattr(m.helpers, "act", torch.sin),
    "a function's code": lambda m, patch: patch.setattr(m.helpers.act, "__code__", (lambda x: x.cos()).__code__),
    "a function of PyTorch": lambda m, patch: patch.setattr(F, "silu", F.relu),
    "a builtin of PyTorch": lambda m, patch: patch.setattr(F, "linear", lambda x, weight, bias: x),
    "a layer's forward": lambda m, patch: patch.setattr(nn.Linear, "forward", lambda _, x: x),
    "a tensor's method": lambda m, patch: patch.setattr(torch.Tensor, "__reversed__", lambda x: -x),
}


@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
def test_a_patch_is_seen_and_so_is_its_undoing(model, device, patch):
    compiled, plain, x = compiled_net(model, device)
    before = compiled(x)
    with pytest.MonkeyPatch.context() as patching:
        patch(model, patching)
        assert not torch.allclose(plain(x), before)
        agree(compiled, plain, x)
    agree(compiled, plain, x)
    assert len(captures(compiled)) == 2
    assert compiled.graph_stats().obstacle is None


@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
def test_a_patch_is_seen_by_a_loaded_graph(model, patch, tmp_path):
    compiled, _, x = compiled_net(model)
    compiled(x)
    compiled.save_graph(tmp_path / "graph")
    with pytest.MonkeyPatch.context() as patching:
        later = model.edit()
        patch(later, patching)
        compiled, plain, x = compiled_net(later)
        compiled.load_graph(tmp_path / "graph")
        agree(compiled, plain, x)


@pytest.mark.parametrize(
    ("edit", "rebuilt"),
    [
        (("helpers", "tanh", "relu"), True),
        (("model", "return 1.5", "return 2.5"), True),
        (("model", "@scaled_by(1.0)", "@scaled_by(2.0)"), True),
        (("model", "import helpers", "import helpers\n\n# A comment moves every line.\ndef unused(): pass"), False),
    ],
)
def test_a_graph_file_outlives_only_the_edits_that_change_nothing(model, tmp_path, caplog, edit, rebuilt):
    compiled, plain, x = compiled_net(model)
    plain(x)  # fills the caches
    compiled(x)
    compiled.save_graph(tmp_path / "graph")
    assert "secret" not in str(graph_file.read(tmp_path / "graph"))
    compiled, plain, x = compiled_net(model.edit(*edit))
    compiled.load_graph(tmp_path / "graph")
    agree(compiled, plain, x)
    assert len(captures(compiled)) == rebuilt
    assert ("will be rebuilt" in caplog.text) == rebuilt


@pytest.mark.parametrize("warm", [False, True])
def test_loggers_and_caches_cause_no_capture(model, warm, monkeypatch):
    compiled, plain, x = compiled_net(model)
    if warm:
        plain(x)
    for key in "abc":
        agree(compiled, plain, x)
        model.width(key)
        model.LOG.setLevel(logging.ERROR)
        model.FACTOR = float("2")
        monkeypatch.setattr(model, key, 1, raising=False)
    assert captures(compiled) == ["first call"]


def test_classes_and_functions_of_one_name_are_told_apart():
    def scaled(factor):
        class Scaled(nn.Module):
            def forward(self, x):
                return x * factor + 1

        return Scaled

    two = scaled(2.0)
    three = scaled(3.0)
    plain = nn.Sequential(two(), two(), three(), Function(torch.relu))
    x = torch.randn(5)
    compiled = od.oneflow_compile(plain)
    for function in (lambda _, x: x.sin(), lambda _, x: x.cos()):
        plain[3].function = function
        for kind in (two, three, scaled(4.0)):
            plain[1] = kind()
            agree(compiled, plain, x)


def test_a_function_among_the_arguments_has_its_globals_followed(model):
    compiled, plain = pair(Function(lambda _, x, width: x * width("abc")))
    for length in (len, lambda _: 7):
        model.CACHE.clear()
        model.len = length
        agree(compiled, plain, torch.ones(2), model.width)


CALLS = 0
SEEN = []
LAST = types.SimpleNamespace(total=np.float32(0))
TABLES = {}


def counting(_, x):
    global CALLS
    CALLS += 1
    return x * CALLS


def collecting(_, x):
    SEEN.append(x)
    return sum(SEEN)


QUEUE = collections.deque()


def queueing(_, x):
    QUEUE.append(x)
    return sum(QUEUE)


def summing(_, x):
    LAST.total += 1
    return x * LAST.total


def tabulating(_, x):
    if x.dtype not in TABLES:
        TABLES[x.dtype] = torch.zeros(2)
    TABLES[x.dtype] += 1
    return x * TABLES[x.dtype]


def closing_over():
    calls = 0

    def count(_, x):
        nonlocal calls
        calls += 1
        return x * calls

    return count


COUNT = closing_over()


@pytest.mark.parametrize(
    "function", [counting, collecting, queueing, summing, tabulating, closing_over(), lambda m, x: COUNT(m, x)]
)
def test_state_outside_the_module_advances_once_a_call(function):
    compiled = od.oneflow_compile(Function(function))
    assert [compiled(torch.ones(2))[0].item() for _ in range(4)] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "alias", [lambda weight: weight.data, lambda weight: torch.from_numpy(weight.detach().numpy())]
)
def test_a_write_through_an_alias_reaches_a_copied_weight(alias):
    plain = nn.Conv2d(2, 4, 3).requires_grad_(False)
    x = torch.randn(2, 2, 5, 5)
    held = alias(plain.weight)
    compiled = od.oneflow_compile(plain)
    for _ in range(3):
        agree(compiled, plain, x)
        held.mul_(-2)


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


SLOTTED = Slotted()
COUNTER = None
LOCAL = threading.local()
GAINS = types.SimpleNamespace(gain_1=1.0, inner=types.SimpleNamespace())
RECENT = collections.deque([1.0])
VARIABLE = contextvars.ContextVar("gain", default=1.0)


def amplified(x):
    return x * getattr(amplified, "gain", 1.0)


@pytest.mark.parametrize(
    ("function", "change"),
    [
        (lambda _, x: x * SLOTTED.gain, lambda: setattr(SLOTTED, "gain", SLOTTED.gain + 1)),
        (lambda _, x: x * getattr(LOCAL, "gain", 1.0), lambda: setattr(LOCAL, "gain", random.random())),
        (lambda _, x: x * VARIABLE.get(), lambda: VARIABLE.set(VARIABLE.get() + 1)),
        (lambda _, x: x * RECENT[-1], lambda: RECENT.append(RECENT[-1] + 1)),
        (lambda _, x: amplified(x), lambda: setattr(amplified, "gain", random.random())),
        (lambda _, x: x * getattr(GAINS, f"gain_{x.ndim}"), lambda: setattr(GAINS, "gain_1", random.random())),
        (lambda _, x: x * vars(GAINS.inner).get(f"gain_{x.ndim}", 1), lambda: setattr(GAINS.inner, "gain_1", 2)),
    ],
    ids=["slot", "thread's value", "context's value", "deque", "function's attribute", "computed name", "vars"],
)
def test_data_that_lies_in_no_ordinary_object_is_followed(function, change):
    compiled, plain = pair(Function(function))
    agree(compiled, plain, torch.ones(2))
    change()
    agree(compiled, plain, torch.ones(2))
    agree(compiled, plain, torch.ones(2))
    assert len(captures(compiled)) == 2


def test_an_attribute_that_is_never_named_causes_no_capture(monkeypatch):
    compiled, _ = pair(Function(lambda _, x: x * getattr(GAINS, "absent", x.ndim + 1)))
    compiled(torch.ones(2))
    monkeypatch.setattr(GAINS, "gain_1", 7)
    compiled(torch.ones(2))
    assert len(captures(compiled)) == 1


def test_an_iterator_from_outside_gives_each_call_its_next_item():
    counter = itertools.count(1)
    compiled, _ = pair(Function(lambda _, x: x * next(counter)))
    assert [compiled(torch.ones(())).item() for _ in range(4)] == [1, 2, 3, 4]


def test_a_global_iterator_gives_each_call_its_next_item(monkeypatch):
    monkeypatch.setitem(globals(), "COUNTER", itertools.count(1))
    compiled, _ = pair(Function(lambda _, x: x * next(COUNTER)))
    assert [compiled(torch.ones(())).item() for _ in range(4)] == [1, 2, 3, 4]


def test_an_iterator_of_the_call_itself_is_no_obstacle():
    def forward(_, x):
        gains = iter([2, 3])
        return sum(x * next(gains) for _ in range(2))

    compiled, plain = pair(Function(forward))
    agree(compiled, plain, torch.ones(2))
    assert compiled.graph_stats().obstacle is None


def test_a_variable_of_the_environment_is_followed(monkeypatch):
    compiled, plain = pair(Function(lambda _, x: x * float(os.environ.get("TEST_GAIN", "1"))))
    agree(compiled, plain, torch.ones(2))
    monkeypatch.setenv("TEST_GAIN", "2")
    agree(compiled, plain, torch.ones(2))


def test_results_keep_their_own_class_among_those_of_one_name():
    def make():
        result = dataclasses.make_dataclass("Result", ["sample"])
        return od.oneflow_compile(Function(lambda _, x: result(x + 1))), result

    models = [make(), make()]
    for compiled, result in 2 * models:
        assert type(compiled(torch.ones(2))) is result


@pytest.mark.parametrize("generator", [random, np.random])
def test_pythons_random_generators_are_sampled_once_a_call(generator):
    compiled = od.oneflow_compile(Function(lambda _, x: x * generator.random()))
    generator.seed(0)
    expected = [generator.random() for _ in range(3)]
    generator.seed(0)
    assert [compiled(torch.ones(1)).item() for _ in range(3)] == pytest.approx(expected)
