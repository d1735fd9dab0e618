"""Clients that hang up, full queues, and daemons that fail."""

import contextlib
import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
import toys
from servers import figures, free_port, in_thread, user, wait_until

import decoded
from decoded import frontend
from decoded.frontend import bodies
from decoded.frontend.served import Prompt

CONTEXT = 1 << 20  # so that an answer lasts for as long as a test needs
ENDLESS = toys.LLAMA | {"max_position_embeddings": CONTEXT}
LETTERS = {"allowed_token_ids": toys.TOKENIZER.encode("abcdefgh").ids}
SHORT = {"model": "toy", "prompt": "Hi"}


@contextlib.contextmanager
def asking(api, **fields):
    """Hangs up when it is left, having read nothing."""
    body = json.dumps({"model": "toy", "messages": user("Hi"), **LETTERS, **fields})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    with socket.create_connection((api.base_url.host, api.base_url.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        yield


def health(api):
    return httpx.get(str(api.base_url.join("/health")), verify=False).status_code


@pytest.mark.parametrize("stream, config", [(False, toys.LLAMA), (True, toys.RECURRENT)])
def test_hanging_up_frees_the_sequences_and_their_places(serve, client, stream, config):
    config = config | {"max_position_embeddings": CONTEXT}
    api = serve(config=config, pool={"pool_tokens": CONTEXT}, app={"max_answers": 3})
    with asking(api, stream=stream, n=3):
        wait_until(lambda: figures(client, "toy")["running"] == 3)
        with pytest.raises(openai.RateLimitError, match="limit of 3"):
            api.completions.create(**SHORT)
        assert health(api) == 200
    wait_until(lambda: figures(client, "toy")["sequences"] == 0)
    assert len(api.completions.create(**SHORT, n=3).choices) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_outlasts_the_server_gets_an_error(serve, daemon, client, stream):
    serve(config=ENDLESS, pool={"pool_tokens": CONTEXT})
    models = frontend.open_models(["toy"], lambda: decoded.connect(daemon.url))
    body = {"model": "toy", "messages": user("Hi"), "stream": stream, **LETTERS}
    with ThreadPoolExecutor() as pool, in_thread(models) as api:
        url = f"{api.base_url}chat/completions"
        reply = pool.submit(httpx.post, url, json=body, timeout=60, verify=False)
        wait_until(lambda: figures(client, "toy")["running"] == 1)
    last = reply.result().text.split("\n\n")[-3 if stream else 0].removeprefix("data: ")
    assert json.loads(last)["error"]["message"] == "the server is stopping"
    assert reply.result().status_code == (200 if stream else 503)


def test_requests_that_are_slow_to_prepare_hold_no_stream_up(serve, monkeypatch):
    api, release, parse = serve(), threading.Event(), bodies.parse
    schema = {"type": "string", "pattern": "^a{1000}$"}
    form = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    with contextlib.ExitStack() as stack:
        chunks = api.completions.create(**SHORT, max_tokens=2000, stream=True, extra_body=form)
        stack.callback(release.set)
        monkeypatch.setattr(bodies, "parse", lambda *given: release.wait() and parse(*given))
        for _ in range(40):  # more than there are threads
            stack.enter_context(asking(api))
        assert json.loads("".join(chunk.choices[0].text for chunk in chunks)) == "a" * 1000


def test_a_stop_string_ends_the_daemons_work(serve, client):
    api = serve(config=ENDLESS, pool={"pool_tokens": CONTEXT})
    api.chat.completions.create(
        model="toy", messages=user("Hi"), stop=list("abcdefgh"), extra_body=LETTERS
    )
    wait_until(lambda: figures(client, "toy")["running"] == 0)


def test_a_stream_outlives_a_killed_engine(serve, client):
    api = serve(config=ENDLESS, pool={"pool_tokens": CONTEXT})
    request = dict(SHORT, max_tokens=CONTEXT // 2, seed=3, extra_body=LETTERS)
    with api.completions.create(**request, stream=True) as chunks:
        text, before = next(chunks).choices[0].text, client.stats()
        os.kill(before["engine_pid"], signal.SIGKILL)
        wait_until(lambda: client.model("toy") and client.stats()["epoch"] > before["epoch"])
        wanted = before["models"]["toy"]["tokens_generated"] + 500
        while len(text) < wanted:
            text += next(chunks).choices[0].text
    assert text == api.completions.create(**request | {"max_tokens": wanted}).choices[0].text


def test_a_removed_or_replaced_model(serve, client, tmp_path):
    api = serve(config=ENDLESS, pool={"pool_tokens": CONTEXT})
    api.completions.create(**SHORT)
    chunks = api.completions.create(
        **SHORT, max_tokens=CONTEXT // 2, stream=True, extra_body=LETTERS
    )
    client.model("toy").remove()
    with pytest.raises(openai.APIError, match="model"):
        list(chunks)
    with pytest.raises(openai.NotFoundError):
        api.completions.create(**SHORT)
    assert health(api) == 503

    other = client.add_model(toys.write_folder(tmp_path / "other"), "toy", random=True)
    with pytest.raises(openai.InternalServerError, match="another checkpoint"):
        api.completions.create(**SHORT)
    other.remove()
    client.add_model(tmp_path / "toy", random=True)
    assert api.completions.create(**SHORT).choices and health(api) == 200


def test_one_failure_to_connect_answers_all_who_wait(tmp_path):
    folder = toys.write_weights(toys.write_folder(tmp_path / "toy"))
    attempts, all_have_asked = [], threading.Event()

    def connect():
        if daemon.process.poll() is not None:
            attempts.append(all_have_asked.wait())
        return decoded.connect(daemon.url, reconnect=0.1)

    with decoded.Daemon("--backend", "cpu") as daemon:
        (served,) = frontend.open_models([str(folder)], connect)
    started = [served.start("", Prompt(np.ones(1, np.int32)), {}) for _ in range(5)]
    all_have_asked.set()
    assert all(isinstance(each.exception(), decoded.Disconnected) for each in started)
    assert len(attempts) == 1


def test_the_frontend_outlives_its_daemon(tmp_path):
    url = f"tcp://127.0.0.1:{free_port()}"
    flags = ("--backend", "cpu", "--listen", url, "--insecure")
    folder = toys.write_weights(toys.write_folder(tmp_path / "toy", config=ENDLESS))
    with decoded.Daemon(*flags) as first:
        models = frontend.open_models([str(folder)], lambda: decoded.connect(url, reconnect=0.2))
        with in_thread(models) as api:
            text = api.completions.create(**SHORT, seed=1).choices[0].text
            chunks = api.completions.create(
                **SHORT, max_tokens=400_000, stream=True, extra_body=LETTERS
            )
            first.stop()
            with pytest.raises(openai.APIError):
                list(chunks)
            with pytest.raises(openai.InternalServerError) as refusal:
                api.completions.create(**SHORT)
            assert refusal.value.status_code == health(api) == 503
            with decoded.Daemon(*flags):
                assert api.completions.create(**SHORT, seed=1).choices[0].text == text
