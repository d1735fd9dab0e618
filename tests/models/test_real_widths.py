"""A few layers of each benchmark model, at its widths and in its formats, after a long prompt."""

import os
import shutil

import numpy as np
import pytest
from exports import fp8_tensor, make, modelopt_nvfp4, reference, save, torch
from measure import assert_repeatable, assert_right, errors

PROMPT, CHECKED, STEPS, REPEATS = 8192, 192, 64, 10_000

QWEN = dict(
    vocab_size=248320, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"]
)
QWEN |= dict(rope_parameters=dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25))
QWEN |= dict(max_position_embeddings=262144, linear_num_key_heads=16)
NVIDIA = {"in_proj_[ab]": None, "attn.*proj": fp8_tensor, "proj|lm_head": modelopt_nvfp4}
MODELS = {
    "qwen3.6-35b-a3b-nvfp4": ("qwen3_5_moe_text", QWEN, NVIDIA),  # transformers' defaults are its
    "qwen3.5-0.8b": (
        "qwen3_5_text",
        QWEN
        | dict(
            hidden_size=1024,
            intermediate_size=3584,
            num_attention_heads=8,
            num_key_value_heads=2,
            linear_num_value_heads=16,
            tie_word_embeddings=True,
        ),
        {},
    ),
    # With a part of its vocabulary, which would otherwise be most of the test.
    "qwen3.6-27b-nvfp4": (
        "qwen3_5_text",
        QWEN
        | dict(
            hidden_size=5120,
            intermediate_size=17408,
            num_attention_heads=24,
            num_key_value_heads=4,
            linear_num_value_heads=48,
            vocab_size=32768,
        ),
        NVIDIA,
    ),
    "glm-4.7-flash": (
        "glm4_moe_lite",
        dict(num_hidden_layers=2, rope_parameters=dict(rope_type="default", rope_theta=1e6)),
        {},
    ),
}


@pytest.mark.cuda
@pytest.mark.skipif(
    os.environ.get("DECODED_TEST_BACKEND", "cpu") == "cpu" or not torch.cuda.is_available(),
    reason="needs a GPU, for PyTorch and as DECODED_TEST_BACKEND",
)
@pytest.mark.parametrize("name", MODELS)
def test_a_benchmark_model(add, tmp_path, name, device="cuda"):
    family, settings, formats = MODELS[name]
    with torch.device(device):
        original = make(family, settings)
        save(original, tmp_path, formats)
    tokens = np.random.default_rng(0).integers(original.config.vocab_size, size=PROMPT + STEPS)
    exact, bf16_errors = reference(original, tokens.tolist(), CHECKED + STEPS)
    del original
    torch.cuda.empty_cache()
    model = add(tmp_path, pool_tokens=2 * PROMPT)
    shutil.rmtree(tmp_path)

    with model.sequence() as sequence:
        sequence.feed(tokens[: PROMPT - CHECKED].tolist())
        got = [sequence.feed(tokens[PROMPT - CHECKED : PROMPT].tolist(), logits="all")]
        got += [sequence.feed([int(token)], logits="all") for token in tokens[PROMPT:]]
        assert_repeatable(sequence, int(tokens[0]), REPEATS)
    assert_right(np.concatenate(got), exact, bf16_errors, name)
    decoding = errors(np.concatenate(got[1:]), exact[CHECKED:])  # too few for a 90th percentile
    assert np.median(decoding) <= 1.5 * np.median(bf16_errors)
