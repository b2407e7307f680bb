"""The ways of running a model, each set up as its own users would."""

import importlib.util
from collections.abc import Callable
from pathlib import Path

import torch
from diffusers import DiffusionPipeline, ModelMixin
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

import onediff_sd as od
from onediff_sd.bench.plan import FP8_PEER, OUR_8_BITS, OURS, PEER, PEERS, WITH_TORCHAO, Plan
from onediff_sd.bench.subjects import Subject, UnetPipeline, device
from onediff_sd.errors import OneDiffError
from onediff_sd.quant.calibration.statistics import measure
from onediff_sd.quant.layers import format_dtype, quantize_module
from onediff_sd.regional.repeated_blocks import find_blocks

CUDA_GRAPHS = "reduce-overhead"


def check(variant: str) -> None:
    """Refuse a variant that cannot run on this machine."""
    if variant.endswith("fp8"):
        format_dtype("fp8", device())
    if variant in WITH_TORCHAO:
        require("torchao", variant)
        if device().type != "cuda":
            raise OneDiffError(f"{variant} needs a GPU, for torchao's FP8 GEMMs.")


def require(package: str, purpose: str, extra: str | None = None) -> None:
    if importlib.util.find_spec(package) is None:
        raise OneDiffError(
            f'The package {package} is needed for {purpose}. In a clone: pip install ".[{extra or package}]"'
        )


def calibration(subject: Subject, path: Path) -> od.Calibration:
    """Measured by the first process that asks, and kept for later ones."""
    if not path.exists():
        measure(subject.denoiser, subject.calibration_run).save(path)
    return od.Calibration.load(path)


def prepare_weights(variant: str, subject: Subject, calibration_file: Path) -> None:
    """All that comes before compiling, and so is no part of a start."""
    denoiser = subject.denoiser
    if variant in OUR_8_BITS:
        scales = calibration(subject, calibration_file)
        if variant == "int8-run-time":
            scales = scales.without_input_ranges()
        quantize_module(denoiser, scales, "fp8" if variant == "fp8" else "int8")
    elif variant in (PEER, FP8_PEER) and isinstance(subject, UnetPipeline):
        _tune_for_inductor(subject.pipe)
        if variant == FP8_PEER:
            _tensor_wise_fp8(denoiser)
    elif variant in WITH_TORCHAO:
        if variant == FP8_PEER and hasattr(denoiser, "fuse_qkv_projections"):
            denoiser.fuse_qkv_projections()
        _row_wise_fp8(denoiser, coordinate_descent=variant == FP8_PEER)


def _tune_for_inductor(pipe: DiffusionPipeline) -> None:
    torch.backends.cudnn.benchmark = True
    if hasattr(pipe, "upcast_vae") and pipe.vae.dtype == torch.float16 and pipe.vae.config.force_upcast:
        # It decodes in bfloat16 as we do, and is spared the pipeline's casts to float32 and back.
        nn.Module.to(pipe.vae, torch.bfloat16)
        pipe.vae.post_quant_conv.register_forward_pre_hook(lambda _, args: args[0].bfloat16())
    for model in (pipe.unet, pipe.vae):
        model.fuse_qkv_projections()
        model.to(memory_format=torch.channels_last)
    for encoder in _text_encoders(pipe):
        # The first such call installs hooks under a lock, which would break Dynamo's graph.
        encoder(torch.zeros(1, 1, dtype=torch.long, device=encoder.device), output_hidden_states=True)


def _tensor_wise_fp8(unet: ModelMixin) -> None:
    """The feed-forward and QKV layers. Row-wise scales would need bfloat16."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerTensor, quantize_

    def is_wide(layer: nn.Module, name: str) -> bool:
        return isinstance(layer, nn.Linear) and (".ff." in name or name.endswith(".to_qkv"))

    # torchao would turn on Inductor's coordinate descent, as `--compile_mode max-autotune` does.
    config = Float8DynamicActivationFloat8WeightConfig(granularity=PerTensor(), set_inductor_config=False)
    quantize_(unet, config, filter_fn=is_wide)


def _row_wise_fp8(transformer: ModelMixin, coordinate_descent: bool) -> None:
    """Every Linear of every block. Inductor's slow coordinate descent is torchao's default."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    config = Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=coordinate_descent)
    for block in find_blocks(transformer):
        quantize_(block, config)


def compile_subject(variant: str, subject: Subject, plan: Plan) -> None:
    backend = "inductor" if variant.startswith("aot") else None
    if variant in OURS and isinstance(subject, UnetPipeline):
        subject.denoiser = od.compile_pipe(subject.pipe, backend=backend).unet
    elif variant in OURS:
        subject.denoiser = od.oneflow_compile(subject.denoiser, backend=backend)
    elif variant in (PEER, FP8_PEER) and isinstance(subject, UnetPipeline):
        _compile_peer_pipeline(subject.pipe, plan.compile_mode or CUDA_GRAPHS)
        subject.denoiser = subject.pipe.unet
    elif variant == FP8_PEER:
        subject.denoiser.compile(fullgraph=True, mode=plan.compile_mode or CUDA_GRAPHS)
    elif variant == PEER:
        subject.denoiser.compile(fullgraph=True, mode=plan.compile_mode)
    elif variant in PEERS:
        hierarchical = variant == "hierarchical"
        od.compile_blocks(subject.denoiser, hierarchical=hierarchical, fullgraph=True, mode=plan.compile_mode)


def _compile_peer_pipeline(pipe: DiffusionPipeline, mode: str) -> None:
    """Each part compiles when it first runs."""
    pipe.unet = torch.compile(pipe.unet, mode=mode, dynamic=False)
    pipe.vae.decoder = torch.compile(pipe.vae.decoder, mode=mode, dynamic=False)
    for encoder in _text_encoders(pipe):
        compiled = torch.compile(encoder.forward, mode=mode, dynamic=False)
        encoder.forward = _with_copied_outputs(compiled)


def _text_encoders(pipe: DiffusionPipeline) -> list[PreTrainedModel]:
    return [part for name, part in pipe.components.items() if name.startswith("text_encoder") and part]


def _with_copied_outputs(forward: Callable[..., object]) -> Callable[..., object]:
    """SDXL holds one encoder's output while the next runs, whose CUDA graph would overwrite it."""
    return lambda *args, **kwargs: tree_map_only(Tensor, Tensor.clone, forward(*args, **kwargs))


def compilations(variant: str, denoiser: ModelMixin) -> int:
    """A count that goes up whenever a graph is compiled."""
    if variant.startswith("aot"):
        return denoiser.graph_stats().builds
    if variant in OURS:
        return len(denoiser.graph_stats().captures)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
