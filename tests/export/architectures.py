"""Small random models of `transformers` and `timm`, each with inputs of any batch and length."""

import inspect
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import torch

TRANSFORMERS = {
    "AutoModelForCausalLM": (
        "gpt2 llama qwen3 qwen2 mistral gemma gemma2 gemma3_text phi phi3 olmo olmo2 granite "
        "cohere stablelm starcoder2 smollm3 glm4 helium gpt_neo gpt_neox gptj gpt_bigcode codegen "
        "opt bloom falcon mpt xglm biogpt ctrl openai-gpt persimmon nemotron mixtral qwen3_moe "
        "olmoe gpt_oss deepseek_v3 mamba mamba2 lfm2"
    ),
    "AutoModel": (
        "bert roberta distilbert albert electra deberta deberta-v2 mpnet modernbert convbert "
        "mobilebert roformer squeezebert esm funnel fnet vit deit beit dinov2 swin swinv2 convnext "
        "convnextv2 resnet regnet mobilenet_v2 mobilevit poolformer segformer cvt levit focalnet "
        "clip siglip wav2vec2 hubert audio-spectrogram-transformer"
    ),
    "AutoModelForSeq2SeqLM": "t5 mt5 umt5 bart mbart marian pegasus m2m_100 blenderbot-small",
    "AutoModelForSpeechSeq2Seq": "whisper speech_to_text",
}
TIMM = [
    "resnet10t",
    "resnext26ts",
    "seresnext26d_32x4d",
    "resnest14d",
    "res2net50_48w_2s",
    "skresnet18",
    "regnety_002",
    "densenet121",
    "dla34",
    "dpn68",
    "efficientnet_b0",
    "tf_efficientnetv2_b0",
    "mobilenetv3_small_050",
    "mobilenetv4_conv_small",
    "ghostnet_050",
    "rexnet_100",
    "repvgg_a0",
    "mobileone_s0",
    "convnext_atto",
    "convnextv2_atto",
    "inception_next_atto",
    "nf_regnet_b0",
    "cs3darknet_s",
    "ese_vovnet19b_dw",
    "vit_tiny_patch16_224",
    "deit_tiny_distilled_patch16_224",
    "eva02_tiny_patch14_224",
    "cait_xxs24_224",
    "xcit_nano_12_p16_224",
    "pit_ti_224",
    "swin_tiny_patch4_window7_224",
    "pvt_v2_b0",
    "poolformer_s12",
    "gmlp_ti16_224",
    "mobilevit_xxs",
    "edgenext_xx_small",
    "levit_128s",
    "efficientvit_b0",
    "coatnet_pico_rw_224",
    "fastvit_t8",
]
LIGHTER = {"cait": {"depth": 2}, "gmlp": {}, "swin": {"depths": (2, 2, 2, 2), "embed_dim": 24}}
LIGHTER |= {name: {"depth": 2} for name in ("vit", "deit", "eva02", "xcit")}

