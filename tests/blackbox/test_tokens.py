"""The token: who is asked for it, and its file as people save it."""

import subprocess

import pytest
from harness import BACKEND, Client, Refused, free_port, program, run_daemon

SECRET = "k3v9-sécret"


def ctl_with(token, *words):
    line = [program("decodectl"), "--token-file", token, *words]
    return subprocess.run(line, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("flag", ["--listen", "--stats"])
def test_a_loopback_port_needs_a_token_or_insecure(tmp_path_factory, flag):
    local = f"ipc://{tmp_path_factory.mktemp('d')}/s"
    done = run_daemon("--backend", BACKEND, "--listen", local, flag, "tcp://127.0.0.1:0")
    assert done.returncode == 2 and "--token-file, or --insecure" in done.stderr


def test_the_stats_ask_for_the_token_over_tcp(start_daemon, tmp_path):
    url, token = f"tcp://127.0.0.1:{free_port()}", tmp_path / "token"
    token.write_text(SECRET)
    daemon = start_daemon("--stats", url, "--token-file", token)
    assert daemon.stats()["state"] == "serving"
    assert ctl_with(token, "--stats", url, "stats").returncode == 0
    daemon.stats_url = url
    for fields in {}, {"auth": "k"}:
        with pytest.raises(Refused, match="denied"):
            daemon.admin("stats", **fields)


@pytest.mark.parametrize(
    "content, cause",
    [
        (SECRET.encode("utf-16"), "not UTF-8"),
        ("k3v9".encode("utf-16-le"), "not UTF-8"),
        (bytes(range(130, 162)), "not UTF-8"),
        (b"\xef\xbb\xbf\r\n", "holds no token"),
        (b"k" * 70000, "65536 bytes"),
    ],
    ids=["utf-16", "utf-16 with no mark", "raw bytes", "empty", "long"],
)
def test_a_file_that_cannot_be_used_whole_is_refused_on_both_sides(
    tmp_path_factory, content, cause
):
    token = tmp_path_factory.mktemp("d") / "token"
    token.write_bytes(content)
    url = f"ipc://{token.parent}/s"
    done = run_daemon("--backend", BACKEND, "--listen", url, "--token-file", token)
    assert done.returncode == 2 and cause in done.stderr and str(token) in done.stderr
    assert cause in ctl_with(token, "--url", url, "ls").stderr


@pytest.mark.parametrize("own", ["utf-8", "utf-8-sig"])
def test_the_whole_secret_counts_and_no_mark_or_line_end(start_daemon, tmp_path, own):
    url, token, secret = f"tcp://127.0.0.1:{free_port()}", tmp_path / "token", SECRET * 500
    token.write_bytes(f"{secret}\r\n".encode(own))
    start_daemon("--listen", url, "--token-file", token)
    for given in secret, f"\ufeff{secret}\n":
        token.write_bytes(given.encode())
        assert ctl_with(token, "--url", url, "ls").returncode == 0
        Client(url, auth=given).socket.close()
    token.write_bytes(secret[:-1].encode())
    assert "denied" in ctl_with(token, "--url", url, "ls").stderr
