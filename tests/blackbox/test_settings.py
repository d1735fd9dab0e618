"""Flags and variables, right and wrong."""

from checkpoints import write_zeros
from harness import BACKEND, Client, run_daemon
from workloads import MIB


def test_bad_settings_are_refused_by_name():
    for flags, env, words in [
        (["--max-memory", "lots"], {}, "--max-memory: got 'lots'"),
        (["--max-memory", "99999999999T"], {}, "--max-memory"),
        (["--queue-depth", "0"], {}, "from 1 to 1024"),
        (["--queue-depth", "-1"], {}, "from 1 to 1024"),
        (["--listen"], {}, "needs a value"),
        (["--listen", "/a/path"], {}, "needs ipc://"),
        (["--listen", "ipc://" + "x" * 200], {}, "longer than a socket's path"),
        (["--metrics", "9464"], {}, "needs HOST:PORT"),
        (["--metrics", "localhost:65536"], {}, "needs HOST:PORT"),
        ([], {"DECODED_METRICS": "http://localhost:9464"}, "DECODED_METRICS"),
        (["--load", "draft/="], {}, "needs PATH or PREFIX=PATH"),
        (["--load", "x", "--listen", "tcp://127.0.0.1:0"], {}, "--load needs an ipc://"),
        (["--colour"], {}, "--colour is not a flag"),
        ([], {"DECODED_LOAD": "a 'b c"}, "DECODED_LOAD: the quote in 'b c is never closed"),
        ([], {"DECODED_NO_MERGE": "maybe"}, "DECODED_NO_MERGE"),
    ]:
        done = run_daemon(*flags, **env)
        assert done.returncode == 2 and words in done.stderr, done.stderr


def test_settings_that_name_what_is_not_there_are_wrong_too(tmp_path_factory):
    folder = tmp_path_factory.mktemp("d")
    absent, junk = folder / "absent", folder / "junk"
    junk.write_text("junk")
    for flags, words in [
        (["--backend", "cdua"], "no back end 'cdua'"),
        (["--token-file", absent], f"--token-file: cannot open {absent}"),
        (["--tls-cert", absent], f"--tls-cert: cannot open {absent}"),
        (["--tls-cert", junk, "--tls-key", absent], f"--tls-key: cannot open {absent}"),
        (["--tls-cert", junk], "cannot use the certificate"),
        (["--load", absent], f"--load: cannot use {absent}"),
        (["--listen", f"ipc://{absent}/s"], f"--listen: cannot use {absent}"),
        (["--listen", "tcp://127.0.0.1"], "needs HOST:PORT"),
        (["--stats", f"ipc://{junk}/s"], f"--stats: cannot use {junk}"),
    ]:
        done = run_daemon("--backend", BACKEND, "--listen", f"ipc://{folder}/s", *flags)
        assert done.returncode == 2 and words in done.stderr, done.stderr


def test_flags_win_over_variables(start_daemon):
    env = {"DECODED_MAX_MESSAGE": "1M", "DECODED_QUEUE_DEPTH": "5"}
    limits = start_daemon("--queue-depth", 7, env=env).stats()["limits"]
    assert (limits["message_bytes"], limits["queue_depth"]) == (MIB, 7)


def test_without_a_gpu_auto_says_so_and_cuda_fails(start_daemon, tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    daemon = start_daemon("--backend", "auto", env=hidden)
    assert daemon.stats()["backend"] == "cpu" and "runs on the CPU" in daemon.log()
    done = run_daemon("--backend", "cuda", "--listen", f"ipc://{tmp_path}/s", **hidden)
    assert done.returncode == 1 and "ready:" not in done.stderr
    assert "NVIDIA driver" in done.stderr or "no libdecoded_cuda.so" in done.stderr


def test_a_variable_that_is_no_setting_is_reported_once(start_daemon):
    unknown = {"DECODED_MAX_MEM": "2G", "DECODED_MAX_MEMORYS": "2G", "decoded_max_memory": "2G"}
    daemon = start_daemon(env={**unknown, "DECODED_MAX_MEMORY": " 1G\r", "DECODED_URL": "ipc://x"})
    daemon.kill_engine()
    assert daemon.stats()["limits"]["memory_bytes"] == 1 << 30
    for name in unknown:
        assert daemon.log().count(f" {name} is no setting") == 1
    for name in "DECODED_MAX_MEMORY ", "DECODED_URL", "DECODED_KEEPER":
        assert name not in daemon.log()


def test_a_variable_lists_checkpoints_as_people_type_them(start_daemon, tmp_path):
    plain, spaced, odd = (write_zeros(tmp_path / n, {"w": [8]}) for n in ["m", "my m", "bob's"])
    for value, prefixes in [
        (f"{plain}\ta/={odd}\r\nb/={plain}\n", ["a/", "b/", ""]),
        (f"""'{spaced}' "a/={spaced}" b/='{spaced}'""", ["a/", "b/", ""]),
        (f"a/={spaced}", ["a/"]),
        (f"{spaced}", [""]),
    ]:
        daemon = start_daemon(env={"DECODED_LOAD": value})
        spaced.rename(tmp_path / "away")  # which must not make a later engine read it otherwise
        daemon.kill_engine()
        (tmp_path / "away").rename(spaced)
        with Client(daemon.url) as client:
            names = [entry["name"] for entry in client.ask("list")["names"]]
        assert names == [f"{prefix}w" for prefix in prefixes]
