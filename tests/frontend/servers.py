"""Frontends to test: in a thread of this process, or as the command."""

import contextlib
import socket
import subprocess
import sys
import threading
import time

import openai
import uvicorn
from openai.lib.streaming.chat import ChatCompletionStreamState

from decoded import frontend

PATIENCE_S = 60
COMMAND = [sys.executable, "-m", "decoded"]


def wait_until(condition, seconds=PATIENCE_S, pause=0.01):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end
        time.sleep(pause)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def api_at(url, key="none"):
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=PATIENCE_S)


def user(text):
    return [{"role": "user", "content": text}]


def figures(client, name):
    return client.stats()["models"][name]


@contextlib.contextmanager
def in_thread(models, **options):
    app = frontend.create_app(models, **options)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with api_at(f"http://127.0.0.1:{listener.getsockname()[1]}/v1") as api:
                yield api
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def as_command(*arguments, key="none", **options):
    command = [*COMMAND, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            with api_at(process.stdout.readline().split()[-1], key) as api:
                yield api
        finally:
            process.terminate()
    assert process.returncode == 0


def streamed(api, **request):
    """The completion that OpenAI's library puts together from the chunks."""
    state = ChatCompletionStreamState()
    options = {"include_usage": True}
    for chunk in api.chat.completions.create(stream=True, stream_options=options, **request):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot
