"""A small model with random weights, and sequences on it, by the requests of docs/protocol.md.

Its layers outweigh its embedding, so a wrong token anywhere in a cache or a state shows in the
log-probabilities. `check` compares those of a generation with the logits of a fresh sequence.
"""

import itertools

import numpy as np
import pynng
from harness import checked

VOCABULARY, WIDTH, PAGE = 100, 128, 16
TOKENS, SEQUENCES, SEQUENCES_PLUS_1 = -1, -2, -3
TEMPORARY, POOL, INPUT = (kind << 56 for kind in (1, 2, 3))
TOLERANCE = 0.15  # of a log-probability, between passes of different shapes


class Blueprint:
    def __init__(self, client, **spec):
        self.client, self.random = client, np.random.default_rng(0)
        self.spec = {"vocabulary": VOCABULARY, "context": 1024, "page_tokens": PAGE, **spec}
        self.calls, self.pools, self.buffers, self.numbers = [], [], [], itertools.count(1)

    def weight(self, values, dtype="bf16"):
        values = np.asarray(values, "f4")
        data = (values.view("u4") >> 16).astype("u2") if dtype == "bf16" else values
        self.buffers.append(self.client.put(data.view("u1"), "weights")["buffer"])
        return {"buffer": self.buffers[-1], "dtype": dtype, "shape": values.shape}

    def matrix(self, rows, gain=1.0):
        return self.weight(self.random.normal(0, gain * WIDTH**-0.5, (rows, WIDTH)))

    def temporary(self, *shape, dtype="bf16"):
        return {"buffer": TEMPORARY + next(self.numbers), "dtype": dtype, "shape": shape}

    def pool(self, per, *shape, dtype="bf16"):
        self.pools.append({"per": per, "bytes": int(np.prod(shape)) * (4 if dtype == "f32" else 2)})
        return {"buffer": POOL + len(self.pools) - 1, "dtype": dtype, "shape": (1, *shape)}

    def call(self, op, options=None, **tensors):
        self.calls.append({"op": op, "tensors": tensors, "options": options or {}})

    def project(self, x, rows, gain=1.0):
        out = self.temporary(TOKENS, rows)
        self.call("gemv", w=self.matrix(rows, gain), x=x, norm_weight=self.ones, out=out)
        return out

    def add(self, x, mixed):
        mixed = {**mixed, "shape": (TOKENS, WIDTH)}
        self.call("gemv", w=self.matrix(WIDTH, 3), x=mixed, residual=x, out=x)

    def request(self, logits):
        return {"spec": self.spec, "pools": self.pools, "calls": self.calls, "logits": logits}


def given(number, *shape):
    return {"buffer": INPUT + number, "dtype": "i32", "shape": shape}


def as_heads(tensor):
    return {**tensor, "shape": (TOKENS, 1, WIDTH)}


def add_gdn(b, x):
    mixed = b.temporary(TOKENS, 1, WIDTH)
    b.call(
        "gdn_decode",
        {"first_live_slot": 0},
        mixed_qkv=b.project(x, 3 * WIDTH),
        a=b.project(x, 1),
        b=b.project(x, 1),
        a_log=b.weight([-4], "f32"),
        dt_bias=b.weight([0], "f32"),
        conv_weight=b.weight(b.random.normal(0, 0.5, (3 * WIDTH, 4))),
        conv_state=b.pool("slot", 3, 3 * WIDTH),
        state=b.pool("slot", 1, WIDTH, WIDTH, dtype="f32"),
        output_gate=as_heads(b.project(x, WIDTH)),
        norm_weight=b.ones,
        state_indices=given(6, SEQUENCES),
        cu_seqlens=given(5, SEQUENCES_PLUS_1),
        out=mixed,
    )
    b.add(x, mixed)


