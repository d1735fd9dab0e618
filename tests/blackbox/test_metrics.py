"""--metrics: its three pages, and what Prometheus makes of them."""

import json
import os
import re
import signal
import socket
import subprocess
import time
from urllib.parse import quote

import pytest
from harness import BACKEND, Client, ctl, eventually, http_get, run_daemon, shipped, tool
from workloads import MIB, Counter, bad_copy

HOSTILE_NAME = 'a"} 1\ndecoded_forged{x="\\\x1b[2J é'


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--metrics", "127.0.0.1:0")


def scrape(daemon):
    status, text = daemon.get("/metrics")
    assert status == 200
    lines = [line.rsplit(" ", 1) for line in text.split("\n") if line.startswith("decoded_")]
    samples = {series.removeprefix("decoded_"): float(value) for series, value in lines}
    assert len(samples) == len(lines), "a series is there twice"
    return samples


def work(client):
    client.ask("calls", calls=Counter(client).calls * 3)
    assert client.submit("call", **bad_copy(client))()["code"] == "bad_index"


def client_with_raw_name(daemon, name):
    """Python's msgpack would not send text that is not UTF-8."""
    with Client(daemon.url) as client:
        hello = b"\x83\xa4type\xa5hello\xa7version\x01\xa4name" + bytes([0xA0 + len(name)]) + name
        assert client.exchange(hello)["code"] == "ok"


@pytest.mark.threads
def test_the_page_counts_what_happened(daemon):
    with Client(daemon.url, name="frontend") as client:
        work(client)
        samples, stats = scrape(daemon), daemon.stats()
        client.ask("bye")
    gemv_time = stats["ops"]["gemv"]["gpu_time"]
    for series, wanted in {
        'state{state="serving"}': 1,
        'op_calls_total{op="gemv"}': 3,
        'op_calls_total{op="copy"}': 4,
        'op_bytes_total{op="gemv"}': stats["ops"]["gemv"]["bytes"],
        'op_errors_total{op="copy",code="bad_index"}': 1,
        'errors_total{code="bad_index"}': 1,
        'op_gpu_seconds_count{op="gemv"}': 3,
        'op_gpu_seconds_sum{op="gemv"}': gemv_time["sum_ns"] / 1e9,
        'op_gpu_seconds_bucket{op="gemv",le="0.001024"}': sum(gemv_time["buckets"][:11]),
        'op_queue_seconds_bucket{op="gemv",le="+Inf"}': 3,
        'memory_bytes{memory="device"}': 2 * MIB,
        'client_memory_bytes{client="frontend"}': 2 * MIB,
        'clients{client="frontend"}': 1,
        "plan_misses_total": stats["plans"]["misses"],
    }.items():
        assert samples[series] == pytest.approx(wanted), series

    after = scrape(daemon)
    assert after['clients{client="frontend"}'] == after['memory_bytes{memory="device"}'] == 0
    assert after['client_calls_total{client="frontend"}'] == 7
    assert after['client_errors_total{client="frontend"}'] == 1


def test_any_number_of_names_makes_a_bounded_number_of_series(daemon):
    with Client(daemon.url, name="0") as client:
        for number in range(1, 100):
            client.exchange({"type": "hello", "version": 1, "name": str(number)})
        counts = [n for series, n in scrape(daemon).items() if series.startswith("clients{")]
    assert sorted(counts) == [1] * 64 + [36]


