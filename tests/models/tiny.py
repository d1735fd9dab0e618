"""Tiny configs of every family, with real head sizes."""

import numpy as np

VOCABULARY = 509
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=150).tolist()

COMMON = dict(vocab_size=VOCABULARY, hidden_size=256, num_hidden_layers=2, num_attention_heads=2)
COMMON |= dict(intermediate_size=272, max_position_embeddings=1024, rms_norm_eps=0.05)
COMMON |= dict(bos_token_id=1, eos_token_id=2)
QWEN = COMMON | dict(layer_types=["linear_attention", "full_attention"], num_key_value_heads=1)
QWEN |= dict(linear_num_key_heads=2, linear_num_value_heads=4)
QWEN_MOE = QWEN | dict(num_experts=6, num_experts_per_tok=3, moe_intermediate_size=128)
QWEN_MOE |= dict(shared_expert_intermediate_size=128)
MLA = COMMON | dict(num_key_value_heads=2, n_routed_experts=8, num_experts_per_tok=3)
MLA |= dict(moe_intermediate_size=128, q_lora_rank=144, first_k_dense_replace=1)

CONFIGS = {
    "llama": COMMON | dict(num_attention_heads=4, num_key_value_heads=2),
    "qwen3_5_text": QWEN,
    "qwen3_5_moe_text": QWEN_MOE,
    "qwen3_next": QWEN_MOE,
    "deepseek_v2": MLA | dict(q_lora_rank=None, n_shared_experts=2),
    "deepseek_v3": MLA | dict(n_group=4, topk_group=2),
    "glm4_moe_lite": MLA,
}

YARN = dict(rope_type="yarn", rope_theta=1e3, factor=16.0, original_max_position_embeddings=64)
LLAMA3 = YARN | dict(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0)
