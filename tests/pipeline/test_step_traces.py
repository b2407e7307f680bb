"""A replayed step gives what the scheduler's own code would give now."""

import contextlib
import functools
import sys

import diffusers
import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler, UniPCMultistepScheduler
from torch.utils._python_dispatch import TorchDispatchMode

from onediff_sd.pipeline import step_traces
from onediff_sd.pipeline.host_scheduler import scheduler_members
from onediff_sd.pipeline.overriding import override
from tests.pipeline.simulated_gpu import OnDevice, SimulatedGpu

STEPS = 5


@pytest.fixture
def replays(monkeypatch):
    def replay(*args, real=step_traces.Trace.replay):
        done.append(args)
        return real(*args)

    done = []
    monkeypatch.setattr(step_traces.Trace, "replay", replay)
    return done


def ours(kind, **config):
    scheduler = kind(**config)
    override(scheduler, scheduler_members)
    return scheduler


def denoise(scheduler, latents, prepare=lambda scheduler: None, **options):
    torch.manual_seed(1)
    scheduler.set_timesteps(STEPS)
    prepare(scheduler)
    for timestep in scheduler.timesteps:
        latents = scheduler.step(latents.sin(), timestep, latents, **options).prev_sample
    return latents


def assert_as_plain(kind, config=None, batch=2, dtype=torch.float32, **options):
    latents = torch.randn(batch, 4, 8, 8, generator=torch.Generator().manual_seed(torch.seed())).to(dtype)
    scheduler = ours(kind, **config or {})
    with SimulatedGpu():
        actual = denoise(scheduler, OnDevice(latents), **options)
    expected = denoise(kind(**config or {}), latents, **options)
    torch.testing.assert_close(actual.host, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["DDIM", "DDPM", "DEISMultistep", "DPMSolverMultistep", "LCM", "UniPCMultistep"])
def test_another_scheduler_of_the_class_replays_every_step(name, replays):
    kind = getattr(diffusers, f"{name}Scheduler")
    assert_as_plain(kind)
    replays.clear()
    assert_as_plain(kind)
    assert len(replays) == STEPS


@pytest.mark.parametrize(
    "change",
    [
        {"config": {"prediction_type": "v_prediction"}},
        {"config": {"thresholding": True}, "batch": 3},
        {"dtype": torch.float64},
        {"eta": 0.5},
        {"prepare": lambda scheduler: scheduler.alphas_cumprod.data.mul_(0.9)},
        {"prepare": lambda scheduler: scheduler.register_to_config(clip_sample=False)},
        {"prepare": lambda scheduler: setattr(scheduler.config, "prediction_type", "v_prediction")},
    ],
    ids=["config", "batch", "dtype", "argument", "table", "registered", "assigned"],
)
def test_a_change_is_noticed(change):
    assert_as_plain(DDIMScheduler, {"thresholding": True})
    assert_as_plain(DDIMScheduler)
    for _ in range(2):
        assert_as_plain(DDIMScheduler, **change)


@pytest.mark.parametrize("where", ["class", "our class", "instance", "module", "subclass"])
def test_a_users_code_runs_for_every_step(where, monkeypatch):
    def counted(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            calls.append(args)
            return function(*args, **kwargs)

        return wrapper

    calls = []
    assert_as_plain(DDPMScheduler)
    scheduler = ours(DDPMScheduler)
    if where == "subclass":
        scheduler = ours(type("Own", (DDPMScheduler,), {"_get_variance": counted(DDPMScheduler._get_variance)}))
    else:
        module = sys.modules[DDPMScheduler.__module__]
        owner = {"class": DDPMScheduler, "our class": type(scheduler), "instance": scheduler, "module": module}[where]
        name = "randn_tensor" if owner is module else "_get_variance"
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))
    latents = OnDevice(torch.randn(1, 4, 8, 8))
    with SimulatedGpu():
        for _ in range(2):
            denoise(scheduler, latents)
    assert len(calls) == 2 * (STEPS - 1)  # the last step adds no noise


def test_a_dispatch_mode_neither_stays_in_a_trace_nor_is_passed_over_by_one():
    class HalfRoots(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            return result / 2 if op is torch.ops.aten.pow.Tensor_Scalar else result

    config = {"beta_end": 0.0123}  # which no other test has traced
    latents = torch.randn(2, 4, 8, 8)
    for mode in (HalfRoots, contextlib.nullcontext, HalfRoots):
        scheduler, plain = ours(DDIMScheduler, **config), DDIMScheduler(**config)
        with SimulatedGpu(), mode():
            assert torch.equal(denoise(scheduler, OnDevice(latents)).host, denoise(plain, latents))


def test_a_trace_holds_no_sample_and_shares_no_table(replays):
    def spoil(scheduler):
        for timestep in scheduler.timestep_list:
            timestep.zero_()
        scheduler.sigmas.zero_()

    for _ in range(2):
        scheduler = ours(UniPCMultistepScheduler)
        with SimulatedGpu():
            denoise(scheduler, OnDevice(torch.randn(2, 4, 8, 8)))
        assert scheduler.timestep_list[-1] == scheduler.timesteps[-1]
        spoil(scheduler)
    assert_as_plain(UniPCMultistepScheduler)
    leaves = torch.utils._pytree.tree_leaves([trace for trace, *_ in replays])
    assert {type(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)} == {torch.Tensor}


@pytest.mark.parametrize(
    "use",
    [lambda x: float(x.sum()), lambda x: x.tolist(), lambda x: torch.zeros(1).add_(x.sum()), lambda x: x.stride()],
    ids=["float", "tolist", "into a constant", "stride"],
)
def test_what_leaves_the_variables_spoils_a_trace(use):
    tracer = step_traces.Tracer(lambda func, args, kwargs: func(*args, **kwargs))
    sample = torch.ones(1, 1, 1)
    tracer.describe(sample)
    with tracer:
        use(sample)
    assert not tracer.is_complete
