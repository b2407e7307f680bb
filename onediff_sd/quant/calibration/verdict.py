"""What a quality gate asks of 8-bit images, and what it found."""

import statistics
from dataclasses import dataclass, field, replace

from torch import nn

from onediff_sd.quant.calibration.file import Calibration
from onediff_sd.quant.calibration.metrics import Pair
from onediff_sd.quant.calibration.sensitivity import LayerError, Ranking
from onediff_sd.quant.selection import layers_of

OUTLIER_GAP = 20.0  # dB below the median image, which is a hundred times its squared error
VISIBLE = 30.0  # dB, below which a difference shows at a glance


@dataclass(frozen=True)
class Target:
    """The least PSNR against float, in dB."""

    mean: float
    worst: float


@dataclass(frozen=True)
class Verdict:
    """Of one module. The denoiser's holds those of the pipeline's other `parts`."""

    calibration: Calibration
    format: str
    target: Target
    pairs: list[Pair]
    errors: dict[str, LayerError]  # of the layers returned to 16 bits too
    weight_share: float  # of the module's parameters, at 8 bits
    arithmetic_share: float  # of the multiply-adds in its Linear and Conv2d layers
    parts: dict[str, "Verdict"] = field(default_factory=dict)

    @classmethod
    def of(
        cls, module: nn.Module, kept: Calibration, format: str, target: Target, pairs: list[Pair], ranking: Ranking
    ) -> "Verdict":
        weights = sum(layer.weight.numel() for name, layer in layers_of(module).items() if name in kept.layers)
        weight_share = weights / sum(parameter.numel() for parameter in module.parameters())
        arithmetic_share = sum(ranking.multiply_adds[name] for name in kept.layers) / ranking.multiply_adds.total()
        return cls(kept, format, target, pairs, ranking.errors, weight_share, arithmetic_share)

    @property
    def psnr(self) -> float:
        return statistics.fmean(pair.psnr for pair in self.pairs)

    @property
    def worst_psnr(self) -> float:
        return min(pair.psnr for pair in self.pairs)

    @property
    def ssim(self) -> float:
        return statistics.fmean(pair.ssim for pair in self.pairs)

    @property
    def margin(self) -> float:
        """In dB, of the mean or of the worst image, whichever has less to spare."""
        return min(self.psnr - self.target.mean, self.worst_psnr - self.target.worst)

    @property
    def passed(self) -> bool:
        return self.margin >= 0

    @property
    def has_outlier(self) -> bool:
        """Whether one image has visibly changed while most have not, as when a small subject takes another colour."""
        median = statistics.median(pair.psnr for pair in self.pairs)
        return self.worst_psnr < min(median - OUTLIER_GAP, VISIBLE)

    @property
    def returned(self) -> list[str]:
        return [name for name in self.errors if name not in self.calibration.layers]

    def with_part(self, name: str, verdict: "Verdict") -> "Verdict":
        """A part that has no layer left at 8 bits gets no file."""
        calibration = self.calibration
        if verdict.calibration.layers:
            calibration = replace(calibration, parts=calibration.parts | {name: verdict.calibration})
        return replace(self, calibration=calibration, parts=self.parts | {name: verdict})
