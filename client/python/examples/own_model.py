"""A model of your own: one attention layer with random weights, which any client can then use."""

import numpy as np

import decoded

VOCABULARY, WIDTH, HEADS, HEAD, PAGE = 1000, 256, 4, 64, 64


def build(client: decoded.Client) -> decoded.Model:
    random = np.random.default_rng(0)

    def matrix(rows: int) -> np.ndarray:
        return random.normal(0, WIDTH**-0.5, (rows, WIDTH))

    with client.build_model("mine", vocabulary=VOCABULARY, context=2048, page_tokens=PAGE) as b:
        table = b.weight(matrix(VOCABULARY), "bf16")
        ones = b.weight(np.ones(WIDTH, np.float32))
        x = b.temporary(["tokens", WIDTH])
        b.call("embed", table=table, ids=b.token_ids, out=x)

        qkv = b.temporary(["tokens", 3 * WIDTH])
        b.call("gemv", w=b.weight(matrix(3 * WIDTH), "bf16"), x=x, norm_weight=ones, out=qkv)
        q, k, v = (qkv[:, i * WIDTH : (i + 1) * WIDTH].split(1, HEADS) for i in range(3))
        caches = {name: b.pool(["pages", PAGE, HEADS, HEAD]) for name in ("k_cache", "v_cache")}
        b.call("gqa_append", q=q, k=k, v=v, slots=b.cache_slots, q_out=q, **caches)
        mixed = b.temporary(["tokens", HEADS, HEAD])
        pages = {"block_table": b.block_table, "kv_lens": b.lengths, "qo_indptr": b.starts}
        b.call("gqa_decode", q=q, out=mixed, **caches, **pages)
        b.call("gemv", w=b.weight(matrix(WIDTH), "bf16"), x=mixed.join(1), residual=x, out=x)

        # Only the tokens that a result follows go through the head.
        last = b.temporary(["sequences", WIDTH])
        b.call("embed", table=x, ids=b.rows, out=last)
        logits = b.temporary(["sequences", VOCABULARY], "f32")
        b.call("gemv", w=table, x=last, norm_weight=ones, out=logits, out_dtype="f32")
        return b.publish(logits)


def main() -> None:
    with decoded.Daemon() as daemon:
        with decoded.connect(daemon.url) as builder:
            build(builder)
        with decoded.connect(daemon.url) as client, client.model("mine").sequence() as sequence:
            print(list(sequence.generate([1, 2, 3], max_tokens=16, temperature=0.8, seed=1)))


if __name__ == "__main__":
    main()
