"""What a benchmark run measures. Nothing here imports PyTorch."""

from dataclasses import dataclass, field

from onediff_sd.utils.types import JsonObject

Figures = JsonObject

UNETS = ("sd15", "sdxl")
GGUF_AURAFLOW = "auraflow-gguf"
TRANSFORMERS = ("flux", "qwen-image-edit", "wan", "ltx-video", "auraflow", GGUF_AURAFLOW)
ARCHITECTURES = (*UNETS, *TRANSFORMERS)

PEER = "full"  # torch.compile of the whole model
FP8_PEER = "full-fp8"  # the same, over torchao's FP8 layers
PEERS = (PEER, FP8_PEER, "regional", "hierarchical")
OUR_8_BITS = ("int8", "int8-run-time", "fp8")
OURS = ("aot", "aot-fp8", "default", *OUR_8_BITS)  # these have graph files
VARIANTS = ("eager", *PEERS, *OURS)

WITH_TORCHAO = (FP8_PEER, "aot-fp8")
FOR_UNETS = ("default", "int8", "fp8", PEER, FP8_PEER)
FOR_TRANSFORMERS = (*PEERS, "aot", "default", "int8")
FOR_GGUF = (PEER, "regional", "hierarchical")

UNET_EXTRAS = ("picture", "images", "kernels", "ops", "workloads")
EXTRAS = (*UNET_EXTRAS, "batch", "sizes")
GPU_EXTRAS = ("kernels", "ops", "workloads")


@dataclass(frozen=True)
class Size:
    height: int  # in pixels
    width: int
    text: int  # in tokens
    frames: int = 1
    batch: int | None = None  # by default, that of the pipeline's step for one image


@dataclass(frozen=True)
class Plan:
    variants: tuple[str, ...] = ()  # by default, the usual ones that can run
    extras: tuple[str, ...] = ()
    skipped: frozenset[str] = frozenset()  # variants, groups of image rows, and "warm"
    size: dict[str, int] = field(default_factory=dict)  # what differs from the model's own `Size`
    shapes: tuple[dict[str, int], ...] = ()  # more steps to time, by how they differ from `size`
    steps: int = 30  # of an image, and of a round of timing a UNet
    depth: int | None = None
    tiny: bool = False
    gguf: str | None = None  # the file with a pipeline's transformer
    compile_mode: str | None = None

    def from_gguf(self, model: str) -> bool:
        return model == GGUF_AURAFLOW or bool(self.gguf and model not in ARCHITECTURES)


def shape_name(shape: dict[str, int]) -> str:
    if "batch" in shape:
        return f"batch {shape['batch']}"
    return f"{shape['width']}x{shape['height']}"
