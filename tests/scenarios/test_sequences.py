"""Random sequences of changes to a compiled and a plain UNet, compared after each."""

import copy
import random
import sys
import traceback
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from tests import models
from tests.scenarios.test_checkpoints import WRITES
from tests.scenarios.twins import Twins, step

TARGETS = st.sampled_from([("to_q", "to_k", "to_v"), ("attn1.to_v", "conv1"), ("conv2", "proj_in", "to_out.0")])
STRENGTHS = st.sampled_from([1.0, 0.5, -0.5])
SIDES = st.integers(8, 13)
PATCHES = [
    (torch.nn.SiLU, "forward", lambda _, x: F.gelu(x)),
    (F, "silu", lambda x, inplace=False: x * torch.sigmoid(2 * x)),
]
# With their shares.
CHANGES = {
    "load_adapter": 3,
    "mix_adapters": 2,
    "switch_adapters": 2,
    "call_otherwise": 2,
    "remove_the_hook": 9,
} | dict.fromkeys(
    [
        "fuse",
        "unfuse",
        "unload_adapters",
        "switch_checkpoint",
        "enable_freeu",
        "add_a_hook",
        "patch_code",
        "move_away_and_back",
    ],
    1,
)


class Changes(RuleBasedStateMachine):
    def __init__(self, device, bits, path, made):
        super().__init__()
        self.random = random.Random(bits + made.total())
        self.made = made  # how often each change was, in all sequences
        self.twins = Twins(device, bits).compile()
        self.path = path  # carries graphs from one sequence to the next
        if path.exists():
            self.twins.tested.unet.load_graph(path, run_warmup=False)
        self.patches = pytest.MonkeyPatch()
        self.original = models.unet().to(device, self.twins.dtype)
        self.adapters = []
        self.hooks = []
        self.call = {}
        self.fused = self.disabled = self.freeu = self.patched = self.captures = False

    def teardown(self):
        self.patches.undo()
        if sys.exc_info()[1]:
            traceback.print_exc()  # Hypothesis cannot replay a sequence, and would report only that
        self.twins.tested.unet.save_graph(self.path)

    @invariant()
    def they_match(self):
        self.twins.check(step, captures=self.captures, slow="forward hook" if self.hooks else None, **self.call)
        self.captures *= bool(self.hooks)  # one that is due comes on the first compiled call

    @rule(data=st.data())
    def change(self, data):
        """One of the rarest so far: left to itself, Hypothesis repeats a few rules and never reaches others."""
        separate = self.adapters and not self.fused
        possible = {
            "load_adapter": not self.fused,
            "mix_adapters": separate,
            "switch_adapters": separate,
            # The plain model unfuses a disabled adapter in mid-call, at that call's scale, which corrupts its weights.
            "fuse": separate and not self.disabled,
            "unfuse": self.fused,
            "unload_adapters": self.adapters,
            "enable_freeu": not self.freeu,
            "add_a_hook": not self.hooks,
            "remove_the_hook": self.hooks,
        }
        names = [name for name in CHANGES if possible.get(name, True)]
        fewest = min(self.made[name] / CHANGES[name] for name in names)
        name = self.random.choice([name for name in names if self.made[name] / CHANGES[name] == fewest])
        self.made[name] += 1
        getattr(self, name)(data.draw)

    def load_adapter(self, draw):
        self.adapters.append(name := f"adapter{len(self.adapters)}")
        weights = models.lora(self.original, draw(TARGETS), draw(st.sampled_from([2, 8])), seed=len(self.adapters))
        self.twins.change(lambda pipe: pipe.load_lora_weights(copy.deepcopy(weights), adapter_name=name))

    def mix_adapters(self, draw):
        mix = draw(st.dictionaries(st.sampled_from(self.adapters), STRENGTHS, min_size=1))
        self.twins.change(lambda pipe: pipe.set_adapters(list(mix), list(mix.values())))

    def switch_adapters(self, _):
        self.twins.change(lambda pipe: pipe.enable_lora() if self.disabled else pipe.disable_lora())
        self.disabled = not self.disabled

    def fuse(self, _):
        self.twins.change(lambda pipe: pipe.fuse_lora())
        self.fused = True

    def unfuse(self, _):
        self.twins.change(lambda pipe: pipe.unfuse_lora())
        self.fused = False

    def unload_adapters(self, _):
        self.twins.change(lambda pipe: pipe.unload_lora_weights())
        self.adapters = []
        self.fused = False
        self.disabled = False

    def switch_checkpoint(self, draw):
        write = WRITES[draw(st.sampled_from(list(WRITES)))]
        tuned = models.fine_tuned(self.original, self.made.total())
        now = self.twins.plain.unet.state_dict()
        state = {name: tuned.get(name.replace(".base_layer", ""), value) for name, value in now.items()}
        self.twins.change(lambda pipe: write(pipe.unet, copy.deepcopy(state)))

    def call_otherwise(self, draw):
        was_single = self.is_single()
        self.call = {
            "shape": draw(st.tuples(st.integers(1, 3), SIDES, SIDES)),
            "tokens": draw(st.sampled_from([77, 154])),
            "mode": draw(st.sampled_from([torch.no_grad, torch.inference_mode])),
            "cross_attention_kwargs": {"scale": draw(STRENGTHS)},
        }
        self.captures |= self.freeu  # whose filter takes another path for a power of two
        self.captures |= self.patched and self.is_single() != was_single  # a patch may test for one sample

    def is_single(self):
        return "shape" in self.call and self.call["shape"][0] == 1

    def enable_freeu(self, _):
        self.twins.change(lambda pipe: pipe.enable_freeu(s1=0.9, s2=0.2, b1=1.2, b2=1.4))
        self.freeu = self.captures = True

    def patch_code(self, draw):
        self.patches.undo()
        self.patches.setattr(*draw(st.sampled_from(PATCHES)))
        self.patched = self.captures = True

    def add_a_hook(self, _):
        blocks = [pipe.unet.mid_block for pipe in (self.twins.tested, self.twins.plain)]
        self.hooks = [block.register_forward_hook(lambda block, args, output: output / 2) for block in blocks]

    def remove_the_hook(self, _):
        while self.hooks:
            self.hooks.pop().remove()

    def move_away_and_back(self, _):
        self.twins.tested.unet.to("cpu", torch.float64).to(self.twins.device, self.twins.dtype)


def test_any_sequence_of_changes(device, bits, tmp_path):
    made = Counter()
    short = settings(
        max_examples=3,
        stateful_step_count=14,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(bits)(lambda: Changes(device, bits, tmp_path / "unet", made)), settings=short)
    assert set(+made) == set(CHANGES)
