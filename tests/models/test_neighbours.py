"""A generation beside other users of the GPU: another client's calls, and an MPS client's kernels.

Under MPS another process's blocks share the SMs with the daemon's, so a kernel that counted on
having the card to itself would hang here, or give other bits.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile

import pytest

import decoded

MPS, PATIENCE_S, TOKENS = "nvidia-cuda-mps-control", 60, 300
# Four layers of the 35B model.
CONFIG = dict(
    model_type="qwen3_5_moe_text",
    vocab_size=4096,
    max_position_embeddings=2048,
    rms_norm_eps=1e-6,
    rope_parameters=dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25),
    num_hidden_layers=4,
    full_attention_interval=4,
    hidden_size=2048,
    num_attention_heads=16,
    num_key_value_heads=2,
    head_dim=256,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
    num_experts=256,
    num_experts_per_tok=8,
    moe_intermediate_size=512,
    shared_expert_intermediate_size=512,
    quantization_config=dict(
        quant_method="modelopt",
        quant_algo="MIXED_PRECISION",
        quantized_layers={
            "*.self_attn.*_proj": dict(quant_algo="FP8"),
            "*.mlp.*_proj": dict(quant_algo="W4A16_NVFP4"),
        },
    ),
)
# Each neighbour prints a line once it works, and its rounds when its input closes.
NEIGHBOUR = """
import select, sys
{setup}
rounds = 0
while not select.select([sys.stdin], [], [], 0)[0]:
    {work}
    rounds += 1
    if rounds == 1:
        print("working", flush=True)
print(rounds)
"""
KERNELS = NEIGHBOUR.format(
    setup="import torch; x = torch.ones(4096, 4096, device='cuda').bfloat16()",
    work="assert (x @ x).eq(4096).all().item()",
)
CALLS = NEIGHBOUR.format(
    setup="import decoded, numpy as np; client = decoded.connect(sys.argv[1]);"
    "x = np.ones((1, 4096), 'f2'); w = client.tensor(x.repeat(4096, 0))",
    work="assert (np.asarray(client.gemv(w=w, x=x)) == 4096).all()",
)


@pytest.fixture
def mps(monkeypatch):
    """A private server, for the processes that the test starts."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", folder)
        monkeypatch.setenv("CUDA_MPS_LOG_DIRECTORY", folder)
        subprocess.run([MPS, "-d"], check=True, timeout=PATIENCE_S)
        yield
        subprocess.run([MPS], input=b"quit\n", check=True, timeout=PATIENCE_S)


def ask_mps(question):
    done = subprocess.run([MPS], input=question, capture_output=True, text=True, timeout=PATIENCE_S)
    return done.stdout.split()


@contextlib.contextmanager
def neighbour(script, url):
    """It is asked to end, since killing an MPS client in mid-kernel can harm the others."""
    command, pipe = [sys.executable, "-c", script, url], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        assert process.stdout.readline() == "working\n"
        yield process
        assert int(process.communicate(timeout=PATIENCE_S)[0]) > 1 and process.returncode == 0


def generate(model):
    with model.sequence() as sequence:
        tokens = sequence.generate(range(700), max_tokens=TOKENS, logprobs=1, stop_tokens=[])
        return [(int(token), token.logprob) for token in tokens]


@pytest.mark.cuda
@pytest.mark.skipif(
    os.environ.get("DECODED_TEST_BACKEND") != "cuda" or not shutil.which(MPS),
    reason="needs MPS, and cuda as DECODED_TEST_BACKEND",
)
def test_neighbours_change_no_bit_of_a_generation(mps, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    with decoded.Daemon("--backend", "cuda") as daemon, decoded.connect(daemon.url) as client:
        model = client.add_model(tmp_path, "m", random=True, pool_tokens=2048, pool_sequences=2)
        alone = generate(model)
        with neighbour(KERNELS, daemon.url) as other, neighbour(CALLS, daemon.url):
            (server,) = ask_mps("get_server_list\n")
            assert len(ask_mps(f"get_client_list {server}\n")) >= 2 and other.poll() is None
            beside = [generate(model) for _ in range(3)]
        assert len(alone) == TOKENS and beside == [alone] * 3
        assert client.stats()["restarts"] == 0
