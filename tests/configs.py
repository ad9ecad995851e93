"""A tiny config for any mlx-lm architecture: sizes by field name, then what particular architectures need."""

import dataclasses
import importlib
import pkgutil

import mlx_lm.models

VOCAB, LAYERS, WIDTH, WINDOW = 320, 4, 64, 12
MIXED = ["sliding_attention", "full_attention"] * 2


def _each(value, names):
    return dict.fromkeys(names.split(), value)


SIZES = {
    **_each(VOCAB, "vocab_size num_vocab vocab_size_per_layer_input"),
    **_each(LAYERS, "num_hidden_layers n_layer n_layers num_layers num_transformer_layers"),
    **_each(WIDTH, "hidden_size n_embd d_model model_dim block_dim dim_model_base kv_lora_rank q_lora_rank"),
    **_each(128, "intermediate_size dense_intermediate_size ff_intermediate_size ffn_hidden_size hidden_dim n_inner"),
    **_each(64, "moe_intermediate_size expert_ffn_hidden_size intermediate_size_mlp shared_expert_intermediate_size"),
    **_each(64, "shared_intermediate_size share_expert_dim moe_shared_expert_intermediate_size mamba_d_ssm"),
    **_each(4, "num_attention_heads n_head n_heads num_heads linear_num_value_heads mamba_num_heads mamba_n_heads"),
    **_each(2, "num_key_value_heads num_kv_heads n_kv_heads linear_num_key_heads num_attention_groups index_n_heads"),
    **_each(16, "head_dim kv_channels qk_nope_head_dim qk_rope_head_dim v_head_dim hidden_size_per_head rotary_dim"),
    **_each(16, "linear_key_head_dim linear_value_head_dim mamba_head_dim mamba_d_head mamba_d_state ssm_state_size"),
    **_each(16, "state_size global_head_dim hidden_size_per_layer_input swa_head_dim swa_v_head_dim laurel_rank"),
    **_each(16, "a_low_rank_dim decay_low_rank_dim gate_low_rank_dim v_low_rank_dim query_pre_attn_scalar"),
    **_each(32, "index_head_dim"),
    **_each(4, "n_routed_experts num_experts num_local_experts moe_num_experts"),
    **_each(2, "num_experts_per_tok moe_topk"),
    **_each(WINDOW, "sliding_window sliding_window_size attention_window_size window_size attention_chunk_size"),
    **_each(1024, "max_position_embeddings n_positions n_ctx model_max_length original_max_position_embeddings"),
}
# Used only where a field has no default.
REQUIRED = {
    **_each(1e-5, "rms_norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon norm_eps"),
    **_each(10000.0, "rope_theta rotary_emb_base swa_rope_theta rope_local_base_freq"),
    **_each(False, "attention_bias mlp_bias use_bias conv_bias mamba_proj_bias tie_word_embeddings use_cla post_norm"),
    **_each(True, "norm_topk_prob use_conv_bias use_qk_norm qk_norm use_qkv_bias use_expert_bias use_mixed_mlp_moe"),
    **_each(True, "mla_scale_kv_lora mla_scale_q_lora linear_allow_neg_eigval altup_correct_scale"),
    **_each(1, "decoder_sparse_step first_k_dense_replace n_group topk_group n_groups n_shared_experts moe_layer_freq"),
    **_each(1, "num_shared_experts num_shared_expert num_dense_layers interleave_moe_layer_step group_norm_size"),
    **_each(1.0, "attention_multiplier embedding_multiplier logits_scaling residual_multiplier routed_scaling_factor"),
    **_each(1.0, "scale_depth scale_emb"),
    **_each(0.5, "partial_rotary_factor rotary_pct"),
    **_each(4, "conv_kernel linear_conv_kernel_dim mamba_d_conv conv1d_width conv_L_cache time_step_rank"),
    **_each(2, "layer_group_size mamba_expand zero_expert_num conv_window num_kv_shared_layers"),
    **_each(None, "rope_scaling"),
    "mlp_only_layers": [],
    "layer_types": MIXED,
    "rope_parameters": {"rope_theta": 10000.0, "rope_type": "default"},
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
_ROPE = {"rope_theta": 10000.0, "rope_type": "default"}
BY_KIND = {"rope_parameters": {"full_attention": _ROPE, "sliding_attention": _ROPE}, "layer_types": MIXED}
_SCALED = {"rope_parameters": _ROPE | {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 8}}
_KDA = {"linear_attn_config": {"num_heads": 4, "head_dim": 16, "short_conv_kernel_size": 4, "kda_layers": [1, 3]}}
_HYBRID = {"full_attention_interval": 2}
PARTICULAR = {
    "afm7": {"num_kv_reuse_layers": 1},
    "baichuan_m1": {"sliding_window_layers": [0, 2]},
    "bailing_moe_v3": {"n_group": 1, "topk_group": 1},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 10000.0},
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 256}},
    "deepseek_v32": {"index_topk": 8},
    "exaone4": {"sliding_window_pattern": "LG"},
    "exaone_moe": {"is_moe_layer": [False, True, True, True]},
    "gemma3_text": {"sliding_window_pattern": 2},
    "gemma3n": {
        "final_logit_softcapping": 30.0,
        "activation_sparsity_pattern": [0.5, 0, 0, 0],
        "altup_num_inputs": 2,
        "altup_coef_clip": 120.0,
        "altup_active_idx": 0,
    },
    "gemma4_text": {"sliding_window_pattern": 2, "num_kv_shared_layers": 2},
    "glm_moe_dsa": {"index_topk": 8},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"] * 2,
        **{"mamba_d_conv": 4, "mamba_n_groups": 1, "mamba_conv_bias": True, "mamba_proj_bias": False},
    },
    "hunyuan": {"cla_share_factor": 2, "rope_scaling": {"alpha": 10.0, "factor": 1.0, "type": "dynamic"}},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2, "expert_layer_offset": 1, "expert_layer_period": 2},
    "kimi_k3": _KDA | {"num_experts_per_token": 2},
    "kimi_linear": _KDA,
    "lfm2": {"block_multiple_of": 64, "block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": False}
    | {"full_attn_idxs": [1, 3], "block_ff_dim": 128},
    "lfm2_moe": {"full_attn_idxs": [1, 3]},
    "lille-130m": {"block_size": 1024},
    "llama4": {"num_experts_per_tok": 1},
    "llama4_text": {"no_rope_layers": [1, 1, 1, 0]},
    "longcat_flash": {"attention_method": "MLA", "zero_expert_type": "identity"},
    "mamba2": {"time_step_limit": [0.001, 100.0]},
    "mellum": BY_KIND,
    "mimo_v2_flash": {
        **{"hybrid_layer_pattern": [0, 1, 0, 1], "moe_layer_freq": [0, 1, 1, 1]},
        **{"add_swa_attention_sink_bias": True, "add_full_attention_sink_bias": False},
        **{"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2},
    },
    "minicpm3": {"rope_scaling": {"original_max_position_embeddings": 1024}},
    "ministral3": _SCALED,
    "mistral4": _SCALED,
    "muse_spark": {
        **{"post_norm_eps": 1e-5, "layer_rope_theta": [10000.0] * LAYERS, "final_logit_softcapping": 30.0},
        **{"output_multiplier": 1.0, "moe_hidden_size": 64},
    },
    "nemotron": {"hidden_act": "relu2"},
    "nemotron-nas": {"block_configs": [{"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 2.0}}] * LAYERS},
    "nemotron_h": {"hybrid_override_pattern": "M*-M"},
    "openelm": {
        **{"ffn_dim_divisor": 64, "ffn_multipliers": [1.0] * LAYERS},
        **{"num_query_heads": [4] * LAYERS, "num_kv_heads": [2] * LAYERS},
    },
    "phi3small": {"dense_attention_every_n_layers": 2, "gegelu_limit": 20.0, "vocab_size": 100352},
    "plamo": {"n_shared_head": 2},
    "qwen3": {"rope_theta": 10000.0},
    "qwen3_5": _HYBRID,
    "qwen3_next": _HYBRID,
    "recurrent_gemma": {"logits_soft_cap": 30.0, "block_types": ["recurrent", "attention"], "num_key_value_heads": 1},
    "seed_oss": {"tie_word_embeddings": False},
    "spark2_5": BY_KIND,
    "step3p5": {"moe_top_k": 2},
}
# Wrappers, and the architecture of the text model inside each.
TEXT = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "lfm2-vl": "lfm2",
    "mistral3": "llama",
    "pixtral": "llama",
    "qwen2_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}
_SAME_TEXT = {"qwen3_5_moe": "qwen3_5", "prism_hadamard_qwen35": "qwen3_5"}


def architectures():
    names = [module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__) if module.name != "olmo"]
    return [name for name in names if hasattr(importlib.import_module(f"mlx_lm.models.{name}"), "Model")]


def _filled(kind):
    config = {}
    for field in dataclasses.fields(kind):
        if field.name in SIZES:
            config[field.name] = SIZES[field.name]
        elif field.name in REQUIRED and field.default is field.default_factory is dataclasses.MISSING:
            config[field.name] = REQUIRED[field.name]
    return config


def tiny_config(name):
    if name in _SAME_TEXT:
        return tiny_config(_SAME_TEXT[name]) | {"model_type": name}
    module = importlib.import_module(f"mlx_lm.models.{name}")
    config = _filled(module.ModelArgs)
    if name not in TEXT and "text_config" not in {field.name for field in dataclasses.fields(module.ModelArgs)}:
        return config | {"model_type": name} | PARTICULAR.get(name, {})
    if name in TEXT:
        text = tiny_config(TEXT[name])
    else:
        kinds = [kind for key, kind in vars(module).items() if "Text" in key and dataclasses.is_dataclass(kind)]
        text = _filled(kinds[0]) | {"model_type": name}
    return config | {"model_type": name, "text_config": text | PARTICULAR.get(name, {})}
