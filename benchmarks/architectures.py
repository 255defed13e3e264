"""Architectures from transformers, timm and diffusers, in reduced sizes and with random weights.

Each entry of ARCHITECTURES makes a module and the keyword arguments to call it with.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Arguments = dict[str, Any]
Made = tuple[nn.Module, Arguments]
ARCHITECTURES: dict[str, Callable[[], Made]] = {}

# A configuration takes those of these settings that it has.
SMALL: Arguments = {
    **dict.fromkeys("hidden_size d_model n_embd dim emb_dim projection_dim".split(), 32),
    **dict.fromkeys(
        """intermediate_size d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim d_inner
        moe_intermediate_size ffn_hidden_size intermediate_size_mlp""".split(),
        48,
    ),
    **dict.fromkeys(
        """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers
        num_decoder_layers""".split(),
        1,
    ),
    **dict.fromkeys(
        """num_attention_heads num_heads n_head n_heads encoder_attention_heads
        decoder_attention_heads num_key_value_heads""".split(),
        2,
    ),
    **dict.fromkeys("head_dim d_kv d_head embedding_size".split(), 16),
    **dict.fromkeys("num_local_experts num_experts n_routed_experts".split(), 4),
    "num_experts_per_tok": 2,
    "vocab_size": 99,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "image_size": 32,
    "patch_size": 8,
    "use_cache": False,
}


def text() -> Arguments:
    mask = (torch.arange(12) < torch.tensor([[12], [9]])).long()
    return {"input_ids": torch.randint(3, 90, (2, 12)), "attention_mask": mask}


def target() -> Arguments:
    return {"decoder_input_ids": torch.randint(3, 90, (2, 5))}


def translation() -> Arguments:
    return text() | target()


def image(side: int = 32) -> Arguments:
    return {"pixel_values": torch.randn(2, 3, side, side)}


def captioned() -> Arguments:
    return text() | image()


def sound() -> Arguments:
    return {"input_values": torch.randn(2, 400)}


def _reduced(kind: Any, **settings: Any) -> Any:
    """A configuration of transformers. A setting that is a dict is for one of its parts."""
    default = kind()
    own = {
        name: size
        for name, size in SMALL.items()
        if isinstance(vars(default).get(name), int) and name not in settings
    }
    for name in kind.sub_configs:
        if (part := getattr(default, name, None)) is not None and name not in settings:
            own[name] = _reduced(type(part)).to_dict()
    return kind(**own, **settings)


def transformer(names: str, inputs: Callable[[], Arguments], **settings: Any) -> None:
    def make(name: str) -> Made:
        import transformers

        kind = getattr(transformers, name)
        return kind(_reduced(kind.config_class, **settings)), inputs()

    for name in names.split():
        ARCHITECTURES[f"transformers/{name}"] = functools.partial(make, name)


transformer(
    """BertModel RobertaModel DistilBertModel AlbertModel DebertaV2Model MPNetModel RoFormerModel
    ModernBertModel ConvBertModel""",
    text,
)
transformer(
    """GPT2LMHeadModel LlamaForCausalLM Qwen3ForCausalLM Gemma3ForCausalLM Phi3ForCausalLM
    GPTNeoXForCausalLM BloomForCausalLM OPTForCausalLM FalconForCausalLM CohereForCausalLM
    MambaForCausalLM""",
    text,
)
transformer("MixtralForCausalLM GptOssForCausalLM Llama4ForCausalLM", text)
transformer("GPTJForCausalLM", text, rotary_dim=8)
transformer(
    "DeepseekV2ForCausalLM",
    text,
    kv_lora_rank=16,
    q_lora_rank=16,
    qk_rope_head_dim=8,
    qk_nope_head_dim=8,
    v_head_dim=16,
    head_dim=8,
    first_k_dense_replace=1,
)
transformer("Mamba2ForCausalLM", text, num_heads=4, n_groups=1, state_size=8, chunk_size=4)
transformer(
    "Qwen3NextForCausalLM",
    text,
    linear_key_head_dim=8,
    linear_value_head_dim=8,
    linear_num_key_heads=2,
    linear_num_value_heads=2,
    shared_expert_intermediate_size=16,
)
transformer("T5Model BartModel M2M100Model", translation)
transformer("BeitModel Dinov2Model", image)
transformer("ViTModel", lambda: image(48) | {"interpolate_pos_encoding": True})
transformer(
    "SwinModel Swinv2Model",
    image,
    embed_dim=16,
    patch_size=2,
    window_size=4,
    depths=[2],
    num_heads=[2],
)
transformer(
    "ConvNextV2Model", image, num_stages=2, depths=[1, 1], hidden_sizes=[8, 16], patch_size=4
)
transformer("ResNetModel", image, depths=[1, 1], hidden_sizes=[16, 32])
transformer(
    "SegformerForSemanticSegmentation",
    image,
    depths=[1] * 4,
    hidden_sizes=[8] * 4,
    num_attention_heads=[1] * 4,
    sr_ratios=[4, 2, 1, 1],
    decoder_hidden_size=8,
)
transformer(
    "YolosForObjectDetection", lambda: image(48), image_size=[32, 32], num_detection_tokens=4
)
transformer("CLIPModel SiglipModel", captioned)
transformer("VideoMAEModel", lambda: {"pixel_values": torch.randn(2, 4, 3, 32, 32)}, num_frames=4)
transformer(
    "Wav2Vec2Model WavLMModel",
    sound,
    conv_dim=[16, 16],
    conv_stride=[5, 2],
    conv_kernel=[10, 3],
    num_conv_pos_embeddings=8,
    num_conv_pos_embedding_groups=2,
)
transformer(
    "WhisperModel",
    lambda: target() | {"input_features": torch.randn(2, 8, 40)},
    num_mel_bins=8,
    max_source_positions=20,
)
_BACKBONE = {
    "model_type": "resnet",
    "embedding_size": 8,
    "depths": [1, 1],
    "hidden_sizes": [32, 32],
    "out_indices": [1, 2],
}
transformer("DetrModel", image, backbone_config=_BACKBONE, num_queries=5)
transformer(
    "DeformableDetrModel", image, backbone_config=_BACKBONE, num_queries=5, num_feature_levels=2
)


def vision(name: str, side: int = 32, **settings: Any) -> None:
    """A registered model, or a class whose registered models all fix their sizes."""

    def make() -> Made:
        import timm

        registered = functools.partial(timm.create_model, name)
        kind = registered if timm.is_model(name) else getattr(timm.models, name)
        return kind(num_classes=10, **settings), {"x": torch.randn(2, 3, side, side)}

    ARCHITECTURES[f"timm/{name}"] = make


_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 1, "num_heads": 2}
vision("vit_tiny_patch16_224", 48, dynamic_img_size=True, **_VIT)
vision("eva02_tiny_patch14_224", **_VIT)
vision("cait_xxs24_224", depth_token_only=1, **_VIT)
vision("xcit_nano_12_p8_224", cls_attn_layers=1, **_VIT)
vision("convit_tiny", local_up_to_layer=1, **_VIT | {"depth": 2, "embed_dim": 16})
vision("MlpMixer", img_size=32, patch_size=8, embed_dim=32, num_blocks=1)
vision(
    "VOLO",
    64,
    img_size=64,
    layers=(1, 1),
    embed_dims=(16, 32),
    num_heads=(2, 2),
    stem_hidden_dim=8,
)
vision("MetaFormer", depths=(1, 1), dims=(8, 16))
vision("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16))
vision("FocalNet", depths=(1, 1), embed_dim=8)
vision(
    "pvt_v2_b2_li",
    depths=(1, 1),
    embed_dims=(8, 16),
    num_heads=(1, 2),
    sr_ratios=(2, 1),
    mlp_ratios=(2, 2),
)
vision("hiera_tiny_224", 64, img_size=(64, 64), embed_dim=8, stages=(1, 1, 1, 1))
vision("resnetblur18", layers=(1, 1, 1, 1), channels=(8, 8, 16, 16))
vision("densenet121", growth_rate=4, block_config=(2, 2))
for _name in "test_efficientnet test_efficientnet_evos test_nfnet test_byobnet".split():
    vision(_name)


def diffusion(name: str, inputs: Callable[[], Arguments], **settings: Any) -> None:
    def make() -> Made:
        import diffusers

        return getattr(diffusers, name)(**settings), inputs()

    ARCHITECTURES[f"diffusers/{name}"] = make


def noised(name: str, *shape: int, words: int = 0) -> Arguments:
    arguments = {name: torch.randn(2, *shape), "timestep": torch.tensor([3, 7])}
    return arguments | ({"encoder_hidden_states": torch.randn(2, 5, words)} if words else {})


_BLOCKS = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 4}
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "in_channels": 4}
diffusion(
    "UNet2DModel",
    lambda: noised("sample", 3, 8, 8),
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    **_BLOCKS | {"block_out_channels": (8, 8)},
)
diffusion(
    "UNet2DConditionModel",
    lambda: noised("sample", 4, 8, 8, words=8),
    down_block_types=("CrossAttnDownBlock2D",),
    up_block_types=("UpBlock2D",),
    mid_block_type=None,
    cross_attention_dim=8,
    attention_head_dim=2,
    **_BLOCKS,
)
diffusion("AutoencoderKL", lambda: {"sample": torch.randn(2, 3, 8, 8)}, **_BLOCKS)
diffusion("VQModel", lambda: {"sample": torch.randn(2, 3, 8, 8)}, num_vq_embeddings=32, **_BLOCKS)
diffusion(
    "DiTTransformer2DModel",
    lambda: noised("hidden_states", 4, 8, 8) | {"class_labels": torch.tensor([1, 2])},
    sample_size=8,
    **_HEADS,
)
diffusion(
    "PixArtTransformer2DModel",
    lambda: noised("hidden_states", 4, 8, 8, words=8),
    sample_size=8,
    cross_attention_dim=16,
    caption_channels=8,
    **_HEADS,
)
diffusion(
    "SD3Transformer2DModel",
    lambda: noised("hidden_states", 4, 8, 8, words=8) | {"pooled_projections": torch.randn(2, 8)},
    sample_size=8,
    joint_attention_dim=8,
    caption_projection_dim=16,
    pooled_projection_dim=8,
    **_HEADS,
)
diffusion(
    "FluxTransformer2DModel",
    lambda: (
        noised("hidden_states", 6, 4, words=8)
        | {
            "pooled_projections": torch.randn(2, 8),
            "img_ids": torch.rand(6, 3),
            "txt_ids": torch.zeros(5, 3),
        }
    ),
    num_single_layers=1,
    joint_attention_dim=8,
    pooled_projection_dim=8,
    axes_dims_rope=(2, 2, 4),
    **_HEADS,
)
diffusion(
    "QwenImageTransformer2DModel",
    lambda: noised("hidden_states", 4, 4, words=8) | {"img_shapes": [(1, 2, 2)] * 2},
    joint_attention_dim=8,
    axes_dims_rope=(2, 2, 4),
    **_HEADS,
)
diffusion(
    "WanTransformer3DModel",
    lambda: noised("hidden_states", 4, 2, 4, 4, words=8),
    text_dim=8,
    freq_dim=8,
    ffn_dim=16,
    rope_max_seq_len=8,
    **_HEADS,
)
diffusion(
    "SanaTransformer2DModel",
    lambda: noised("hidden_states", 4, 4, 4, words=8),
    num_cross_attention_heads=2,
    cross_attention_head_dim=8,
    cross_attention_dim=16,
    caption_channels=8,
    sample_size=4,
    **_HEADS,
)


def build(name: str) -> Made:
    """In evaluation. No parameter is left all zero, which would hide the ops that feed it."""
    torch.manual_seed(0)
    model, arguments = ARCHITECTURES[name]()
    with torch.no_grad():
        for parameter in model.parameters():
            if (parameter.abs() < 1e-4).all():
                parameter.normal_(0, 0.1)
    return model.eval(), arguments
