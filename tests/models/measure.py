"""When logits are right: about as near to transformers' in float32 as its own are in bf16."""

import numpy as np


def errors(got, exact):
    """The relative L2 error at each position."""
    assert got.shape == exact.shape
    return np.linalg.norm(got.astype("f8") - exact, axis=-1) / np.linalg.norm(exact, axis=-1)


def assert_right(got, exact, bf16_errors, what=""):
    ours, theirs = np.percentile(errors(got, exact), [50, 90]), np.percentile(bf16_errors, [50, 90])
    print(f"{what}: median and 90th percentile {ours.round(4)}, transformers' {theirs.round(4)}")
    assert np.isfinite(got).all() and (ours <= theirs * [1.5, 2]).all(), (what, ours, theirs)


def feed_in_pieces(model, tokens, sizes):
    """The logits of all tokens, fed so many at a time, round and round."""
    pieces, done = [], 0
    with model.sequence() as sequence:
        while done < len(tokens):
            size = sizes[len(pieces) % len(sizes)]
            pieces.append(sequence.feed(tokens[done : done + size], logits="all"))
            done += size
    return np.concatenate(pieces)


def assert_right_however_fed(model, tokens, exact, bf16_errors):
    assert_right(feed_in_pieces(model, tokens, [len(tokens)]), exact, bf16_errors, "at once")
    assert_right(feed_in_pieces(model, tokens, [1]), exact, bf16_errors, "one by one")
    with model.sequence() as generating, model.sequence() as reading:
        generating.feed(tokens[::-1][:5])
        stream = generating.generate(max_tokens=500, stop_tokens=[], temperature=1, seed=1)
        next(stream)
        reading.feed(tokens[::-1] * 3)
        got = feed_in_pieces(model, tokens, [3, 1, 66, 2, 17, 9])
    assert_right(got, exact, bf16_errors, "in pieces, beside others")


def assert_repeatable(sequence, token, repeats):
    """The step that follows the sequence gives the same bits each time, in a fork of its own."""

    def step():
        with sequence.fork() as fork:
            return fork.feed([token], logits="last").tobytes()

    first = step()
    for repeat in range(1, repeats):
        is_same = step() == first  # pytest would take minutes to explain the difference
        assert is_same, f"repeat {repeat} has other bits"
