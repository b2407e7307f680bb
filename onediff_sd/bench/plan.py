"""What a benchmark run measures."""

from dataclasses import dataclass

PEER = "torch.compile"
CONTENDERS = ("eager", "16-bit", "8-bit", "8-bit, run-time ranges", "8-bit, loaded", "FP8", PEER)
OPTIONAL = {"16-bit": "16-bit", "run-time": CONTENDERS[3], "loaded": CONTENDERS[4], "fp8": "FP8", "peer": PEER}
ARCHITECTURES = ("sd15", "sdxl")
EXTRAS = ("picture", "batch", "kernels", "ops", "workloads")
NEED_A_GPU = ("kernels", "ops", "workloads")


@dataclass(frozen=True)
class Plan:
    models: tuple[str, ...]  # architectures, or what `load_pipeline` takes
    contenders: tuple[str, ...]
    extras: tuple[str, ...]
    steps: int  # of an image, and of one round of timing
