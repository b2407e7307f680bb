"""Train the demo model, a miniature Stable Diffusion, on rendered shapes.

It has the real classes and layer types (CLIP, a cross-attention UNet, a KL autoencoder that scales by 8) and generates
128x128 images of "a <colour> <shape> on <ground>". The text encoders keep their random initial weights.
"""

import argparse
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import transformers
from tokenizers import pre_tokenizers
from torch import Tensor, nn

COLOURS = {
    "red": (0.9, 0.1, 0.1),
    "green": (0.1, 0.75, 0.2),
    "blue": (0.1, 0.25, 0.95),
    "yellow": (0.98, 0.85, 0.1),
    "purple": (0.6, 0.15, 0.8),
    "orange": (1.0, 0.5, 0.05),
}
SHAPES = ("circle", "square", "triangle", "ring", "star")
GROUNDS = {  # sky, land
    "grass": ((0.5, 0.75, 1.0), (0.2, 0.45, 0.15)),
    "snow": ((0.65, 0.72, 0.82), (0.95, 0.96, 1.0)),
    "sand": ((1.0, 0.8, 0.6), (0.78, 0.65, 0.4)),
    "mars": ((0.12, 0.06, 0.15), (0.55, 0.25, 0.15)),
}
PROMPTS = [f"a {colour} {shape} on {ground}" for colour, shape, ground in itertools.product(COLOURS, SHAPES, GROUNDS)]
SIZE = 128
LEARNING_RATE = 1e-3


class Scenes:
    """The training images. A label is an index into PROMPTS."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Made here because a CUDA graph cannot hold a copy from the host.
        self.colours = torch.tensor(list(COLOURS.values()), device=device)
        self.grounds = torch.tensor(list(GROUNDS.values()), device=device)

    def random_labels(self, count: int) -> Tensor:
        return torch.randint(len(PROMPTS), (count,), device=self.device)

    def render(self, labels: Tensor) -> Tensor:
        """[N, 3, SIZE, SIZE] in [-1, 1], each with a random place, size, turn and horizon."""

        def uniform(low: float, high: float) -> Tensor:
            return torch.rand(len(labels), 1, 1, device=self.device) * (high - low) + low

        colour = labels // (len(SHAPES) * len(GROUNDS))
        shape = labels // len(GROUNDS) % len(SHAPES)
        ground = labels % len(GROUNDS)
        axis = torch.linspace(-1, 1, SIZE, device=self.device)
        y = axis[None, :, None]
        x = axis[None, None, :]
        size = uniform(0.35, 0.6)
        turn = uniform(-0.5, 0.5)
        u = (x - uniform(-0.35, 0.35)) / size
        v = (y - uniform(-0.2, 0.35)) / size  # from the shape's centre
        edges = edge_distances(torch.hypot(u, v), torch.atan2(u, -v) + turn)
        edge = edges.gather(0, shape[None, :, None, None].expand(1, -1, SIZE, SIZE))[0]

        horizon = uniform(-0.2, 0.3) + 0.06 * torch.sin(3 * x + uniform(0, 6))
        below = torch.sigmoid((y - horizon) * 40)[:, None]
        sky, land = self.grounds[ground][..., None, None].unbind(1)
        shadow = 1 - 0.45 * torch.exp(-(u**2 + 14 * (v - 1) ** 2))[:, None]
        scene = (sky * (1 - below) + land * below) * (0.92 + 0.08 * y) * shadow
        body = self.colours[colour][..., None, None] * (0.85 - 0.13 * (u + v)).clamp(0.5, 1.1)[:, None]
        return torch.lerp(scene, body, torch.sigmoid(-edge * 45)[:, None]).clamp(0, 1) * 2 - 1


def edge_distances(radius: Tensor, angle: Tensor) -> Tensor:
    """For each of SHAPES, how far outside its edge each point is."""
    circle = radius - 0.9
    square = radius * torch.maximum(angle.cos().abs(), angle.sin().abs()) - 0.75
    triangle = radius * torch.cos(angle % (2 * math.pi / 3) - math.pi / 3) - 0.55
    ring = (radius - 0.7).abs() - 0.22
    star = radius - (0.72 + 0.3 * torch.cos(5 * angle))
    return torch.stack([circle, square, triangle, ring, star])


def make_tokenizer() -> Any:
    """CLIP's tokenizer, with one token for each word of the prompts."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = letters + [letter + "</w>" for letter in letters]
    merges = []
    for word in sorted({word for prompt in PROMPTS for word in prompt.split()}):
        head, *rest = [*word[:-1], word[-1] + "</w>"]
        for part in rest:
            if head + part not in tokens:
                tokens.append(head + part)
                merges.append((head, part))
            head += part
    vocab = {token: index for index, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    return transformers.CLIPTokenizer(vocab=vocab, merges=merges, model_max_length=77)


def make_pipeline(xl: bool) -> Any:
    tokenizer = make_tokenizer()
    clip = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        projection_dim=64,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(16, 32, 32, 64),
        layers_per_block=1,
        norm_num_groups=8,
        sample_size=SIZE,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
    )
    xl_layout = {
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 8,
        "projection_class_embeddings_input_dim": 112,
        "transformer_layers_per_block": 2,
    }
    unet = diffusers.UNet2DConditionModel(
        sample_size=SIZE // 8,
        block_out_channels=(32, 64, 64),
        layers_per_block=1,
        attention_head_dim=2,
        cross_attention_dim=128 if xl else 64,
        norm_num_groups=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        **(xl_layout if xl else {}),
    )
    scheduler = diffusers.EulerDiscreteScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1, timestep_spacing="leading"
    )
    parts = {"vae": vae, "unet": unet, "scheduler": scheduler, "tokenizer": tokenizer}
    parts["text_encoder"] = transformers.CLIPTextModel(clip)
    if xl:
        return diffusers.StableDiffusionXLPipeline(
            **parts,
            tokenizer_2=tokenizer,
            text_encoder_2=transformers.CLIPTextModelWithProjection(clip),
            force_zeros_for_empty_prompt=False,
            add_watermarker=False,
        )
    return diffusers.StableDiffusionPipeline(
        **parts, safety_checker=None, feature_extractor=None, requires_safety_checker=False
    )


