import pytest
import torch

import onediff_sd as od
from onediff_sd.backends.cuda_graphs import end_prelude
from onediff_sd.bench.architectures import step_arguments
from onediff_sd.compiler.passes.hoist import hoist
from onediff_sd.compiler.steady import one_image, prelude_token
from onediff_sd.ir.rewrite import names_of
from onediff_sd.pipeline.hints import STEADY_ARGUMENTS
from tests import models
from tests.compiler.common import graph_of


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def controlnet_arguments(device="cpu"):
    arguments = step_arguments(models.unet().to(device), 2, seed=0)
    side = 8 * arguments["sample"].shape[-1]
    return arguments | {"controlnet_cond": torch.rand(2, 3, side, side, device=device)}


def prelude_of(module, arguments):
    """The inputs and the weights that it reads."""
    compiled = od.oneflow_compile(module)
    compiled(**arguments)
    graph = graph_of(compiled)
    inputs = hoist(graph, STEADY_ARGUMENTS)
    nodes = [node for node in graph.nodes if node.op != "placeholder"]
    (end,) = graph.find_nodes(op="call_function", target=end_prelude)
    prelude = nodes[: nodes.index(end)]
    read_later = {x for node in nodes[nodes.index(end) + 1 :] for x in node.all_input_nodes}
    assert read_later & set(prelude) == set(end.args[0])
    return set(inputs), {name for node in prelude for x in node.all_input_nodes for name in names_of(x)}


def test_a_unets_prelude_is_what_reads_only_the_prompt():
    unet = models.unet(**models.XL)
    inputs, weights = prelude_of(unet, step_arguments(unet, 2, seed=0))
    assert inputs == {"encoder_hidden_states", "added_cond_kwargs.text_embeds", "added_cond_kwargs.time_ids"}
    projections = {name for name, _ in unet.named_parameters() if "attn2.to_k" in name or "attn2.to_v" in name}
    assert {name for name in weights if not name.startswith("add_embedding")} == projections


def test_a_controlnets_prelude_embeds_its_image():
    inputs, weights = prelude_of(models.controlnet(), controlnet_arguments())
    assert inputs == {"encoder_hidden_states", "controlnet_cond"}
    assert "controlnet_cond_embedding.conv_in.weight" in weights


class Layers(torch.nn.Module):
    def __init__(self, between):
        super().__init__()
        self.between = between
        self.first = torch.nn.Linear(8, 8)
        self.second = torch.nn.Linear(8, 8)

    def forward(self, sample, encoder_hidden_states):
        return self.second(self.between(self.first(encoder_hidden_states).tanh(), sample))


@pytest.mark.parametrize(
    "between",
    [lambda y, sample: y * sample, lambda y, sample: y.mul_(sample), lambda y, _: y * torch.rand_like(y)],
    ids=["another input", "a write", "noise"],
)
def test_a_prelude_ends_at_what_changes_from_step_to_step(between):
    arguments = {"sample": torch.randn(2, 8), "encoder_hidden_states": torch.randn(2, 8)}
    assert prelude_of(Layers(between), arguments) == ({"encoder_hidden_states"}, {"first.weight", "first.bias"})


def test_a_token_lasts_only_while_nothing_can_have_changed():
    module = torch.nn.Identity()
    x = torch.ones(2)

    def token(tensors, weights):
        with prelude_token(module, module, tensors, lambda: weights) as found:
            return found

    assert token([x], 0) is None
    with one_image():
        tokens = [token([x], 0)]
        assert token([x], 0) is tokens[0]
        tokens += [
            token([x], 1),
            token([x.add_(1)], 1),
            token([x.detach()], 1),
        ]
        with torch.inference_mode():
            assert token([torch.ones(2)], 1) is None
        with module.register_forward_pre_hook(lambda *_: None):
            assert token([x], 1) is None
    with one_image():
        tokens.append(token([x], 1))
    assert len(set(tokens)) == 5


@pytest.mark.gpu
def test_a_prelude_runs_once_and_is_never_stale(monkeypatch):
    net = models.controlnet().cuda()
    compiled = od.oneflow_compile(net)
    anew = od.oneflow_compile(net, options=od.OneflowCompileOptions(use_graph=False))
    large = controlnet_arguments("cuda")
    small = {name: x[:1] if getattr(x, "ndim", 0) else x for name, x in large.items()}
    replays = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))

    def graphs_replayed(arguments):
        replays.clear()
        arguments = arguments | {"sample": torch.randn_like(arguments["sample"])}
        assert torch.equal(compiled(**arguments)[1], anew(**arguments)[1])
        return len(replays)

    assert [graphs_replayed(large) for _ in range(2)] == [2, 2]
    with one_image():
        assert [graphs_replayed(large) for _ in range(3)] == [2, 1, 1]
        for changed in (
            large["controlnet_cond"],
            large["encoder_hidden_states"],
            net.controlnet_cond_embedding.conv_in.bias,
        ):
            changed.add_(0.5)
            assert graphs_replayed(large) >= 2
            assert graphs_replayed(large) == 1
        assert [graphs_replayed(arguments) for arguments in (small, large, small, small)] == [2, 2, 2, 1]


@pytest.mark.gpu
def test_a_callback_may_write_to_the_prompt_through_an_alias():
    def weaken(pipe, index, timestep, tensors):
        tensors["prompt_embeds"].data.mul_(0.5)
        return {}

    def latents(use_graph):
        pipe = models.sd_pipeline().to("cuda")
        od.compile_pipe(pipe, options=od.OneflowCompileOptions(use_graph=use_graph))
        callback = {"callback_on_step_end": weaken, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
        generator = torch.Generator().manual_seed(0)
        return pipe("a star", num_inference_steps=3, output_type="latent", generator=generator, **callback).images

    assert torch.equal(latents(True), latents(False))
