"""What the HTTP frontend adds to the daemon's times. See docs/openai.md.

Usage: frontend.py FOLDER [PROMPT_TOKENS [ANSWER_TOKENS]]

FOLDER needs only a config.json. The model gets random weights in a private daemon, and a tokenizer
whose every token is a word. Each load runs twice: directly, from a client of the daemon in this
process, and as streamed chats through `python -m decoded serve`. Decoding is greedy, and no two
prompts share more than their template.
"""

import asyncio
import itertools
import json
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import tokenizers

import decoded

WARM_UP_STEPS, B1_ROUNDS = 8, 5
REQUESTS_OF_A_USER = {1: 4, 8: 2, 32: 2}
TEMPLATE = "<s>{{ messages[0].content }}{% if add_generation_prompt %}<a>{% endif %}"


def write_tokenizer(folder, size):
    """Gives it, and the numbers of its words."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = ("Ġ" + "".join(each) for each in itertools.product(string.ascii_lowercase, repeat=4))
    names = itertools.islice(itertools.chain(letters, words), size - 2)
    model = tokenizers.models.BPE({name: i for i, name in enumerate(names)}, [], ignore_merges=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "<a>"])
    tokenizer.save(f"{folder}/tokenizer.json")
    Path(folder, "chat_template.jinja").write_text(TEMPLATE)
    return tokenizer, range(len(letters), size - 2)


class Ways:
    """Each way gives the time of its request, and then those of the tokens."""

    def __init__(self, model, tokenizer, words, prompt_tokens, answer_tokens):
        self.model, self.tokenizer, self.words = model, tokenizer, words
        self.prompt_tokens, self.answer_tokens = prompt_tokens, answer_tokens
        self.random, self.address = np.random.default_rng(0), None

    def draw(self, count):
        return self.random.integers(self.words.start, self.words.stop, count).tolist()

    async def directly(self):
        prompt, times = self.draw(self.prompt_tokens), [time.perf_counter()]

        def start():
            settings = {"max_tokens": self.answer_tokens, "stop_tokens": []}
            return self.model.sequence().generate(prompt, **settings)

        async for _ in await asyncio.to_thread(start):
            times.append(time.perf_counter())
        return times

    async def by_http(self):
        text = self.tokenizer.decode(self.draw(self.prompt_tokens - 2))
        body = {"model": self.model.name, "messages": [{"role": "user", "content": text}]}
        body |= {"temperature": 0, "max_tokens": self.answer_tokens, "ignore_eos": True}
        body = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
        head = (
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        )
        times, usage = [time.perf_counter()], None
        reader, writer = await asyncio.open_connection(self.address.hostname, self.address.port)
        writer.write(f"{head}\r\nConnection: close\r\n\r\n{body}".encode())
        async for line in reader:
            if b'"delta":{"content"' in line:
                times.append(time.perf_counter())
            elif b'"prompt_tokens"' in line:
                usage = json.loads(line.removeprefix(b"data: "))["usage"]
        writer.close()
        counts = usage and (usage["prompt_tokens"], usage["completion_tokens"])
        assert counts == (self.prompt_tokens, self.answer_tokens), counts
        return times


async def time_b1(ways):
    """The ways take turns. A token with no text has no event, so the HTTP figure errs upwards."""
    steps = {ways.directly: [], ways.by_http: []}
    for way in [*steps] * B1_ROUNDS:
        steps[way].append(np.diff((await way())[WARM_UP_STEPS:]).mean() * 1e6)
    direct, http = (np.median(each) for each in steps.values())
    print(f"b1: {direct:.1f} us directly, {http:.1f} us by HTTP, ratio {http / direct:.3f}")


async def time_users(way, users):
    """All begin at once, and each sends its next request when it has its answer."""

    async def user():
        return [await way() for _ in range(REQUESTS_OF_A_USER[users])]

    start = time.perf_counter()
    runs = sum(await asyncio.gather(*(user() for _ in range(users))), [])
    rate = sum(len(times) - 1 for times in runs) / (time.perf_counter() - start)
    firsts = [times[1] - times[0] for times in runs]
    gaps = np.concatenate([np.diff(times[1:]) for times in runs])
    figures = (np.median(firsts), max(firsts), np.median(gaps), np.percentile(gaps, 99))
    columns = "".join(f"{1e3 * each:>12.2f}" for each in figures)
    print(f"{users:>5} {way.__name__:<9}{columns}{rate:>12.0f}", flush=True)


async def measure(ways):
    await ways.by_http()
    await time_b1(ways)
    titles = ("first, ms", "at most", "between", "p99", "tokens/s")
    print("users way      " + "".join(f"{title:>12}" for title in titles))
    for users in REQUESTS_OF_A_USER:
        for way in (ways.directly, ways.by_http):
            await time_users(way, users)


def main(folder, prompt_tokens=1024, answer_tokens=WARM_UP_STEPS + 128):
    with (
        decoded.Daemon() as daemon,
        decoded.connect(daemon.url) as client,
        tempfile.TemporaryDirectory() as text,
    ):
        model = client.add_model(folder, "bench", random=True)
        print(client.info("device.name"))
        ways = Ways(
            model, *write_tokenizer(text, model.vocabulary), int(prompt_tokens), int(answer_tokens)
        )
        command = [
            "-m",
            "decoded",
            "serve",
            "--url",
            daemon.url,
            "--tokenizer",
            text,
            "--port",
            "0",
        ]
        with subprocess.Popen(
            [sys.executable, *command], stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                ways.address = urlsplit(server.stdout.readline().split()[-1])
                asyncio.run(measure(ways))
            finally:
                server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
