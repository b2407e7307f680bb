"""Workflows in a real ComfyUI, each against the same workflow without our nodes."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from onediff_sd.compiler.step_forecast import POLICY
from onediff_sd.compiler.step_schedule import full_steps
from tests.comfyui.real.server import NODE_FOLDER, Node, prepare_folder, serving, wait_for

ROUNDING = 1e-3  # in float32, over two guided steps
ONE_STEP_AT_8_BITS = 0.06
WHOLE_IMAGE = {"strength": 1.0, "set_cond_area": "default"}
LORA_LAYERS = {  # each with its weight's shape
    "input_blocks.1.1.transformer_blocks.0.attn1.to_q": (64, 64),
    "output_blocks.3.1.transformer_blocks.0.ff.net.2": (64, 256),
    "output_blocks.3.0.out_layers.3": (64, 64, 3, 3),
    "out.2": (4, 64, 3, 3),
    "single_blocks.1.linear1": (896, 128),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    base = tmp_path_factory.mktemp("comfyui")
    prepare_folder(base)
    generator = torch.Generator().manual_seed(0)
    lora = {}
    for name, (outputs, inputs, *taps) in LORA_LAYERS.items():
        down = torch.randn(4, inputs, *taps, generator=generator)
        up = torch.randn(outputs, 4, *[1 for _ in taps], generator=generator)
        lora[f"diffusion_model.{name}.lora_down.weight"] = down / down[0].numel() ** 0.5
        lora[f"diffusion_model.{name}.lora_up.weight"] = up / 2
    save_file(lora, base / "models" / "loras" / "ink.safetensors")
    return base


@pytest.fixture(scope="module")
def server(base):
    with serving(base) as server:
        yield server


def model(family="sd15", storage="float32"):
    return Node("miniature_model", family=family, storage=storage)


def ours(model, bits=16, cache_interval=1):
    return Node("OneDiffSDModel", model=model, bits=str(bits), cache_interval=cache_interval)


def lora(model, strength=1.0):
    return Node("LoraLoaderModelOnly", model=model, lora_name="ink.safetensors", strength_model=strength)


def sampler(server, model, size=(64, 64, 1), tokens=77, control=False, hooks=None, start=None, **settings):
    width, height, batch = size
    positive = Node("random_prompt", seed=1, tokens=tokens)
    negative = Node("random_prompt", seed=2, tokens=tokens)
    if hooks:
        positive = Node("ConditioningSetProperties", cond_NEW=positive, hooks=hooks, **WHOLE_IMAGE)
    if control:
        both = Node(
            "ControlNetApplyAdvanced",
            positive=positive,
            negative=negative,
            control_net=Node("miniature_controlnet"),
            image=Node("EmptyImage", width=64, height=64, batch_size=1, color=0x3080C0),
            strength=1.0,
            start_percent=0.0,
            end_percent=1.0,
        )
        positive = (both, 0)
        negative = (both, 1)
    defaults = {"seed": 0, "steps": 2, "cfg": 4.0, "sampler_name": "euler", "scheduler": "normal", "denoise": 1.0}
    return Node(
        "KSampler",
        model=Node("record_predictions", model=model, run=next(server.runs)),
        positive=positive,
        negative=negative,
        latent_image=start or Node("EmptyLatentImage", width=width, height=height, batch_size=batch),
        **defaults | settings,
    )


def sample(server, model, **settings):
    return server.report(latent=sampler(server, model, **settings), model=model)


def error(actual, expected, key="values"):
    actual = torch.tensor(actual[key])
    expected = torch.tensor(expected[key])
    return ((actual - expected).norm() / expected.norm()).item()


def test_one_capture_serves_all_sizes_prompts_and_samplers(server):
    cases = [
        {},
        {"size": (128, 80, 3), "tokens": 154},
        {"size": (72, 88, 1), "sampler_name": "dpmpp_2m_sde", "scheduler": "karras", "steps": 3},
        {"cfg": 1.0, "sampler_name": "heun"},
    ]
    for case in cases:
        fast = sample(server, ours(model()), **case)
        assert error(fast, sample(server, model(), **case)) < ROUNDING
        assert (fast["captures"], fast["obstacle"]) == (["first call"], None)


def test_a_lora_before_or_after_costs_no_capture(server):
    before = sample(server, ours(model()))
    expected = sample(server, lora(model()))
    assert error(expected, before) > 0.1
    for patched in (lora(ours(model())), ours(lora(model()))):
        fast = sample(server, patched)
        assert error(fast, expected) < ROUNDING
        assert fast["captures"] == before["captures"]
    assert sample(server, ours(model()))["values"] == before["values"]


def test_controlnet(server):
    expected = sample(server, model(), control=True)
    fast = sample(server, ours(model()), control=True)
    assert error(expected, sample(server, model())) > 0.05
    assert error(fast, expected) < ROUNDING
    assert fast["obstacle"] is None


PATCHES = {
    "FreeU_V2": {"b1": 1.3, "b2": 1.4, "s1": 0.9, "s2": 0.2},
    "PerturbedAttentionGuidance": {"scale": 3.0},
    "PatchModelAddDownscale": {
        "block_number": 1,
        "downscale_factor": 2.0,
        "start_percent": 0.0,
        "end_percent": 0.35,
        "downscale_after_skip": True,
        "downscale_method": "bicubic",
        "upscale_method": "bicubic",
    },
    "SelfAttentionGuidance": {"scale": 2.0, "blur_sigma": 2.0},
}


@pytest.mark.parametrize("patch", PATCHES)
def test_a_model_patch_before_or_after(server, patch):
    def patched(model):
        return Node(patch, model=model, **PATCHES[patch])

    size = (128, 128, 1)
    expected = sample(server, patched(model()), size=size)
    assert error(expected, sample(server, model(), size=size)) > 10 * ROUNDING
    assert error(sample(server, patched(ours(model())), size=size), expected) < ROUNDING
    fast = sample(server, ours(patched(model())), size=size)
    assert error(fast, expected) < ROUNDING
    assert (fast["obstacle"] is None) == (patch in ("FreeU_V2", "PerturbedAttentionGuidance"))


def test_a_wrapper_that_is_added_later_still_runs(server):
    def cached(model):
        return Node("EasyCache", model=model, reuse_threshold=3.0, start_percent=0.0, end_percent=1.0, verbose=False)

    expected = sample(server, cached(model()), steps=6)
    assert error(expected, sample(server, model(), steps=6)) > 10 * ROUNDING
    fast = sample(server, cached(ours(model())), steps=6)
    assert error(fast, expected) < ROUNDING
    assert fast["obstacle"] is None


@pytest.mark.parametrize("family", ["sdxl", "flux"])
def test_other_families_at_16_bits(server, family):
    for size in ((64, 64, 1), (96, 128, 2), (176, 80, 1)):
        fast = sample(server, ours(model(family)), size=size)
        assert error(fast, sample(server, model(family), size=size)) < ROUNDING
        assert (fast["captures"], fast["obstacle"]) == (["first call"], None)


@pytest.mark.parametrize("family", ["sd15", "sdxl", "flux"])
def test_8_bits_with_and_without_a_lora(server, family):
    plain = model(family)
    expected = sample(server, plain, steps=1)
    first = sample(server, ours(plain, 8), steps=1)
    assert first["int8"] > 0
    assert first["obstacle"] is None
    assert first["loaded"] == first["size"] < 0.75 * expected["size"]
    assert 0 < error(first, expected, "prediction") < ONE_STEP_AT_8_BITS

    with_lora = sample(server, lora(plain), steps=1)
    assert error(with_lora, expected, "prediction") > 2 * ONE_STEP_AT_8_BITS
    before = sample(server, ours(lora(plain), 8), steps=1)
    after = sample(server, lora(ours(plain, 8)), steps=1)
    assert error(after, with_lora, "prediction") < ONE_STEP_AT_8_BITS
    assert after["values"] == before["values"]
    assert after["captures"] == first["captures"]
    print(family, "errors:", error(first, expected, "prediction"), error(after, with_lora, "prediction"))

    assert sample(server, ours(plain, 8), steps=1)["values"] == first["values"]
    assert sample(server, plain, steps=1)["values"] == expected["values"]  # the other branch is as it was


@pytest.mark.parametrize(("bits", "limit"), [(16, ROUNDING), (8, ONE_STEP_AT_8_BITS)])
def test_a_lora_for_one_prompt_is_written_in_place_and_taken_out_again(server, bits, limit):
    hooks = Node("CreateHookLoraModelOnly", lora_name="ink.safetensors", strength_model=1.0)
    settings = {"steps": 1, "cfg": 1.0}
    plain = sample(server, model(), **settings)
    before = sample(server, ours(model(), bits), **settings)
    hooked = sample(server, ours(model(), bits), hooks=hooks, **settings)
    assert sample(server, ours(model(), bits), **settings)["values"] == before["values"]
    assert sample(server, model(), **settings)["values"] == plain["values"]
    expected = sample(server, model(), hooks=hooks, **settings)
    assert error(expected, plain, "prediction") > 2 * ONE_STEP_AT_8_BITS
    assert error(hooked, expected, "prediction") < limit


def test_a_node_that_edits_the_loaded_model_is_followed(server):
    def padded(mode):
        return Node("set_padding", model=model("sdxl"), mode=mode)

    circular = sample(server, ours(padded("circular")))
    expected = sample(server, padded("circular"))
    assert error(circular, expected) < ROUNDING
    zeros = sample(server, ours(padded("zeros")))
    assert error(zeros, expected) > 10 * ROUNDING
    assert error(zeros, sample(server, model("sdxl"))) < ROUNDING


def test_a_later_nodes_edit_does_not_outlive_that_node(server):
    plain = model(storage="float16")  # which no other test has edited
    expected = sample(server, plain)
    circular = sample(server, Node("set_padding", model=ours(plain), mode="circular"))
    assert error(circular, expected) > 10 * ROUNDING
    assert error(sample(server, ours(Node("set_padding", model=plain, mode="zeros"))), expected) < ROUNDING


def test_a_layer_that_a_later_node_puts_in_keeps_its_own_weights(server):
    def replaced(model):
        path = "diffusion_model.output_blocks.3.1.transformer_blocks.0.ff.net.2"
        return Node("replace_linear", model=model, path=path)

    plain = replaced(model())
    fast = replaced(ours(model(), 8))
    sample(server, ours(model(), 8), steps=1)  # so the first of them finds the weights loaded
    for patched in (lambda model: model, lora, lambda model: model):
        expected = sample(server, patched(plain), steps=1)
        assert error(sample(server, patched(fast), steps=1), expected, "prediction") < ONE_STEP_AT_8_BITS


def test_8_bits_from_fp8_storage(server):
    plain = model("flux", "float8_e4m3fn")
    fast = sample(server, ours(plain, 8), steps=1)
    assert fast["int8"] > 0
    assert error(fast, sample(server, plain, steps=1), "prediction") < ONE_STEP_AT_8_BITS


def test_8_bits_in_parts(server):
    def shrunk(model):
        return Node("PatchModelAddDownscale", model=model, **PATCHES["PatchModelAddDownscale"])

    fast = sample(server, shrunk(ours(model(), 8)), steps=1)
    assert error(fast, sample(server, shrunk(model()), steps=1), "prediction") < ONE_STEP_AT_8_BITS


def test_with_little_memory(server):
    fast = lora(ours(model(), 8))
    first = sample(server, fast)
    just_enough = sample(server, Node("short_of_memory", model=fast, free=first["size"] + 1))
    assert just_enough["values"] == first["values"]
    too_little = sample(server, Node("short_of_memory", model=fast, free=first["size"] // 2))
    assert too_little["int8"] == 0
    assert error(too_little, sample(server, lora(model()))) < ROUNDING
    again = sample(server, fast)
    assert (again["values"], again["captures"]) == (first["values"], first["captures"])


def test_step_cache(server):
    settings = {"steps": 12, "cfg": 2.0}
    full = sample(server, ours(model()), **settings)
    cached = sample(server, ours(model(), cache_interval=2), **settings)
    assert ROUNDING < error(cached, full) < 0.3
    assert sample(server, ours(model(), cache_interval=2), **settings)["values"] == cached["values"]
    assert sample(server, ours(model()), **settings)["values"] == full["values"]


@pytest.mark.parametrize("kind", ["sd15", "flux", "made a flow model later"])
def test_at_low_denoise_the_model_tells_what_its_sigmas_mean(server, kind):
    cached = ours(model("flux" if kind == "flux" else "sd15"), cache_interval=2)
    if kind == "made a flow model later":
        cached = Node("ModelSamplingSD3", model=cached, shift=3.0)
    result = sample(server, cached, steps=20, denoise=0.33)
    sigmas = tuple(result["sigmas"])
    assert max(sigmas) < 1
    as_levels = full_steps(sigmas, 2, POLICY.knee, POLICY.power)
    as_shares = full_steps(tuple(sigma / (1 - sigma) for sigma in sigmas), 2, POLICY.knee, POLICY.power)
    assert as_levels != as_shares
    assert tuple(result["full_steps"]) == (as_levels if kind == "sd15" else as_shares)


def test_two_samplers_in_a_row_have_a_cache_each(server):
    def refined(model):
        first = sampler(server, model, size=(32, 32, 1), steps=12, cfg=2.0)
        larger = Node("LatentUpscaleBy", samples=first, upscale_method="bilinear", scale_by=1.5)
        return sample(server, model, start=larger, steps=12, cfg=2.0, denoise=0.3)

    cached = refined(ours(model(), cache_interval=2))
    assert 0 < error(cached, refined(ours(model()))) < 0.05
    assert len(cached["full_steps"]) < 12
    assert "memory leak" not in server.log()


def test_cancelling_and_unloading(server):
    fast = ours(model(), 8, cache_interval=2)
    first = sample(server, fast)
    prompt = server.submit(latent=sampler(server, fast, steps=9999), model=fast)
    wait_for(lambda: re.search("[1-9][0-9]/9999", server.log()))  # past the first cached steps
    server.request("/interrupt", {})
    assert "execution_interrupted" in dict(server.outcome(prompt)["status"]["messages"])
    assert sample(server, fast)["values"] == first["values"]

    assert server.report(model=fast)["int8_alive"] > 0
    server.request("/free", {"unload_models": True})
    wait_for(lambda: server.report(model=fast)["loaded"] == 0)
    assert server.report(model=fast)["int8_alive"] == 0
    again = sample(server, fast)
    assert (again["values"], again["captures"]) == (first["values"], first["captures"])


def test_vae(server):
    def round_trip(vae, width, batch):
        sampled = sampler(server, model(), (width, 64, batch), steps=1)
        latent = Node("LatentMultiply", samples=sampled, multiplier=0.05)  # a random model's are far too large
        decoded = Node("VAEDecode", samples=latent, vae=vae)
        encoded = Node("VAEEncode", pixels=Node("VAEDecode", samples=latent, vae=plain), vae=vae)
        return server.report(image=decoded, vae=vae), server.report(latent=encoded, vae=vae)

    plain = Node("miniature_vae")
    for size in ((64, 1), (88, 2)):
        expected = round_trip(plain, *size)
        fast = round_trip(Node("OneDiffSDVAE", vae=plain, bits="16"), *size)
        assert error(fast[0], expected[0]) < ROUNDING
        assert error(fast[1], expected[1]) < ROUNDING
        assert (fast[0]["captures"], fast[0]["obstacle"]) == (["first call"], None)
    decoded, _ = round_trip(Node("OneDiffSDVAE", vae=plain, bits="8"), *size)
    assert decoded["int8"] > 0
    print("VAE error:", error(decoded, expected[0]))
    assert error(decoded, expected[0]) < ONE_STEP_AT_8_BITS


@pytest.mark.parametrize("bits", ["8", "16"])
def test_a_vae_that_has_run_is_saved_as_the_plain_one(server, base, bits):
    def saved(vae, name):
        latent = Node("EmptyLatentImage", width=64, height=64, batch_size=1)
        server.report(image=Node("VAEDecode", samples=latent, vae=vae), vae=vae)
        workflow = {}
        Node("VAESave", vae=vae, filename_prefix=name).add_to(workflow)
        server.outcome(server.request("/prompt", {"prompt": workflow})["prompt_id"])
        (path,) = (base / "output").glob(f"{name}_*.safetensors")
        return load_file(path)

    plain = Node("miniature_vae")
    fast = Node("OneDiffSDVAE", vae=plain, bits=bits)
    torch.testing.assert_close(saved(fast, f"fast{bits}"), saved(plain, f"plain{bits}"), rtol=0, atol=0)


def test_the_node_twice_passes_the_model_on(server):
    assert sample(server, ours(ours(model()), 8))["int8"] == 0
    assert "it is accelerated already" in server.log()


def test_the_example_fits_the_nodes(server):
    (path,) = (NODE_FOLDER / "example_workflows").glob("*.json")
    example = json.loads(path.read_text())
    for node in example["nodes"]:
        (known,) = server.request(f"/object_info/{node['type']}").values()
        required = known["input"]["required"]
        assert all(required[link["name"]][0] == link["type"] for link in node["inputs"])
        assert [link["type"] for link in node["outputs"]] == known["output"]


def test_the_second_start_captures_nothing(server, base):
    first = sample(server, ours(model(), 8))
    with serving(base) as second:
        again = sample(second, ours(model(), 8))
        assert "loaded partially" in second.log()  # the floats, while the 8-bit layers were chosen
    assert (again["captures"], again["values"]) == ([], first["values"])
