"""What a benchmark of transformers measures."""

from dataclasses import dataclass, field

GGUF_AURAFLOW = "auraflow-gguf"
ARCHITECTURES = ("flux", "qwen-image-edit", "wan", "ltx-video", "auraflow", GGUF_AURAFLOW)

PEER = "full"
JUST_IN_TIME = (PEER, "regional", "hierarchical")
OUR_8_BITS = ("int8", "int8-run-time", "fp8")
WITH_GRAPH_FILES = ("aot", "aot-fp8", "default", *OUR_8_BITS)
STRATEGIES = ("eager", *JUST_IN_TIME, *WITH_GRAPH_FILES)
USUAL = ("eager", *JUST_IN_TIME, "aot", "default", "int8")


@dataclass(frozen=True)
class Plan:
    strategies: tuple[str, ...] = ()  # by default, those of the usual ones that suit the model
    warm: bool = True  # start each strategy again, in a second process
    other_sizes: bool = False
    size: dict[str, int] = field(default_factory=dict)  # what differs from the model's own `Size`
    depth: int | None = None
    tiny: bool = False
    gguf: str | None = None  # the file with a pipeline's transformer
    compile_mode: str | None = None
    steps: int = 30  # of a whole pipeline

    def from_gguf(self, model: str) -> bool:
        return model == GGUF_AURAFLOW or bool(self.gguf and model not in ARCHITECTURES)

    def strategies_for(self, model: str) -> list[str]:
        """Eager always comes first, since the others are compared with it."""
        usual = [name for name in USUAL if not (self.from_gguf(model) and name in WITH_GRAPH_FILES)]
        return list(dict.fromkeys(("eager", *(self.strategies or usual))))
