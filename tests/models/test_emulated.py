"""One small model on the HIP back end, in its emulator."""

import os
from pathlib import Path

import pytest
from exports import fp8_tensor, make, modelopt_nvfp4, reference, save
from measure import assert_right, feed_in_pieces
from tiny import CONFIGS, TOKENS

import decoded

EMULATED = Path(os.environ.get("DECODED_BUILD", "build")) / "emulated"


@pytest.mark.hip
@pytest.mark.skipif(not EMULATED.exists(), reason="run ./dev test hip")
def test_a_hybrid_model_of_experts(tmp_path, monkeypatch):
    settings = dict(hidden_size=128, linear_num_key_heads=1, linear_num_value_heads=1)
    original = make("qwen3_5_moe_text", CONFIGS["qwen3_5_moe_text"] | settings)
    save(
        original, tmp_path, {"in_proj_[ab]": None, "attn.*proj": fp8_tensor, "proj": modelopt_nvfp4}
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", str(EMULATED / "lib"))
    monkeypatch.setattr(decoded.daemon, "program", lambda name: str(EMULATED / "bin" / name))
    with decoded.Daemon("--backend", "hip") as daemon, decoded.connect(daemon.url) as client:
        model = client.add_model(tmp_path, context=64, pool_tokens=128, pool_sequences=2)
        got = feed_in_pieces(model, TOKENS[:24], [21, 1, 2])
    assert_right(got, *reference(original, TOKENS[:24]))
