"""The rows of `--also images`: what each is compared with, and what it should reach."""

from dataclasses import dataclass, field

from onediff_sd.bench.plan import PEER, UNETS

VARIANT = "int8"  # our defaults
USUAL_STEPS = 20
STEP_COUNTS = (1, 4, USUAL_STEPS, 30)

# It evaluates the model twice in its first step, so it is given one step fewer for the same work.
PNDM = f"PNDM, {USUAL_STEPS} evaluations"
# Those that evaluate the model once a step: diffusers' class, and its usual settings.
SCHEDULERS: dict[str, tuple[str, dict[str, bool]]] = {
    "DDIM": ("DDIMScheduler", {"clip_sample": False}),
    "DDPM": ("DDPMScheduler", {"clip_sample": False}),
    "DEIS": ("DEISMultistepScheduler", {}),
    "DPM++": ("DPMSolverMultistepScheduler", {}),
    "Euler ancestral": ("EulerAncestralDiscreteScheduler", {}),
    "LCM": ("LCMScheduler", {}),
    PNDM: ("PNDMScheduler", {"skip_prk_steps": True}),
    "UniPC": ("UniPCMultistepScheduler", {}),
}

# Each change of adapter in turn, the file that it makes active, and its target on SDXL in ms.
LORA_CHANGES = {
    "LoRA A, from a new file": ("a", 300),
    "then B, new, on other layers": ("b", None),
    "then none": (None, None),
    "then A, used before": ("a", 50),
    "then C, new, on A's layers": ("c", 300),
    "then none again": (None, None),
}

INPAINTING = "Inpainting, at its default strength"
CONTROLNET = "One ControlNet"
PROCESS_START = "Process start to saved image"
PROCESS_END = "Process start to exit"
OFFLOADED = "Offloaded"

CACHED_STEPS = 30
FLUX_STEPS = 28
FLUX_UNCACHED = f"Latents to image, {FLUX_STEPS} steps"  # it has no text encoders
CACHE_INTERVALS = (2, 3)


def steps_name(steps: int, front: str = "Pipeline") -> str:
    return f"{front}, {steps} step{'s' if steps > 1 else ''}"


def cached_name(uncached: str, interval: int) -> str:
    return f"{uncached}, step cache at interval {interval} (lossy)"


@dataclass(frozen=True)
class Row:
    """Over a peer, and for a lossy row, a target is the least speed-up. Otherwise it is the largest ratio, or time."""

    name: str  # under which a task gives its milliseconds
    group: str  # the task's name, which `--skip` takes
    baseline: tuple[str, str] | None = None  # a variant, and the name of its row
    targets: dict[str, float] = field(default_factory=dict)  # by architecture
    is_lossy: bool = False  # so it is set against our own lossless row, and never against a peer


def _cached(uncached: str, interval: int, group: str, targets: dict[str, float]) -> Row:
    return Row(cached_name(uncached, interval), group, (VARIANT, uncached), targets, is_lossy=True)


_SPEED_UPS = {1: {"sd15": 2.2, "sdxl": 2.2}, 4: {"sd15": 1.9, "sdxl": 2}, 30: {"sd15": 1.65, "sdxl": 1.85}}
_TEXT_TO_IMAGE = (VARIANT, steps_name(USUAL_STEPS))

ROWS = [
    *(
        Row(steps_name(steps, front), front.lower(), (PEER, steps_name(steps)), _SPEED_UPS.get(steps, {}))
        for front in ("Pipeline", "Engine")
        for steps in STEP_COUNTS
    ),
    *(Row(name, "schedulers", _TEXT_TO_IMAGE, {"sd15": 1.05}) for name in SCHEDULERS),
    Row(INPAINTING, "inpainting", _TEXT_TO_IMAGE, {"sdxl": 1.15}),
    Row(CONTROLNET, "controlnet", _TEXT_TO_IMAGE, {"sdxl": 1.5}),
    *(Row(name, "loras", None, {"sdxl": ms} if ms else {}) for name, (_, ms) in LORA_CHANGES.items()),
    Row(PROCESS_START, "start", ("eager", PROCESS_START), {"sdxl": 0.8}),
    Row(PROCESS_END, "start", ("eager", PROCESS_END)),
    Row(OFFLOADED, "offload", ("eager", OFFLOADED), {"sdxl": 0.8}),
    _cached(steps_name(CACHED_STEPS), 2, "cache", {"sdxl": 1.65}),
    _cached(steps_name(CACHED_STEPS), 3, "cache", {"sdxl": 2.2}),
    _cached(FLUX_UNCACHED, 2, "cache", {"flux": 1.7}),
    _cached(FLUX_UNCACHED, 3, "cache", {}),
]
GROUPS = tuple(dict.fromkeys(row.group for row in ROWS))


def groups_for(model: str) -> set[str]:
    """An architecture gets those that have a target for it, and any other model gets all."""
    return {row.group for row in ROWS if model in row.targets or model not in UNETS}
