/* The benchmarks' models: the keys of their config.json that decide their sizes and formats. */
#include "client/ctl/bench/models.h"

#define JSON(...) #__VA_ARGS__

/* clang-format off */
#define QWEN JSON(                                                                                 \
    "vocab_size": 248320, "max_position_embeddings": 262144, "rms_norm_eps": 1e-6,                 \
    "head_dim": 256, "full_attention_interval": 4, "linear_num_key_heads": 16,                     \
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},)

/* NVIDIA's: e4m3 for the mixers' large projections, and NVFP4 for the rest of the large ones. */
#define MIXED_PRECISION JSON(                                                                      \
    "quantization_config": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION",           \
        "quantized_layers": {                                                                      \
            "*.linear_attn.in_proj_qkv": {"quant_algo": "FP8"},                                    \
            "*.linear_attn.in_proj_z": {"quant_algo": "FP8"},                                      \
            "*.linear_attn.out_proj": {"quant_algo": "FP8"},                                       \
            "*.self_attn.*_proj": {"quant_algo": "FP8"},                                           \
            "*.mlp.*_proj": {"quant_algo": "W4A16_NVFP4"},                                         \
            "lm_head": {"quant_algo": "W4A16_NVFP4"}}},)

const bench_model bench_models[] = {
    {"qwen3.6-35b-a3b-nvfp4", .config = "{" QWEN MIXED_PRECISION JSON(
        "model_type": "qwen3_5_moe_text", "num_hidden_layers": 40, "hidden_size": 2048,
        "num_attention_heads": 16, "num_key_value_heads": 2, "linear_num_value_heads": 32,
        "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512}), .all_rows = true},
    {"qwen3.5-0.8b", .config = "{" QWEN JSON(
        "model_type": "qwen3_5_text", "num_hidden_layers": 24, "hidden_size": 1024,
        "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16,
        "intermediate_size": 3584, "tie_word_embeddings": true})},
    {"glm-4.7-flash", .config = "{" JSON(
        "model_type": "glm4_moe_lite", "num_hidden_layers": 47, "hidden_size": 2048,
        "vocab_size": 154880, "max_position_embeddings": 202752, "rms_norm_eps": 1e-5,
        "num_attention_heads": 20, "num_key_value_heads": 20, "rope_theta": 1e6,
        "kv_lora_rank": 512, "q_lora_rank": 768, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64,
        "v_head_dim": 256, "first_k_dense_replace": 1, "intermediate_size": 10240,
        "n_routed_experts": 64, "n_shared_experts": 1, "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
        "routed_scaling_factor": 1.8})},
    {"qwen3.6-27b-nvfp4", .config = "{" QWEN MIXED_PRECISION JSON(
        "model_type": "qwen3_5_text", "num_hidden_layers": 64, "hidden_size": 5120,
        "num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48,
        "intermediate_size": 17408})},
    {"tiny", .config = "{" MIXED_PRECISION JSON(
        "model_type": "qwen3_5_moe_text", "num_hidden_layers": 2, "hidden_size": 128,
        "vocab_size": 1024, "max_position_embeddings": 65536, "full_attention_interval": 2,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64,
        "linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_experts": 16,
        "num_experts_per_tok": 2, "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64}), .all_rows = true, .tiny = true},
    {0},
};
/* clang-format on */
