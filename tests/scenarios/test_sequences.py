"""Random sequences of changes to a compiled and a plain UNet, compared after each."""

import copy

import torch
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from tests import models
from tests.scenarios.test_checkpoints import WRITES
from tests.scenarios.twins import Twins, step

TARGETS = st.sampled_from([("to_q", "to_k", "to_v"), ("attn1.to_v", "conv1"), ("conv2", "proj_in", "to_out.0")])
STRENGTHS = st.sampled_from([1.0, 0.5, -0.5])
SIDES = st.integers(8, 13)


class Changes(RuleBasedStateMachine):
    def __init__(self, device, bits, path):
        super().__init__()
        self.twins = Twins(device, bits).compile()
        self.path = path  # carries graphs from one sequence to the next
        if path.exists():
            self.twins.tested.unet.load_graph(path, run_warmup=False)
        self.original = models.unet().to(device, self.twins.dtype)
        self.adapters, self.hooks, self.call = [], [], {}
        self.fused = self.disabled = self.freeu = False

    def teardown(self):
        self.twins.tested.unet.save_graph(self.path)

    @invariant()
    def they_match(self):
        self.twins.check(step, captures=int(self.freeu), slow="forward hook" if self.hooks else None, **self.call)

    @precondition(lambda self: not self.fused)
    @rule(layers=TARGETS, rank=st.sampled_from([2, 8]))
    def load_adapter(self, layers, rank):
        self.adapters.append(name := f"adapter{len(self.adapters)}")
        weights = models.lora(self.original, layers, rank, seed=len(self.adapters))
        self.twins.change(lambda pipe: pipe.load_lora_weights(copy.deepcopy(weights), adapter_name=name))

    @precondition(lambda self: self.adapters and not self.fused)
    @rule(data=st.data())
    def mix_adapters(self, data):
        mix = data.draw(st.dictionaries(st.sampled_from(self.adapters), STRENGTHS, min_size=1))
        self.twins.change(lambda pipe: pipe.set_adapters(list(mix), list(mix.values())))

    @precondition(lambda self: self.adapters and not self.fused)
    @rule(on=st.booleans())
    def switch_adapters(self, on):
        self.twins.change(lambda pipe: pipe.enable_lora() if on else pipe.disable_lora())
        self.disabled = not on

    # The plain model unfuses a disabled adapter in mid-call, at that call's scale, which corrupts its weights.
    @precondition(lambda self: self.adapters and not self.disabled)
    @rule()
    def fuse_or_unfuse(self):
        self.twins.change(lambda pipe: pipe.unfuse_lora() if self.fused else pipe.fuse_lora())
        self.fused = not self.fused

    @precondition(lambda self: self.adapters)
    @rule()
    def unload_adapters(self):
        self.twins.change(lambda pipe: pipe.unload_lora_weights())
        self.adapters, self.fused, self.disabled = [], False, False

    @rule(way=st.sampled_from(list(WRITES)), number=st.integers(0, 9))
    def switch_checkpoint(self, way, number):
        tuned = models.fine_tuned(self.original, number)
        now = self.twins.plain.unet.state_dict()
        state = {name: tuned.get(name.replace(".base_layer", ""), value) for name, value in now.items()}
        self.twins.change(lambda pipe: WRITES[way](pipe.unet, copy.deepcopy(state)))

    @rule(
        shape=st.tuples(st.integers(1, 3), SIDES, SIDES),
        tokens=st.sampled_from([77, 154]),
        mode=st.sampled_from([torch.no_grad, torch.inference_mode]),
        scale=STRENGTHS,
    )
    def call_otherwise(self, shape, tokens, mode, scale):
        self.call = {"shape": shape, "tokens": tokens, "mode": mode, "cross_attention_kwargs": {"scale": scale}}

    @precondition(lambda self: not self.freeu)
    @rule()
    def enable_freeu(self):
        self.twins.change(lambda pipe: pipe.enable_freeu(s1=0.9, s2=0.2, b1=1.2, b2=1.4))
        self.freeu = True

    @rule()
    def add_or_remove_a_hook(self):
        blocks = [] if self.hooks else [pipe.unet.mid_block for pipe in (self.twins.tested, self.twins.plain)]
        for handle in self.hooks:
            handle.remove()
        self.hooks = [block.register_forward_hook(lambda block, args, output: output / 2) for block in blocks]

    @rule()
    def move_away_and_back(self):
        self.twins.tested.unet.to("cpu", torch.float64).to(self.twins.device, self.twins.dtype)


def test_any_sequence_of_changes(device, bits, tmp_path):
    short = settings(
        max_examples=3,
        stateful_step_count=10,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(bits)(lambda: Changes(device, bits, tmp_path / "unet")), settings=short)
