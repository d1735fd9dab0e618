"""The examples at small sizes, and the manual's code."""

import importlib
import re
import sys
from pathlib import Path

import pytest

import decoded

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
save_file = pytest.importorskip("safetensors.torch").save_file

ROOT = Path(__file__).resolve().parents[2]
SIZES = ["--batch", "2", "--prompt", "70"]


@pytest.fixture
def run_example(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "client/python/examples")

    def run(name, *flags):
        monkeypatch.setattr(sys, "argv", [name, *SIZES, *map(str, flags)])
        with torch.enable_grad():
            importlib.import_module(name).main()
        return capsys.readouterr().out

    return run


def errors_of(output, row):
    return [float(line.split()[-1]) for line in output.splitlines() if line.startswith(row)]


@pytest.mark.parametrize("way", ["url", "tcp_url"])
@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_next"])
def test_a_module_decodes_through_the_daemon(run_example, daemon, name, way):
    output = run_example(name, "--small", "--url", getattr(daemon, way))
    assert "seeded random weights" in output and "64 decoded" in output
    (error,) = errors_of(output, "decoded")
    assert 0 < error < 2e-2


def test_a_wrong_layout_fails_the_comparison(run_example, daemon, monkeypatch):
    monkeypatch.setattr(decoded.hf, "recurrent_state", lambda state: state)
    with pytest.raises(SystemExit, match="WRONG"):
        run_example("qwen3_next", "--small", "--tokens", 2, "--url", daemon.url)


def test_four_frontends_share_the_weights(run_example, daemon, local):
    output = run_example("frontends", "--small", "--tokens", 16, "--url", daemon.url)
    rows = re.findall(r"^frontend \d +\d+ +(\S+) +no$", output, re.MULTILINE)
    assert len(rows) == 4 and all(0 < float(error) < 2e-2 for error in rows)
    assert "holds 3.0 MiB" in output and local.names("example.") == []


def test_checkpoint_folders(run_example, daemon, tmp_path):
    """DeepSeek's has fp8 weights with a scale for each 128 x 128, and YaRN. Qwen's has NVFP4."""
    yarn = dict(rope_type="yarn", factor=40.0, mscale=1.0, mscale_all_dim=1.0, rope_theta=1e4)
    heads = dict(num_attention_heads=2, num_key_value_heads=2, q_lora_rank=128)
    deepseek = transformers.DeepseekV3Config(hidden_size=256, rope_parameters=yarn, **heads)
    qwen = transformers.Qwen3NextConfig(
        hidden_size=256, linear_num_key_heads=4, linear_num_value_heads=8
    )
    for name, config, kind, part in [
        ("deepseek_v3", deepseek, "DeepseekV3Attention", "self_attn"),
        ("qwen3_next", qwen, "Qwen3NextGatedDeltaNet", "linear_attn"),
    ]:
        modeling = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
        torch.manual_seed(0)
        weights = getattr(modeling, kind)(config, 0).state_dict(prefix=f"model.layers.0.{part}.")
        for key in [key for key in weights if name == "deepseek_v3" and "proj" in key]:
            blocks = [-(-extent // 128) for extent in weights[key].shape]
            weights[f"{key}_scale_inv"] = torch.full(blocks, 2.0**-10)
            weights[key] = (weights[key] * 2**10).to(torch.float8_e4m3fn)
        for key in [key for key in weights if name == "qwen3_next" and "out_proj" in key]:
            parts = decoded.nvfp4.quantize(weights[key]).values()
            weights |= dict(zip([key, f"{key}_scale", f"{key}_scale_2"], parts, strict=True))
            weights[key.replace("weight", "input_scale")] = torch.ones(())
        config.save_pretrained(tmp_path / name)
        flags = ["--checkpoint", tmp_path / name, "--tokens", 4, "--url", daemon.url]
        with pytest.raises(SystemExit, match="has no tensors named"):
            run_example(name, *flags)
        save_file(weights, tmp_path / name / "model.safetensors")
        (error,) = errors_of(run_example(name, *flags), "decoded")
        assert 0 < error < 2e-2


@pytest.fixture
def chat_model(local, tmp_path):
    config = dict(vocab_size=64, hidden_size=128, intermediate_size=128, num_hidden_layers=1)
    transformers.LlamaConfig(**config, num_attention_heads=2).save_pretrained(tmp_path)
    model = local.add_model(tmp_path, "chat", random=True, pool_tokens=64)
    yield
    model.remove()


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_manuals_code_runs(daemon, chat_model, monkeypatch, capsys, page):
    """As one script, in which each print has its output in a comment."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    monkeypatch.setenv("DECODED_URL", daemon.url)
    exec("".join(blocks), {})
    expected = re.findall(r"^ *print\(.*\)  # (.*)$", "".join(blocks), re.MULTILINE)
    assert expected and capsys.readouterr().out.splitlines() == expected