def as_cuda_graph(step: Callable[[], None]) -> Callable[[], None]:
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def fit(model: nn.Module, batch_loss: Callable[[], Tensor], steps: int, device: torch.device) -> None:
    """AdamW with warm-up and cosine decay. On a GPU the whole step replays as one CUDA graph."""
    cuda = device.type == "cuda"
    rate = torch.tensor(1e-5, device=device)
    last_loss = torch.zeros((), device=device)
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.99), capturable=cuda, fused=cuda)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=cuda, cache_enabled=False):
            loss = batch_loss()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        last_loss.copy_(loss.detach())

    run_step = as_cuda_graph(step) if cuda else step
    for index in range(steps):
        rate.fill_(LEARNING_RATE * min(1, (index + 1) / 200) * (1 + math.cos(math.pi * index / steps)) / 2)
        run_step()
        if (index + 1) % max(1, steps // 4) == 0:
            print(f"{type(model).__name__} step {index + 1}: loss {last_loss.item():.4f}", flush=True)


def train_vae(vae: Any, scenes: Scenes, steps: int, batch: int) -> None:
    def batch_loss() -> Tensor:
        images = scenes.render(scenes.random_labels(batch))
        posterior = vae.encode(images).latent_dist
        error = vae.decode(posterior.sample()).sample.float() - images
        return error.abs().mean() + 2 * error.square().mean() + 1e-5 * posterior.kl().mean()

    fit(vae, batch_loss, steps, scenes.device)


def train_unet(pipe: Any, scenes: Scenes, steps: int, batch: int, xl: bool) -> None:
    device = scenes.device
    empty_prompt = len(PROMPTS)
    with torch.no_grad():
        labels = scenes.random_labels(batch * min(steps, 200))
        latents = torch.cat([pipe.vae.encode(scenes.render(part)).latent_dist.sample() for part in labels.split(batch)])
        pipe.vae.register_to_config(scaling_factor=1 / latents.std().item())
        latents *= pipe.vae.config.scaling_factor
        text = pipe.encode_prompt(
            [*PROMPTS, ""], device=device, num_images_per_prompt=1, do_classifier_free_guidance=False
        )
    signal = pipe.scheduler.alphas_cumprod.to(device)
    time_ids = torch.tensor([SIZE, SIZE, 0, 0, SIZE, SIZE], device=device).float().repeat(batch, 1)

    def batch_loss() -> Tensor:
        picked = torch.randint(len(labels), (batch,), device=device)
        label = labels[picked].masked_fill(torch.rand(batch, device=device) < 0.1, empty_prompt)  # for guidance
        timestep = torch.randint(len(signal), (batch,), device=device)
        kept = signal[timestep][:, None, None, None]
        noise = torch.randn_like(latents[picked])
        noisy = kept.sqrt() * latents[picked] + (1 - kept).sqrt() * noise
        added = {"text_embeds": text[2][label], "time_ids": time_ids} if xl else None
        return F.mse_loss(pipe.unet(noisy, timestep, text[0][label], added_cond_kwargs=added).sample.float(), noise)

    fit(pipe.unet, batch_loss, steps, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the model goes")
    parser.add_argument("--xl", action="store_true", help="SDXL's layout: two text encoders and size conditioning")
    parser.add_argument("--steps", type=int, default=6000, help="for the UNet; the VAE gets half as many")
    parser.add_argument("--batch", type=int, default=256, help="for the UNet; the VAE gets a sixteenth")
    args = parser.parse_args()

    torch.manual_seed(int(args.xl))
    torch.backends.cudnn.benchmark = True
    scenes = Scenes(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    pipe = make_pipeline(args.xl).to(scenes.device)
    train_vae(pipe.vae, scenes, args.steps // 2, max(1, args.batch // 16))
    train_unet(pipe, scenes, args.steps, args.batch, args.xl)
    pipe.to(torch.float16).save_pretrained(args.folder)
    # Given no dtype, diffusers loads its parts as float32, and transformers as their config says.
    for name in pipe.components.keys() & {"text_encoder", "text_encoder_2"}:
        pipe.components[name].config.dtype = torch.float32
        pipe.components[name].config.save_pretrained(args.folder / name)


if __name__ == "__main__":
    main()
