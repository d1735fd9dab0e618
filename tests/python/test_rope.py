"""decoded.rope against transformers."""

import numpy as np
import pytest

import decoded
from decoded import rope

YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
PARAMETERS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 2.5, "partial_rotary_factor": 0.25},
    YARN,
    {**YARN, "mscale": 1.0, "mscale_all_dim": 0.707, "beta_fast": 16, "beta_slow": 2},
    {**YARN, "attention_factor": 1.5, "truncate": False, "partial_rotary_factor": 0.5},
    LLAMA3,
]


@pytest.mark.parametrize("theta", [1e4, 1e7])
@pytest.mark.parametrize("parameters", PARAMETERS)
def test_the_tables_are_those_of_transformers(parameters, theta):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    deepseek = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
    parameters = {**parameters, "rope_theta": theta}
    config = llama.LlamaConfig(rope_parameters=parameters, max_position_embeddings=163840)
    wanted = llama.LlamaRotaryEmbedding(config)
    table, scale = rope.frequencies(parameters, config.head_dim)
    np.testing.assert_allclose(table, wanted.inv_freq, rtol=2e-6)
    assert scale == pytest.approx(wanted.attention_scaling)
    sm_scale = deepseek.yarn_apply_mscale(parameters, 192**-0.5)
    assert rope.mla_sm_scale(parameters, 192) == pytest.approx(sm_scale)


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"rope_type": "dynamic"}, "dynamic"),
        ({"rope_theta": None}, "rope_theta"),
        ({"rope_type": "yarn", "factor": 4}, "original_max_position_embeddings"),
        ({**LLAMA3, "high_freq_factor": 1}, "high_freq_factor"),
        ({"partial_rotary_factor": 0.05}, "pairs"),
    ],
)
def test_bad_parameters_are_named(parameters, cause):
    with pytest.raises(decoded.Error, match=cause):
        rope.frequencies({"rope_theta": 1e4, **parameters}, 64)