def add_attention(b, x):
    q, k, v = (as_heads(b.project(x, WIDTH, 1.3)) for _ in range(3))
    caches = {name: b.pool("page", PAGE, 1, WIDTH) for name in ("k_cache", "v_cache")}
    turning = {"positions": given(1, TOKENS), "frequencies": b.weight(0.5 ** np.arange(8), "f32")}
    b.call("gqa_append", q=q, k=k, v=v, slots=given(2, TOKENS), q_out=q, **caches, **turning)
    mixed = b.temporary(TOKENS, 1, WIDTH)
    b.call(
        "gqa_decode",
        q=q,
        block_table=given(3, SEQUENCES, -(-b.spec["context"] // PAGE)),
        kv_lens=given(4, SEQUENCES),
        qo_indptr=given(5, SEQUENCES_PLUS_1),
        out=mixed,
        **caches,
    )
    b.add(x, mixed)


def describe(client, name="m", recurrent=True, **spec):
    """The blueprint, and the fields of its `add_model`."""
    b = Blueprint(client, name=name, **{"pool_tokens": 8192, "pool_sequences": 16, **spec})
    b.ones, x = b.weight(np.ones(WIDTH), "f32"), b.temporary(TOKENS, WIDTH)
    table = b.weight(b.random.normal(0, 1, (VOCABULARY, WIDTH)))
    b.call("embed", table=table, ids=given(0, TOKENS), out=x)
    if recurrent:
        add_gdn(b, x)
    add_attention(b, x)
    last, logits = b.temporary(SEQUENCES, WIDTH), b.temporary(SEQUENCES, VOCABULARY, dtype="f32")
    b.call("embed", table=x, ids=given(7, SEQUENCES), out=last)
    head = b.matrix(VOCABULARY, 1.5)
    b.call("gemv", {"out_dtype": "f32"}, w=head, x=last, norm_weight=b.ones, out=logits)
    return b, b.request(logits["buffer"])


def add_model(client, *arguments, **spec):
    b, fields = describe(client, *arguments, **spec)
    client.ask("add_model", **fields)
    for buffer in b.buffers:
        client.ask("free", buffer=buffer)


def words(values, dtype="i4"):
    return np.asarray(values, dtype).tobytes()


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, length).tolist()


def log_softmax(logits):
    shifted = logits.astype("f8") - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


class Talker:
    """One client's sequences."""

    def __init__(self, client):
        self.client, self.sequences, self.receipt = client, {}, 0

    def insist(self, kind, **fields):
        while (reply := self.client.submit(kind, **fields)())["code"] == "outcome_unknown":
            pass
        return checked(reply)

    def open(self, model="m"):
        made = Sequence(self, model, [])
        self.client.ask("open", sequence=made.id, model=model)
        return made

    def poll(self):
        return {"type": "receive", "token": self.client.token, "after": self.receipt}

    def receive(self):
        try:
            reply = checked(self.client.exchange(self.poll()))
        except pynng.ConnectionReset:
            return
        self.receipt = reply.get("receipt", self.receipt)
        for news in reply.get("news", []):
            self.sequences[news["sequence"]].take(news)


class Sequence:
    def __init__(self, talker, model, tokens):
        self.talker, self.model, self.tokens, self.turn = talker, model, tokens, 0
        self.id = len(talker.sequences) + 1
        talker.sequences[self.id] = self

    def begin(self, kind, prompt, first, **fields):
        fields.update(sequence=self.id, turn=self.turn + 1, at=len(self.tokens))
        self.talker.insist(kind, tokens=words(prompt), **fields)
        self.tokens, self.turn, self.first = [*self.tokens, *prompt], self.turn + 1, first
        self.results, self.logprobs, self.tops, self.end, self.failure = [], [], [], None, None
        return self

    def feed(self, prompt, rows=0):
        self.begin("feed", prompt, len(self.tokens) + len(prompt) + 1 - rows, logits=rows)
        return np.array(self.wait().results) if rows else self

    def start(self, prompt=(), max_tokens=20, logprobs=True, **fields):
        first = len(self.tokens) + (0 if fields.get("prompt_logprobs") else len(prompt))
        return self.begin(
            "generate", prompt, first, max_tokens=max_tokens, logprobs=logprobs, **fields
        )

    def take(self, news):
        if news.get("turn", self.turn) != self.turn:
            return
        known = self.first + len(self.results) - news.get("position", 0)
        assert known >= 0, "results were skipped"
        if "logits" in news:
            self.results += list(
                np.frombuffer(news["logits"], "f4").reshape(-1, VOCABULARY)[known:]
            )
        tokens = np.frombuffer(news.get("tokens", b""), "i4").tolist()
        self.results += tokens[known:]
        self.tokens += tokens[max(len(self.tokens) - news.get("position", 0), 0) :]
        self.logprobs += np.frombuffer(news.get("logprobs", b""), "f4").tolist()[known:]
        if "top_tokens" in news:
            top = np.frombuffer(news["top_tokens"], "i4"), np.frombuffer(news["top_logprobs"], "f4")
            self.tops += list(
                zip(*(each.reshape(len(tokens), -1)[known:] for each in top), strict=True)
            )
        self.end, self.failure = news.get("end"), news if "code" in news else None

    def wait(self, count=None):
        """Until its end, or until it has so many results."""
        while not self.end and not self.failure and (count is None or len(self.results) < count):
            self.talker.receive()
        if self.failure:
            checked(self.failure)
        return self

    def generate(self, *arguments, **fields):
        return self.start(*arguments, **fields).wait().results

    def cancel(self):
        self.turn, self.end = self.turn + 1, "cancelled"
        self.talker.insist("feed", sequence=self.id, turn=self.turn, at=len(self.tokens))
        return self

    def fork(self, length=None):
        made = Sequence(self.talker, self.model, self.tokens[:length])
        self.talker.client.ask("fork", sequence=made.id, parent=self.id, length=len(made.tokens))
        return made

    def close(self):
        self.talker.client.ask("close", sequence=self.id)

    def expected(self):
        """The log-probabilities for each result, from a sequence that has shared nothing."""
        fresh = self.talker.open(self.model)
        logits = fresh.feed(self.tokens[:-1], len(self.tokens) - max(self.first, 1))
        fresh.close()
        return log_softmax(logits)

    def check(self):
        expected = self.wait().expected()
        drawn, logprobs = self.results[-len(expected) :], self.logprobs[-len(expected) :]
        assert len(self.results) == len(self.logprobs) == len(self.tokens) - self.first
        np.testing.assert_allclose(logprobs, expected[np.arange(len(drawn)), drawn], atol=TOLERANCE)
        return self


def figures(daemon, model="m"):
    return daemon.stats()["models"][model]


def is_empty(daemon, model="m"):
    now = figures(daemon, model)
    return now["sequences"] == now["pages_used"] == now["slots_used"] == 0
