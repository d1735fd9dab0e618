"""How `serve` finds its daemon, its models and its keys."""

import os
import signal
import socket
import subprocess
import sys

import openai
import pytest
import toys
from servers import COMMAND, as_command, figures, free_port, user

import decoded
from decoded import frontend
from decoded.frontend.failures import SetupError


@pytest.fixture
def folder(tmp_path):
    return toys.write_weights(toys.write_folder(tmp_path / "toy"))


@pytest.fixture
def empty_daemon():
    with decoded.Daemon("--backend", "cpu") as started:
        yield started


def answer(api, model):
    reply = api.chat.completions.create(model=model, messages=user("Hi"), max_tokens=4, seed=1)
    return reply.choices[0].message.content


def test_one_command_starts_a_private_daemon_and_tidies_up(folder, tmp_path, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("t")  # short enough for a socket
    (scratch / "decoded").mkdir(0o700)
    with socket.socket(socket.AF_UNIX) as stale:  # as a killed daemon leaves it
        stale.bind(f"{scratch}/decoded/decoded.sock")
    keys = tmp_path / "keys"
    keys.write_text("# as Notepad saves it\r\nfirst\r\n\r\n second \r\n", "utf-8-sig")
    places = {name: str(scratch) for name in ("TMPDIR", "XDG_RUNTIME_DIR")}
    env = os.environ | places | {"DECODED_API_KEY": "third", "DECODED_BACKEND": "cpu"}
    env.pop("DECODED_URL", None)
    with as_command(
        f"{folder}/", f"twin={folder}", "--api-key-file", keys, key="first", env=env
    ) as api:
        assert [model.id for model in api.models.list()] == ["toy", "twin"]
        for key in ("second", "third"):
            assert answer(api.with_options(api_key=key), "twin") == answer(api, "toy")
        with pytest.raises(openai.AuthenticationError):
            api.with_options(api_key="# as Notepad saves it").models.list()
        assert list(scratch.glob("decoded-*/decoded.sock"))
    assert not list(scratch.glob("decoded-*"))


@pytest.mark.parametrize("victim", ["frontend", "daemon"])
def test_a_frontend_and_its_private_daemon_end_together(folder, tmp_path_factory, victim):
    scratch = tmp_path_factory.mktemp("t")
    env = os.environ | {name: str(scratch) for name in ("TMPDIR", "XDG_RUNTIME_DIR")}
    env = {name: value for name, value in env.items() if name != "DECODED_URL"}
    with subprocess.Popen(
        [*COMMAND, "serve", "--port", "0", folder],
        stdout=subprocess.PIPE,
        env=env | {"DECODED_BACKEND": "cpu"},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as process:
        try:
            assert process.stdout.readline().startswith(b"Serving")
            if victim == "frontend":
                process.send_signal(signal.SIGHUP)
            else:
                with decoded.connect(f"ipc://{next(scratch.glob('decoded-*/*.sock'))}") as client:
                    engine = client.stats()["engine_pid"]
                os.kill(os.getsid(engine), signal.SIGKILL)  # the keeper leads its session
            assert process.wait(30) == (victim == "daemon")
        finally:
            process.kill()
    assert not list(scratch.glob("decoded-*"))


def test_frontends_share_a_daemon_here_and_over_tls(folder, tmp_path):
    certificate, key, token = (tmp_path / name for name in ("cert.pem", "key.pem", "token"))
    making = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -days 2".split()
    subprocess.run([*making, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    token.write_text("a token of the daemon's own\n")
    port = free_port()
    flags = ["--backend", "cpu", "--listen", f"tls+tcp://127.0.0.1:{port}", "--token-file", token]
    flags += ["--tls-cert", certificate, "--tls-key", key, "--model", f"chat={folder}"]
    remote = [
        "--url",
        f"tls+tcp://localhost:{port}",
        "--tls-ca",
        certificate,
        "--token-file",
        token,
    ]
    with (
        decoded.Daemon(*map(str, flags)) as daemon,
        decoded.connect(daemon.url) as client,
        as_command(*remote) as far,
        as_command(folder, env=os.environ | {"DECODED_URL": daemon.url}) as near,
    ):
        assert answer(far, "chat") == answer(near, "toy")
        assert len(client.models()) == 1 and figures(client, "chat")["sequences"] == 2


def test_what_stops_it_is_said_in_one_line(folder, tmp_path):
    (no_keys := tmp_path / "keys").write_text("\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, words in (
            (["--host", "0.0.0.0"], "needs an API key"),
            (["--host", "0.0.0.0", "--api-key", ""], "an API key needs"),
            (["--api-key-file", no_keys], "has no API key"),
            (["--port", taken.getsockname()[1]], "already in use"),
            (["--url", f"ipc://{tmp_path}/none"], "/none"),
        ):
            command = [*COMMAND, "serve", folder, "--port", 0, *arguments]
            done = subprocess.run(
                list(map(str, command)), capture_output=True, text=True, timeout=60
            )
            assert done.returncode == 1 and words in done.stderr and done.stderr.count("\n") == 1


def test_a_model_that_cannot_be_served_says_why(folder, tmp_path, empty_daemon):
    def refusal(*models):
        with pytest.raises(SetupError) as raised:
            frontend.open_models(map(str, models), lambda: decoded.connect(empty_daemon.url))
        return str(raised.value)

    assert "no models" in refusal()
    assert "is no folder" in refusal(tmp_path / "absent")
    assert "no tokenizer.json" in refusal(tmp_path)
    assert "two models are called 'toy'" in refusal(folder, folder)
    assert "another 'toy'" in refusal(f"toy={toys.write_folder(tmp_path / 'other')}")
    for name, text, words in (
        ("generation_config.json", '{"top_p": 7}', "generation_config.json: top_p"),
        ("chat_template.jinja", "\n{% if %}", "line 2 of the chat template"),
        ("tokenizer.json", "{}", "cannot use"),
        ("tokenizer.json", "version https://git-lfs", "tokenizer.json is not JSON"),
    ):
        (folder / name).write_text(text)
        assert words in refusal("toy")


def test_it_is_a_thin_client():
    probe = "import sys, decoded.frontend.commands; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "False\n"
