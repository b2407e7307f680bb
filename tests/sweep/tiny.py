"""diffusers' model classes at the smallest sizes that run, each with the arguments of a call.

The classes share most names of their settings and arguments, so one table gives each name a tiny
value, and a class lists only where it departs from that.
"""

import inspect
from dataclasses import dataclass, field

import diffusers
import torch

WIDTH = 32  # of every stream: two heads of 16
CHANNELS = 4
SIDE = 8
TOKENS = 6  # of text
PATCHES = (SIDE // 2) ** 2
FRAMES = 3


def each(value, names):
    return dict.fromkeys(names.split(), value)


SETTINGS = (
    each(1, "num_layers num_single_layers num_refiner_layers num_mmdit_layers num_single_dit_layers mmdit_layers")
    | each(1, "n_layers n_refiner_layers depth layers_per_block num_res_blocks num_text_blocks num_visual_blocks")
    | each(2, "num_attention_heads num_cross_attention_heads num_kv_heads n_heads n_kv_heads num_heads")
    | each(16, "attention_head_dim cross_attention_head_dim multiple_of")
    | each(CHANNELS, "in_channels out_channels latent_channels z_dim norm_num_groups groups")
    | each(SIDE, "sample_size sample_height sample_width")
    | each(WIDTH, "hidden_size dim model_dim ffn_dim ff_dim ffn_hidden_size time_embed_dim time_dim freq_dim")
    | each(WIDTH, "cross_attention_dim joint_attention_dim caption_channels caption_projection_dim cap_feat_dim")
    | each(WIDTH, "text_dim text_embed_dim text_in_dim context_in_dim pooled_projection_dim condition_dim")
    | each((4, 6, 6), "axes_dims_rope axes_dim_rope axes_dims rope_axes_dim")
)


def noise(*shape):
    return lambda batch: torch.randn(batch, *shape)


def fixed(value):
    return lambda batch: value


def padded(dtype):
    """A mask by which the first prompt is two tokens short."""

    def mask(batch):
        lengths = torch.tensor([TOKENS - 2] + [TOKENS] * (batch - 1))
        return (torch.arange(TOKENS) < lengths[:, None]).to(dtype)

    return mask


def timesteps(batch):
    return torch.randint(2, 1000, ()).expand(batch)


def fractions(batch):
    return torch.rand(()).expand(batch)


def sizes(batch):
    return torch.full((batch, 2), 64.0)


def rotary(*shape):
    angles = torch.linspace(0, 3, torch.Size(shape).numel()).view(shape)
    return angles.cos(), angles.sin()


def grid(*sides):
    return torch.cartesian_prod(*map(torch.arange, sides)).float()


IMAGE = noise(CHANNELS, SIDE, SIDE)
VIDEO = noise(CHANNELS, FRAMES, SIDE, SIDE)
FRAMES_FIRST = noise(FRAMES, CHANNELS, SIDE, SIDE)
SEQUENCE = noise(PATCHES, CHANNELS)
TEXT = noise(TOKENS, WIDTH)
POOLED = noise(WIDTH)

ARGUMENTS = {
    "hidden_states": IMAGE,
    "sample": IMAGE,
    "timestep": timesteps,
    "encoder_hidden_states": TEXT,
    "encoder_attention_mask": padded(torch.int64),
    "pooled_projections": POOLED,
    "txt_ids": fixed(torch.zeros(TOKENS, 3)),
    "img_ids": fixed(grid(1, SIDE // 2, SIDE // 2)),
    "img_shapes": lambda batch: [[(1, SIDE // 2, SIDE // 2)]] * batch,
} | each(sizes, "original_size target_size crop_coords")


@dataclass(frozen=True)
class Tiny:
    settings: dict = field(default_factory=dict)
    arguments: dict = field(default_factory=dict)  # each a function of the batch size

    def having(self, **settings):
        return Tiny(self.settings | settings, self.arguments)

    def given(self, **arguments):
        return Tiny(self.settings, self.arguments | arguments)


def blocks(down, up):
    return {"down_block_types": tuple(down.split()), "up_block_types": tuple(up.split())}


# A Python number is the hardest timestep for a graph, and the UNets take one.
unet = Tiny(
    {"block_out_channels": (16, 32), "attention_head_dim": 8, "motion_num_attention_heads": 2}
    | blocks("DownBlock2D CrossAttnDownBlock2D", "CrossAttnUpBlock2D UpBlock2D")
    | each((8, 8), "conditioning_embedding_out_channels ctrl_conditioning_embedding_out_channels"),
    {
        "timestep": lambda batch: int(torch.randint(2, 1000, ())),
        "encoder_attention_mask": fixed(None),
        "controlnet_cond": noise(3, 2 * SIDE, 2 * SIDE),
    },
)
unet_3d = unet.having(**blocks("DownBlock3D CrossAttnDownBlock3D", "CrossAttnUpBlock3D UpBlock3D")).given(sample=VIDEO)
motion = unet.having(**blocks("DownBlockMotion CrossAttnDownBlockMotion", "CrossAttnUpBlockMotion UpBlockMotion"))
motion = motion.given(sample=VIDEO, encoder_hidden_states=lambda batch: TEXT(batch * FRAMES))
UNETS = {
    "UNet1DModel": unet.having(
        in_channels=CHANNELS + 64,
        block_out_channels=(32, 32),
        **blocks("DownBlock1DNoSkip DownBlock1D", "UpBlock1D UpBlock1DNoSkip"),
    ).given(sample=noise(CHANNELS, 32)),
    "UNet2DModel": unet.having(**blocks("DownBlock2D AttnDownBlock2D", "AttnUpBlock2D UpBlock2D")),
    "UNet2DConditionModel": unet.having(num_attention_heads=None),
    "UNet3DConditionModel": unet_3d.having(num_attention_heads=None),
    "I2VGenXLUNet": unet_3d.having(num_attention_heads=None).given(
        fps=timesteps, image_latents=VIDEO, image_embeddings=POOLED
    ),
    "UNetMotionModel": motion,
    "UNetSpatioTemporalConditionModel": unet.having(
        block_out_channels=(32, 32),
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=16,
        **blocks(
            "DownBlockSpatioTemporal CrossAttnDownBlockSpatioTemporal",
            "CrossAttnUpBlockSpatioTemporal UpBlockSpatioTemporal",
        ),
    ).given(sample=FRAMES_FIRST, added_time_ids=sizes),
    "Kandinsky3UNet": unet.having(
        block_out_channels=(32, 64), layers_per_block=2, time_embedding_dim=WIDTH, encoder_hid_dim=WIDTH
    ).given(encoder_attention_mask=padded(torch.int64)),
    "StableCascadeUNet": Tiny(
        {"block_out_channels": (WIDTH, WIDTH), "num_attention_heads": (2, 2)}
        | each((1, 1), "down_num_layers_per_block up_num_layers_per_block")
        | each(WIDTH, "conditioning_dim clip_text_pooled_in_channels"),
        {"timestep_ratio": fractions, "clip_text_pooled": noise(1, WIDTH)},
    ),
    "UVit2DModel": Tiny(
        each(WIDTH, "cond_embed_dim encoder_hidden_size vocab_size codebook_size in_channels block_out_channels")
        | {"intermediate_size": WIDTH, "micro_cond_encode_dim": 8, "micro_cond_embed_dim": 16}
        | {"block_num_heads": 2, "num_hidden_layers": 1},
        {
            "input_ids": lambda batch: torch.randint(WIDTH, (batch, 4, 4)),
            "pooled_text_emb": POOLED,
            "micro_conds": sizes,
        },
    ),
}

image = Tiny()
video = Tiny().given(hidden_states=VIDEO)
flux = Tiny().given(hidden_states=SEQUENCE, timestep=fractions)
qwen = flux.having(in_channels=16).given(hidden_states=noise(PATCHES, 16))
sana = image.having(patch_size=2)
cogvideo = Tiny().having(sample_frames=9, max_text_seq_length=TOKENS).given(hidden_states=FRAMES_FIRST)
hunyuan = video.having(guidance_embeds=False).given(timestep=fractions)
hunyuan_dit = image.having(
    patch_size=2,
    cross_attention_dim_t5=WIDTH,
    text_len=TOKENS,
    text_len_t5=TOKENS,
    use_style_cond_and_image_meta_size=False,
).given(
    timestep=fractions,
    encoder_hidden_states_t5=TEXT,
    image_rotary_emb=fixed(rotary(PATCHES, 16)),
    **each(padded(torch.int64), "text_embedding_mask text_embedding_mask_t5"),
)
TRANSFORMERS = {
    "AllegroTransformer3DModel": video.having(attention_head_dim=24, cross_attention_dim=48),
    "AuraFlowTransformer2DModel": image.having(pos_embed_max_size=64).given(timestep=fractions),
    "BriaTransformer2DModel": flux,
    "ChromaTransformer2DModel": flux.having(
        approximator_num_channels=16, approximator_hidden_dim=WIDTH, approximator_layers=1
    ),
    "ChronoEditTransformer3DModel": video,
    "CogVideoXTransformer3DModel": cogvideo,
    "CogView3PlusTransformer2DModel": image.having(pos_embed_max_size=SIDE),
    "CogView4Transformer2DModel": image.having(rope_axes_dim=(SIDE, SIDE)),
    "ConsisIDTransformer3DModel": cogvideo,
    "CosmosTransformer3DModel": video.having(adaln_lora_dim=8, max_size=(4, 16, 16), concat_padding_mask=False),
    "DiTTransformer2DModel": image.given(class_labels=timesteps),
    "EasyAnimateTransformer3DModel": video.having(patch_size=2),
    "ErnieImageTransformer2DModel": image.given(
        text_bth=TEXT, text_lens=lambda batch: padded(torch.int64)(batch).sum(1)
    ),
    "FluxTransformer2DModel": flux,
    "Flux2Transformer2DModel": flux.given(guidance=fractions),
    "GlmImageTransformer2DModel": image.having(prior_vq_quantizer_codebook_size=WIDTH).given(
        prior_token_id=lambda batch: torch.randint(WIDTH, (batch, PATCHES)),
        prior_token_drop=lambda batch: torch.zeros(batch, PATCHES, dtype=torch.bool),
    ),
    "HiDreamImageTransformer2DModel": image.having(
        patch_size=2,
        caption_channels=(WIDTH, WIDTH),
        text_emb_dim=WIDTH,
        llama_layers=(0, 1),
        max_resolution=(SIDE, SIDE),
    ).given(
        timesteps=timesteps,
        encoder_hidden_states_t5=TEXT,
        encoder_hidden_states_llama3=lambda batch: torch.stack([TEXT(batch), TEXT(batch)]),
        pooled_embeds=POOLED,
        img_ids=fixed(None),
    ),
    "HunyuanDiT2DModel": hunyuan_dit.having(num_layers=2),
    "HunyuanImageTransformer2DModel": image.having(rope_axes_dim=(8, 8)).given(timestep=fractions),
    "HunyuanVideoTransformer3DModel": hunyuan,
    "HunyuanVideo15Transformer3DModel": hunyuan.having(
        patch_size=2, text_embed_2_dim=WIDTH, image_embed_dim=WIDTH
    ).given(encoder_hidden_states_2=TEXT, encoder_attention_mask_2=padded(torch.int64), image_embeds=TEXT),
    "Kandinsky5Transformer3DModel": Tiny()
    .having(in_text_dim=WIDTH, in_text_dim2=WIDTH)
    .given(
        hidden_states=noise(FRAMES, SIDE, SIDE, CHANNELS),
        visual_rope_pos=fixed([torch.arange(FRAMES), torch.arange(SIDE // 2), torch.arange(SIDE // 2)]),
        text_rope_pos=fixed(torch.arange(TOKENS)),
    ),
    "LatteTransformer3DModel": video.having(patch_size=2, norm_type="ada_norm_single", video_length=FRAMES).given(
        encoder_attention_mask=fixed(None)
    ),
    "LongCatImageTransformer2DModel": flux,
    "LTXVideoTransformer3DModel": flux.given(num_frames=fixed(2), height=fixed(2), width=fixed(4)),
    "LuminaNextDiT2DModel": image.given(
        encoder_mask=padded(torch.int64),
        image_rotary_emb=fixed(torch.complex(*rotary(SIDE, SIDE, 8))),
        cross_attention_kwargs=lambda batch: {},
    ),
    "Lumina2Transformer2DModel": image.given(encoder_attention_mask=padded(torch.bool)),
    "MochiTransformer3DModel": video.given(encoder_attention_mask=padded(torch.bool)),
    "OmniGenTransformer2DModel": image.having(
        num_key_value_heads=2,
        intermediate_size=WIDTH,
        vocab_size=WIDTH,
        pad_token_id=0,
        pos_embed_max_size=SIDE,
        rope_scaling=each([1.0] * 8, "short_factor long_factor"),
    ).given(
        input_ids=lambda batch: torch.randint(WIDTH, (batch, TOKENS)),
        input_img_latents=fixed([]),
        input_image_sizes=fixed({}),
        attention_mask=lambda batch: torch.ones(batch, TOKENS + 1 + PATCHES, TOKENS + 1 + PATCHES),
        position_ids=lambda batch: torch.arange(TOKENS + 1 + PATCHES).repeat(batch, 1),
    ),
    "OvisImageTransformer2DModel": flux,
    "PixArtTransformer2DModel": image,
    "PriorTransformer": Tiny()
    .having(embedding_dim=WIDTH, num_embeddings=TOKENS)
    .given(hidden_states=POOLED, proj_embedding=POOLED, timestep=unet.arguments["timestep"]),
    "PRXTransformer2DModel": image.having(axes_dim=[8, 8]).given(timestep=fractions),
    "QwenImageTransformer2DModel": qwen,
    "SanaTransformer2DModel": sana,
    "SanaVideoTransformer3DModel": video,
    "SD3Transformer2DModel": image.having(num_layers=2, pos_embed_max_size=SIDE),
    "SkyReelsV2Transformer3DModel": video,
    "StableAudioDiTModel": Tiny(
        each(WIDTH, "time_proj_dim global_states_input_dim cross_attention_input_dim")
        | {"num_key_value_attention_heads": 2}
    ).given(
        hidden_states=noise(CHANNELS, PATCHES),
        timestep=fractions,
        global_hidden_states=noise(1, WIDTH),
        rotary_embedding=fixed(rotary(PATCHES + 1, 8)),
        encoder_attention_mask=fixed(None),
    ),
    "Transformer2DModel": image,
    "TransformerTemporalModel": image.having(cross_attention_dim=None).given(
        encoder_hidden_states=fixed(None), num_frames=lambda batch: batch
    ),
    "WanTransformer3DModel": video,
    "WanVACETransformer3DModel": video.having(vace_layers=[0], vace_in_channels=CHANNELS).given(
        control_hidden_states=VIDEO
    ),
    "ZImageTransformer2DModel": Tiny()
    .having(axes_lens=(64, 16, 16))
    .given(
        x=lambda batch: list(noise(CHANNELS, 1, SIDE, SIDE)(batch)),
        t=fractions,
        cap_feats=lambda batch: list(TEXT(batch)),
    ),
}

CONTROLNETS = {
    "ControlNetModel": unet,
    "ControlNetUnionModel": unet.having(
        addition_time_embed_dim=8, num_control_type=2, num_trans_channel=16, num_proj_channel=16
    ).given(
        controlnet_cond=lambda batch: [unet.arguments["controlnet_cond"](batch)],
        control_type=sizes,
        control_type_idx=fixed([0]),
    ),
    "FluxControlNetModel": flux.given(controlnet_cond=SEQUENCE),
    "HunyuanDiT2DControlNetModel": hunyuan_dit.having(transformer_num_layers=4).given(controlnet_cond=IMAGE),
    "QwenImageControlNetModel": qwen.given(controlnet_cond=noise(PATCHES, 16)),
    "SanaControlNetModel": sana.given(controlnet_cond=IMAGE),
    "SD3ControlNetModel": image.having(pos_embed_max_size=SIDE).given(controlnet_cond=IMAGE),
    "SparseControlNetModel": motion.given(controlnet_cond=VIDEO, conditioning_mask=noise(1, FRAMES, SIDE, SIDE)),
    "T2IAdapter": Tiny().having(channels=(8, 16), downscale_factor=2).given(x=IMAGE),
    "UNetControlNetXSModel": unet.having(
        ctrl_block_out_channels=(8, 8), ctrl_max_norm_num_groups=4, ctrl_num_attention_heads=2
    ),
}

vae = Tiny(
    each(3, "in_channels out_channels")
    | each(64, "sample_size sample_height sample_width")  # or some would decode in tiles
    | each((8, 16), "block_out_channels encoder_block_out_channels decoder_block_out_channels")
    | blocks("DownEncoderBlock2D DownEncoderBlock2D", "UpDecoderBlock2D UpDecoderBlock2D"),
    {"sample": noise(3, SIDE, SIDE)},
)
video_vae = vae.given(sample=noise(3, 5, SIDE, SIDE))
wan_vae = video_vae.having(base_dim=8, dim_mult=[1, 1, 2], temperal_downsample=(True, True))
AUTOENCODERS = {
    "AsymmetricAutoencoderKL": vae.having(down_block_out_channels=(8, 16), up_block_out_channels=(8, 16)),
    "AutoencoderDC": vae.having(
        attention_head_dim=8,
        **each(("ResBlock", "EfficientViTBlock"), "encoder_block_types decoder_block_types"),
        **each((1, 1), "encoder_layers_per_block decoder_layers_per_block"),
    ),
    "AutoencoderKL": vae,
    "AutoencoderKLCogVideoX": video_vae.having(
        temporal_compression_ratio=2, **blocks("CogVideoXDownBlock3D " * 2, "CogVideoXUpBlock3D " * 2)
    ),
    "AutoencoderKLFlux2": vae,
    "AutoencoderKLHunyuanImage": vae.having(block_out_channels=(32, 32), spatial_compression_ratio=2),
    "AutoencoderKLHunyuanVideo": video_vae.having(
        spatial_compression_ratio=2, **blocks("HunyuanVideoDownBlock3D " * 2, "HunyuanVideoUpBlock3D " * 2)
    ),
    "AutoencoderKLLTXVideo": video_vae.having(
        patch_size=2,
        down_block_types=("LTXVideoDownBlock3D",) * 2,
        **each((1, 1, 1), "layers_per_block decoder_layers_per_block"),
        **each((True, False), "spatio_temporal_scaling decoder_spatio_temporal_scaling"),
    ),
    "AutoencoderKLMochi": video_vae.having(
        in_channels=15,
        layers_per_block=(1, 1, 1),
        temporal_expansions=(2,),
        spatial_expansions=(2,),
        **each((32, 32), "encoder_block_out_channels decoder_block_out_channels"),
    ),
    "AutoencoderKLQwenImage": wan_vae.given(sample=noise(3, 1, SIDE, SIDE)),
    "AutoencoderKLTemporalDecoder": vae.having(block_out_channels=(32, 32)).given(num_frames=lambda batch: batch),
    "AutoencoderKLWan": wan_vae,
    "AutoencoderOobleck": Tiny(
        each(8, "encoder_hidden_size decoder_channels")
        | {"decoder_input_channels": 4, "downsampling_ratios": [2], "channel_multiples": [1]},
        {"sample": noise(2, 32)},
    ),
    "AutoencoderTiny": vae.having(
        **each((8, 8), "encoder_block_out_channels decoder_block_out_channels"),
        **each((1, 1), "num_encoder_blocks num_decoder_blocks"),
    ),
    "VQModel": vae,
}

MODELS = UNETS | TRANSFORMERS | CONTROLNETS | AUTOENCODERS


def _taken_by(function, values):
    names = inspect.signature(function).parameters
    return {name: value for name, value in values.items() if name in names}


def model(name):
    """Every weight is random: many classes start their last layers at zero, which would hide all before them."""
    kind = getattr(diffusers, name)
    torch.manual_seed(0)
    made = kind(**_taken_by(kind.__init__, SETTINGS | MODELS[name].settings))
    torch.manual_seed(0)  # again, so that the weights do not depend on how a class starts its own
    for key, weight in made.requires_grad_(False).named_parameters():
        if weight.ndim > 1:
            weight.normal_(std=(2 * weight[0].numel()) ** -0.5)
        else:
            weight.normal_(mean=key.endswith("weight"), std=0.1)  # a norm's weight, or a bias
    return made.eval()


def arguments(name, seed, batch=2):
    makers = _taken_by(getattr(diffusers, name).forward, ARGUMENTS | MODELS[name].arguments)
    torch.manual_seed(seed)
    return {argument: make(batch) for argument, make in makers.items()}
