"""The HTTP frontend, through OpenAI's own client and daemons on the CPU."""

import contextlib

import huggingface_hub
import pytest
import servers
import toys

import decoded
from decoded import frontend


@pytest.fixture(scope="session")
def daemon():
    with decoded.Daemon("--backend", "cpu") as started:
        yield started
    assert started.process.returncode == 0


@pytest.fixture(scope="session")
def client(daemon):
    with decoded.connect(daemon.url) as connected:
        yield connected


@pytest.fixture(scope="session")
def smol():
    """The name of a trained model, which has been downloaded."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    except OSError as cause:
        pytest.skip(f"needs to download the model: {cause}")
    return name


@pytest.fixture
def serve(daemon, client, tmp_path):
    """Serves a random model as "toy", or with `parrot` one that says what it is told."""
    with contextlib.ExitStack() as stack:

        def serve(*, parrot=False, pool=None, app=None, **files):
            folder = toys.write_folder(tmp_path / "toy", **files)
            if parrot:
                toys.add_parrot(client, "toy")
            else:
                client.add_model(folder, random=True, **(pool or {"pool_tokens": 8192}))
            stack.callback(lambda: client.model("toy").remove())
            models = frontend.open_models(
                ["toy"], lambda: decoded.connect(daemon.url), tokenizer=str(folder)
            )
            return stack.enter_context(servers.in_thread(models, **(app or {})))

        yield serve
