"""Calibrates a VAE's decoder. Its errors are seen directly, so every image must stay very close to float."""

import contextlib
import copy
from collections.abc import Iterator, Sequence

import skimage.data
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL
from torch import Tensor, nn

from onediff_sd.compiler.module import uncompiled
from onediff_sd.quant.calibration.file import Calibration
from onediff_sd.quant.calibration.metrics import Pair, Pixels
from onediff_sd.quant.calibration.quality_gate import with_siblings
from onediff_sd.quant.calibration.sensitivity import Comparison, Ranking
from onediff_sd.quant.calibration.statistics import measure
from onediff_sd.quant.calibration.verdict import Target, Verdict
from onediff_sd.quant.layers import quantized_copy
from onediff_sd.quant.parts import DECODER_FORMAT
from onediff_sd.quant.selection import layers_of

MIN_PSNR = 45.0  # of the worst image
HEADROOM = 1.0  # dB more on the images that choose the layers, for the sake of those that did not
TEXTURE_SIDE = 256  # pixels, at most


@contextlib.contextmanager
def recording_inputs(decoder: nn.Module | None) -> Iterator[list[Tensor]]:
    """The latents that the decoder gets meanwhile, one sample each, as the pipeline has scaled and cast them."""
    latents: list[Tensor] = []
    with contextlib.ExitStack() as hook:
        if decoder is not None:
            hook.enter_context(decoder.register_forward_pre_hook(lambda _, args: latents.extend(args[0].split(1))))
        yield latents


@torch.no_grad()
def gate_decoder(
    vae: AutoencoderKL,
    latents: Sequence[Tensor],
    check_latents: Sequence[Tensor],
    check_prompts: Sequence[str] = (),
    min_psnr: float = MIN_PSNR,
) -> Verdict:
    """`latents` give the smoothing and the order in which layers return to 16 bits. The VAE is left as it was.

    The verdict is on `check_latents`. It always passes, if need be with no layer left at 8 bits.
    """
    floats = _copy_for(vae.decoder, latents[0])
    latents = [*latents, _texture(vae, latents[0])]
    expected: list[Pixels] = []
    calibration = measure(floats, lambda: expected.extend(_decode(floats, latent) for latent in latents))
    retreat = _Retreat(floats, calibration)

    # With the worst first, an attempt that fails mostly costs one image.
    samples = sorted(zip(latents, expected), key=lambda sample: retreat.pair(*sample).psnr)
    ranking = _ranking(floats, calibration, samples[0][0])
    order = sorted(ranking.errors, key=lambda name: _error_per_work(ranking, name), reverse=True)
    retreat.until(min_psnr + HEADROOM, samples, order)

    checks = [(latent, _decode(floats, latent)) for latent in check_latents]
    pairs = retreat.until(min_psnr, checks, order)
    if len(check_prompts) == len(pairs):  # a VAE that tiles has more inputs than images
        pairs = [Pair(prompt, pair.expected, pair.actual, pair.psnr) for prompt, pair in zip(check_prompts, pairs)]
    return Verdict.of(floats, retreat.kept, DECODER_FORMAT, Target(min_psnr, min_psnr), pairs, ranking)


class _Retreat:
    """An 8-bit decoder whose layers return to 16 bits."""

    def __init__(self, floats: nn.Module, calibration: Calibration) -> None:
        self.kept = calibration
        self._float_layers = layers_of(floats)
        self._rounded = quantized_copy(floats, calibration, DECODER_FORMAT)

    def pair(self, latent: Tensor, expected: Pixels) -> Pair:
        return Pair.of("", expected, _decode(self._rounded, latent))

    def until(self, min_psnr: float, samples: Sequence[tuple[Tensor, Pixels]], order: Sequence[str]) -> list[Pair]:
        """Return layers in this order until every sample is close enough. Gives the images of the last decoder."""
        pairs: dict[int, Pair] = {}
        waiting = list(range(len(samples)))
        while waiting:
            pair = self.pair(*samples[waiting[0]])
            if pair.psnr >= min_psnr or not self.kept.layers:
                pairs[waiting.pop(0)] = pair
            else:
                self._return(next(name for name in (*order, *self.kept.layers) if name in self.kept.layers))
                waiting += pairs  # those were another decoder's
                pairs = {}
        return [pairs[index] for index in range(len(samples))]

    def _return(self, name: str) -> None:
        siblings = with_siblings([name], self.kept)
        for sibling in siblings:
            self._rounded.set_submodule(sibling, self._float_layers[sibling])
        self.kept = self.kept.without(siblings)


def _copy_for(module: nn.Module | None, latent: Tensor) -> nn.Module:
    """In the latent's type, since SDXL's pipelines upcast their VAE only while it runs."""
    return copy.deepcopy(uncompiled(module or nn.Identity())).to(latent)


def _texture(vae: AutoencoderKL, like: Tensor) -> Tensor:
    """The latent of a photograph of gravel. Fine detail all over is the worst case, and a few prompts may lack it."""
    side = min(TEXTURE_SIDE, max(like.shape[2:]) * 2 ** (len(vae.config.block_out_channels) - 1))
    gray = torch.tensor(skimage.data.gravel())[None, None] / 127.5 - 1
    image = F.interpolate(gray, (side, side), mode="area").expand(-1, vae.config.in_channels, -1, -1).to(like)
    moments = _copy_for(vae.quant_conv, like)(_copy_for(vae.encoder, like)(image))
    mean, _ = moments.chunk(2, dim=1)
    return _copy_for(vae.post_quant_conv, like)(mean)


def _ranking(decoder: nn.Module, calibration: Calibration, latent: Tensor) -> Ranking:
    comparison = Comparison(decoder, calibration, DECODER_FORMAT)
    with comparison.watching():
        decoder(latent)
    return comparison.ranking(at_once=1)  # one image is already a pipeline's peak of memory


def _error_per_work(ranking: Ranking, name: str) -> float:
    """The squared error that returning a layer removes, for each multiply-add that it takes from 8 bits."""
    return ranking.errors[name].sensitivity ** 2 / ranking.multiply_adds[name]


def _decode(decoder: nn.Module, latent: Tensor) -> Pixels:
    image = decoder(latent)[0].float() / 2 + 0.5
    return image.clamp(0, 1).permute(1, 2, 0).cpu().numpy()