def test_a_name_can_forge_no_series_and_no_log_line(daemon):
    client_with_raw_name(daemon, b"\xff\xc3")
    client_with_raw_name(daemon, b"\xfe\xc3")
    with Client(daemon.url, name=HOSTILE_NAME) as client:
        work(client)
        assert scrape(daemon)[r'clients{client="a\"} 1?decoded_forged{x=\"\\?[2J é"}'] == 1
        daemon.admin("evict", client=client.hello["client"])
    assert r'a"} 1\x0adecoded_forged{x="\\x1b[2J' in daemon.log()
    assert all(line.startswith("decoded: ") for line in daemon.log().splitlines())

    check = [tool("promtool"), "check", "metrics"]
    done = subprocess.run(check, input=daemon.get("/metrics")[1], capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_a_probe_between_two_engines_waits_for_the_next(daemon):
    started = scrape(daemon)["start_time_seconds"]
    assert 0 <= time.time() - started < 600
    daemon.admin("restart")
    daemon.wait_for_epoch(2)
    os.kill(daemon.stats()["engine_pid"], signal.SIGSTOP)
    eventually(lambda: daemon.get("/healthz") == (200, "ok\n") and "epoch 3" in daemon.log())
    samples = scrape(daemon)
    assert (samples["engine_restarts_total"], samples["engine_crashes_total"]) == (2, 1)
    assert samples["start_time_seconds"] == started


def test_wrong_and_idle_requests_shut_nobody_out(daemon):
    address = ("127.0.0.1", daemon.metrics_port())
    assert daemon.get("/readyz?verbose") == (200, "serving\n")
    assert daemon.get("/readyz", "HEAD") == (200, "")
    assert daemon.get("/")[0] == 404 and daemon.get("/metrics", "DELETE")[0] == 405
    for request in [b"nonsense\r\n\r\n", b"GET metrics\n\n", b"x" * 8192, bytes(8192)]:
        with socket.create_connection(address, 60) as connection:
            connection.sendall(request)
            assert connection.recv(100).startswith(b"HTTP/1.1 400 ")
    for request in [b"", b"GET /met", b"GET /metrics HTTP/1.1\r\n\r\n"]:
        with socket.create_connection(address, 60) as connection:
            connection.sendall(request)

    idle = [socket.create_connection(address, 60) for _ in range(100)]
    assert daemon.get("/healthz")[0] == 200
    assert [connection.recv(1) for connection in idle[:36]] == [b""] * 36
    for connection in idle:
        connection.close()


def test_a_port_that_is_taken_stops_the_start(daemon, tmp_path):
    address = f"127.0.0.1:{daemon.metrics_port()}"
    done = run_daemon("--backend", "cpu", "--listen", f"ipc://{tmp_path}/s", "--metrics", address)
    assert done.returncode == 1 and f"metrics on {address}: Address already" in done.stderr


SERIES = {
    "DecodedDown": {"up": ("1x30", "0x30")},
    "DecodedMemoryLost": {"decoded_start_time_seconds": ("7x15 stale 7x15", "7x15 stale 960x15")},
    "DecodedNotReady": {'decoded_state{state="serving"}': ("1x15 0x15", "0x30")},
    "DecodedStalled": {'decoded_state{state="stalled"}': ("0x30", "0x15 1 0x15")},
    "DecodedEngineCrashed": {"decoded_engine_crashes_total": ("2x30", "0x15 1x15")},
    "DecodedEngineKeepsCrashing": {"decoded_engine_crashes_total": ("0x15 1x15", "0+1x30")},
    "DecodedOnSpare": {"decoded_spare": ("0x30", "1x30")},
    "DecodedOnCpu": {'decoded_build_info{backend="cpu"}': ("_", "1x30")},
    "DecodedMemoryNearlyFull": {
        "decoded_memory_bytes": ("90x30", "99x30"),
        "decoded_memory_limit_bytes": ("100x30", "100x30"),
    },
    "DecodedRefusingRequests": {'decoded_errors_total{code="limit"}': ("0 9x30", "0+1x30")},
    "DecodedQueueSlow": {
        'decoded_op_queue_seconds_bucket{le="0.001"}': ("0+100x30", "0+90x30"),
        'decoded_op_queue_seconds_bucket{le="1"}': ("0+100x30", "0+100x30"),
        'decoded_op_queue_seconds_bucket{le="+Inf"}': ("0+100x30", "0+100x30"),
    },
}


def alert_test(alert, firing):
    """Twenty minutes of the healthy or the unhealthy series, for promtool."""
    series = [
        {
            "series": (name + "{}" * ("{" not in name)).replace("{", '{job="decoded",'),
            "values": values[firing],
        }
        for name, values in SERIES[alert].items()
    ]
    expression = f'count(ALERTS{{alertname="{alert}",alertstate="firing"}})'
    samples = [{"labels": "{}", "value": 1}] * firing
    check = {"expr": expression, "eval_time": "20m", "exp_samples": samples}
    return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}


def test_each_alert_fires_when_it_should_and_only_then(daemon, tmp_path):
    rules = shipped("alerts.yml")
    assert re.findall(r"alert: (\w+)", rules.read_text()) == list(SERIES)
    assert set(re.findall(r"`(Decoded\w+)`", shipped("../docs/operations.md").read_text())) == set(
        SERIES
    )
    served = {"decoded_" + series.split("{")[0] for series in scrape(daemon)}
    assert set(re.findall(r"decoded_\w+", rules.read_text())) <= served

    tests = [alert_test(alert, firing) for alert in SERIES for firing in (False, True)]
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(rules)], "tests": tests}))
    for words in ["check", "rules", rules], ["test", "rules", tmp_path / "tests.yml"]:
        done = subprocess.run([tool("promtool"), *words], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_prometheus_scrapes_it(daemon, tmp_path):
    job = {"job_name": "decoded", "scrape_interval": "1s"}
    job["static_configs"] = [{"targets": [f"127.0.0.1:{daemon.metrics_port()}"]}]
    (tmp_path / "config").write_text(json.dumps({"scrape_configs": [job]}))
    words = [tool("prometheus"), "--config.file=config", "--storage.tsdb.path=data"]
    words += ["--web.listen-address=127.0.0.1:0", "--scrape.discovery-reload-interval=100ms"]
    log = tmp_path / "log"

    def query(expression):
        status, text = http_get(port, f"/api/v1/query?query={quote(expression)}")
        return json.loads(text)["data"]["result"] if status == 200 else []

    with Client(daemon.url, name=HOSTILE_NAME) as client, log.open("w") as output:
        work(client)
        with subprocess.Popen(words, cwd=tmp_path, stderr=output) as server:
            try:
                pattern = r'"Listening on" .*127.0.0.1:(\d+)\s'
                port = int(eventually(lambda: re.search(pattern, log.read_text()))[1])
                (calls,) = eventually(lambda: query("decoded_client_calls_total == 7"))
                assert calls["metric"]["client"] == re.sub("[\n\x1b]", "?", HOSTILE_NAME)
                assert query(f'decoded_build_info{{backend="{BACKEND}"}} and on (job) up == 1')
                assert query('histogram_quantile(1, decoded_op_gpu_seconds_bucket{op="gemv"}) > 0')
            finally:
                server.kill()


def test_the_controls_above_ascii_reach_no_terminal(daemon):
    """U+009B starts an escape sequence, as ESC [ does."""
    with Client(daemon.url, name="a\x9b2J\xa3\u201b") as client:
        work(client)
        assert "a?2J\xa3\u201b\n" in ctl(daemon, "clients").stdout
        daemon.admin("evict", client=client.hello["client"])
    assert "a\\xc2\\x9b2J\xa3\u201b" in daemon.log()