SMALL = {
    "vocab_size": 96,
    "hidden_size d_model n_embd dim embedding_size pooler_hidden_size word_embed_proj_dim": 32,
    "intermediate_size d_ff ffn_dim n_inner hidden_dim d_inner dff encoder_ffn_dim": 48,
    "decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size": 48,
    "num_hidden_layers num_layers n_layer n_layers num_decoder_layers encoder_layers": 2,
    "decoder_layers num_key_value_heads num_experts_per_tok": 2,
    "num_attention_heads num_heads n_head n_heads encoder_attention_heads": 4,
    "decoder_attention_heads num_local_experts num_experts n_routed_experts rotary_dim": 4,
    "head_dim d_kv d_head num_mel_bins": 8,
    "sliding_window window_size local_attention": 4,
    "pad_token_id": 0,
    "bos_token_id decoder_start_token_id cls_token_id": 1,
    "eos_token_id sep_token_id": 2,
    "image_size": 32,
    "patch_size": 8,
    "encoder_layerdrop decoder_layerdrop layerdrop mask_time_prob": 0.0,
}
_STAGES = {"depths": [1, 2], "hidden_sizes": [16, 24], "num_stages": 2, "patch_size": 4}
_SWIN = {"depths": [2, 2], "num_heads": [2, 4], "embed_dim": 16, "patch_size": 2}
_SPEECH = {"conv_dim": [16, 16], "conv_stride": [4, 2], "conv_kernel": [8, 3]}
_SPEECH |= {"num_conv_pos_embeddings": 16}
SETTINGS = {
    **dict.fromkeys(("convnext", "convnextv2"), _STAGES),
    **dict.fromkeys(("swin", "swinv2"), _SWIN),
    **dict.fromkeys(("wav2vec2", "hubert"), _SPEECH),
    "resnet": {"depths": [1, 2], "hidden_sizes": [16, 24]},
    "regnet": {"depths": [1, 2], "hidden_sizes": [16, 24], "groups_width": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "deepseek_v3": {
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
    },
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "esm": {"vocab_size": 96, "position_embedding_type": "rotary"},
    "funnel": {"block_sizes": [1, 1], "architectures": ["FunnelModel"]},
    "mobilenet_v2": {"depth_multiplier": 0.25, "image_size": 64},
    "mobilevit": {"hidden_sizes": [16, 24, 32], "patch_size": 2, "image_size": 128},
    "poolformer": {"depths": [1] * 4, "hidden_sizes": [8, 16, 24, 32], "image_size": 64},
    "segformer": {"depths": [1] * 4, "hidden_sizes": [8, 16, 40, 32], "image_size": 64},
    "cvt": {"depth": [1, 2, 3], "embed_dim": [8, 24, 24]},
    "levit": {"depths": [1] * 3, "hidden_sizes": [32, 48, 64], "patch_size": 16, "image_size": 64},
    "focalnet": {"depths": [1] * 4, "embed_dim": 8, "patch_size": 2},
    "audio-spectrogram-transformer": {"max_length": 28, "num_mel_bins": 18},
    "whisper": {"max_source_positions": 12, "begin_suppress_tokens": None},
    "speech_to_text": {"input_feat_per_channel": 8, "conv_channels": 16},
}


def _shrunk(kind, own):
    """The settings of a configuration class that make its model small."""
    default = kind()
    found = {
        name: value
        for names, value in SMALL.items()
        for name in names.split()
        if name in inspect.signature(kind).parameters
        and isinstance(getattr(default, name, None), int | float | None)
    }
    for name in kind.sub_configs:
        if name in ("text_config", "vision_config"):
            found[name] = _shrunk(type(getattr(default, name)), {})
    return found | own


def stirred(module):
    """`module` with weights that hide no mistake, as zeros, ones and tiny scales would."""
    with torch.no_grad():
        for name, x in module.state_dict(keep_vars=True).items():
            if isinstance(x, torch.nn.Parameter) or name.endswith("running_mean"):
                x.add_(0.05 * torch.randn_like(x) * (x.ndim < 2 or x.std().item() < 0.03))
    return module.eval()


def without_dropout(config):
    for name, value in vars(config).items():
        if isinstance(value, float) and "drop" in name:
            setattr(config, name, 0.0)
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name), "sub_configs"):
            without_dropout(part)
    return config


def transformer(name, *, dropout=True, **settings):
    """The model, and a function from a batch size and a length to its keyword arguments."""
    import transformers

    auto = next(auto for auto, names in TRANSFORMERS.items() if name in names.split())
    kind = transformers.CONFIG_MAPPING[name]
    config = kind(**_shrunk(kind, SETTINGS.get(name, {}) | settings))
    config.decoder_start_token_id = 1
    torch.manual_seed(0)
    model = getattr(transformers, auto).from_config(config if dropout else without_dropout(config))
    takes = inspect.signature(model.forward).parameters

    def inputs(batch, length):
        rng, given = torch.Generator().manual_seed(length), {}
        if "input_ids" in takes:
            given["input_ids"] = torch.randint(3, 96, (batch, length), generator=rng)
            given["attention_mask"] = torch.ones(batch, length, dtype=torch.long)
            given["attention_mask"][-1, length - length // 3 :] = 0
        if "pixel_values" in takes:
            side = getattr(getattr(config, "vision_config", config), "image_size", 32)
            given["pixel_values"] = torch.randn(batch, 3, side, side, generator=rng)
        if "input_values" in takes:
            shape = (28, 18) if name.startswith("audio") else (length * 20,)
            given["input_values"] = torch.randn(batch, *shape, generator=rng)
        if "input_features" in takes:
            shape = (8, 24) if name == "whisper" else (length * 3, 8)
            given["input_features"] = torch.randn(batch, *shape, generator=rng)
        if "decoder_input_ids" in takes:
            given["decoder_input_ids"] = torch.randint(3, 96, (batch, length - 2), generator=rng)
        return given | ({"use_cache": False} if "use_cache" in takes or "Causal" in auto else {})

    return stirred(model), inputs


class _NoTorchvision:
    """timm imports torchvision for its data loaders and for one class that no model here uses."""

    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.startswith("torchvision") else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def absent(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return mock.Mock() if name == "InterpolationMode" else type(name, (), {})

        module.__getattr__ = absent


def vision(name):
    """The same for a model of timm."""
    with mock.patch.object(sys, "meta_path", [*sys.meta_path, _NoTorchvision()]):
        import timm

    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=10, **LIGHTER.get(name.split("_")[0], {}))
    fixed = model.pretrained_cfg.get("fixed_input_size")

    def inputs(batch, length):
        side = model.pretrained_cfg["input_size"][-1] if fixed else 64
        return {
            "x": torch.randn(batch, 3, side, side, generator=torch.Generator().manual_seed(length))
        }

    return stirred(model), inputs
