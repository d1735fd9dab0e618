"""Models in the daemon: adding and removing them, their figures, and what they outlive."""

import json
import signal
import subprocess

import pytest
from harness import Client, Refused, ctl, eventually, program
from small_model import (
    INPUT,
    POOL,
    SEQUENCES,
    TOKENS,
    VOCABULARY,
    WIDTH,
    Blueprint,
    Talker,
    add_model,
    describe,
    figures,
    given,
    is_empty,
    prompt_of,
)
from workloads import holdings

WARM = {"temperature": 1}


def test_a_model_outlives_its_publisher_and_goes_with_all_its_memory(daemon, client):
    before = holdings(daemon)
    with Client(daemon.url) as publisher:
        add_model(publisher, "b", end_tokens=[2], sampling={"top_k": 5}, source="/some/where")
        add_model(publisher, "a", recurrent=False)
        publisher.ask("bye")
    first, second = (each["spec"] for each in client.ask("models")["models"])
    assert (first["name"], second["name"], second["source"]) == ("a", "b", "/some/where")
    assert (second["end_tokens"], second["sampling"]) == ([2], {"top_k": 5})
    assert client.ask("list")["names"] == []
    talker = Talker(client)
    both = [talker.open(name).start([1], 60, sampling=WARM, stop_tokens=[]) for name in "ab"]
    for each in both:
        each.check().start([1], 900, stop_tokens=[]).wait(1)
        client.ask("remove_model", name=each.model)
        with pytest.raises(Refused, match=r"not_found: .*model has been removed"):
            each.start([1])
        each.close()
    assert holdings(daemon) == before
    assert client.submit("open", sequence=9, model="a")()["code"] == "not_found"


def test_a_generation_is_told_when_its_model_goes(client):
    add_model(client)
    made = Talker(client).open().start([1], mask_each=True)
    client.ask("remove_model", name="m")
    with pytest.raises(Refused, match="model has been removed"):
        made.wait()


def test_a_name_is_taken_once(client):
    add_model(client)
    with pytest.raises(Refused, match="exists: there is a model 'm' already"):
        add_model(client)


def test_a_model_that_does_not_fit_is_told_what_it_needs_and_what_there_is(start_daemon):
    daemon = start_daemon("--max-memory", "64M")
    with Client(daemon.url) as client:
        b, fields = describe(client, pool_tokens=1 << 20)
        with pytest.raises(Refused, match=r"needs 51\d\.\d MiB for a pool .* MiB of --max-memory"):
            client.ask("add_model", **fields)
        with pytest.raises(Refused, match=r"needs 1.0 GiB for its weights.* \(64.0 MiB\)"):
            client.ask("check_model", spec={**b.spec, "weight_bytes": 1 << 30})
        b.spec.update(pool_tokens=0, pool_sequences=0)
        client.ask("add_model", **fields)
        add_model(client, "second", pool_tokens=0, pool_sequences=0)
        assert figures(daemon, "second")["context"] == 1024


def test_the_flags_size_a_pool_and_a_small_one_shortens_the_context(start_daemon):
    daemon = start_daemon("--pool-tokens", 160, "--pool-sequences", 3)
    with Client(daemon.url) as client:
        add_model(client, pool_tokens=0, pool_sequences=0)
        now = figures(daemon)
        assert (now["pages"], now["slots"], now["context"]) == (10, 3, 160)
        with pytest.raises(Refused, match="is 160, which is all that its pool holds"):
            Talker(client).open().feed(prompt_of(161))


@pytest.mark.parametrize("page, asked, made", [(1, 1, 2), (48, 2**30, 2**30 // 48 * 48)])
def test_a_pool_is_rounded_to_a_size_that_clients_can_read(daemon, client, page, asked, made):
    b = Blueprint(client, name="m", page_tokens=page, pool_tokens=asked)
    x, logits = b.temporary(SEQUENCES, WIDTH), b.temporary(SEQUENCES, VOCABULARY, dtype="f32")
    every = b.temporary(TOKENS, WIDTH)
    b.call("embed", table=b.matrix(VOCABULARY), ids=given(0, TOKENS), out=every)
    b.call("embed", table=every, ids=given(7, SEQUENCES), out=x)
    b.call("gemv", {"out_dtype": "f32"}, w=b.matrix(VOCABULARY), x=x, out=logits)
    client.ask("add_model", **b.request(logits["buffer"]))
    assert json.loads(ctl(daemon, "model", "ls", "--json").stdout)[0]["pool_tokens"] == made


def test_nobody_can_read_a_models_memory_or_change_its_weights(daemon, client):
    b, fields = describe(client)
    client.ask("add_model", **fields)
    assert client.submit("write", buffer=b.buffers[0], data=b"x")()["code"] == "denied"
    with Client(daemon.url) as other:
        for handle in range(1, other.hello["client"]):
            assert other.submit("read", buffer=handle, size=1)()["code"] == "bad_handle"
            if handle not in b.buffers:
                assert client.submit("read", buffer=handle, size=1)()["code"] == "bad_handle"
        with pytest.raises(Refused, match="bad_handle"):
            other.ask("add_model", **{**fields, "spec": {**b.spec, "name": "stolen"}})


def test_a_description_that_could_leak_or_overrun_is_refused(daemon, client):
    b, fields = describe(client)
    x = b.calls[0]["tensors"]["out"]
    own = client.ask("alloc", size=1 << 20, memory="host")["buffer"]
    weights = client.ask("alloc", size=1 << 20, memory="weights")["buffer"]
    ids = {"buffer": INPUT, "dtype": "i32", "shape": (TOKENS, 1)}
    pool = {**x, "buffer": POOL + 2, "shape": (1, WIDTH)}
    for source, target, cause in [
        (x, {**x, "buffer": own}, "dst: buffer .* must be allocated as `weights`"),
        (x, {**x, "buffer": weights}, "dst: a model may write only its temporaries and pools"),
        ({**ids, "buffer": INPUT + 1}, ids, "dst: a model may write only"),
        ({**ids, "offset": 4}, ids, "src: .* overruns"),
        ({**pool, "offset": 1 << 20}, pool, "src: .* overruns"),
        ({**pool, "buffer": POOL + 9}, x, "src: .* is no temporary, pool or input"),
        ({"name": "other"}, x, "src: a model's tensors must be in buffers"),
    ]:
        extra = {"op": "copy", "tensors": {"src": source, "dst": target}}
        with pytest.raises(Refused, match=rf"call {len(b.calls)} \(copy\): {cause}"):
            client.ask("add_model", **{**fields, "calls": [*b.calls, extra]})
    with pytest.raises(Refused, match="no call writes the logits"):
        client.ask("add_model", **{**fields, "calls": b.calls[:-1]})
    client.ask("add_model", **fields)


def test_a_call_that_would_misread_pages_or_slots_is_refused(client):
    _, fields = describe(client)

    def refused(cause, **changes):
        with pytest.raises(Refused, match=cause):
            client.ask("add_model", **{**fields, **changes})

    def all_per(unit):
        return [{**pool, "per": unit} for pool in fields["pools"]]

    longer = {**fields["spec"], "page_tokens": 32, "context": 2048}
    refused(r"\(gqa_append\): k_cache: has 16 rows in a page, .* page_tokens, 32", spec=longer)
    refused(r"\(gqa_append\): k_cache: is a pool of slots", pools=all_per("slot"))
    refused(r"\(gdn_decode\): state: is a pool of pages", pools=all_per("page"))
    refused(
        r"\(gdn_decode\): first_live_slot: got 1, needs 0",
        calls=[{**c, "options": {}} if c["op"] == "gdn_decode" else c for c in fields["calls"]],
    )


def test_a_fault_in_a_pass_fails_the_sequence_that_causes_it_alone(client):
    b, fields = describe(client)
    b.calls[0]["tensors"]["table"]["shape"] = (VOCABULARY // 2, WIDTH)
    client.ask("add_model", **fields)
    talker, low_tokens = Talker(client), b"\xff" * 6 + bytes(10)
    beside = talker.open().start([1], 200, sampling=WARM, mask=low_tokens)
    with pytest.raises(Refused, match=r"bad_index: a pass of model 'm' failed: call 0 \(embed\)"):
        talker.open().generate([VOCABULARY - 1])
    assert len(beside.check().results) == 200


def test_the_stats_the_metrics_and_top_show_a_model(start_daemon):
    daemon, name = start_daemon("--metrics", "127.0.0.1:0"), 'a"} é'
    with Client(daemon.url) as client:
        add_model(client, name)
        Talker(client).open(name).generate(prompt_of(40), 10)
        now, page = figures(daemon, name), daemon.get("/metrics")[1]
        counts = [sum(now[key]["buckets"]) for key in ("first_token_time", "next_token_time")]
        assert counts == [1, 9] and (now["tokens_generated"], now["pages_used"]) == (10, 4)
        assert 'decoded_model_tokens_generated_total{model="a\\"} é"} 10\n' in page
        assert 'decoded_model_next_token_seconds_count{model="a\\"} é"} 9\n' in page
        lines = ctl(daemon, "top", "--count", 1).stdout.splitlines()
        heading = next(i for i, line in enumerate(lines) if line.endswith("MODEL"))
        assert lines[heading + 1].endswith(name) and lines[heading + 1].split()[4] == "1.0"


def test_the_c_example_generates(daemon, client):
    add_model(client)
    words = [program("example_generate"), "m", daemon.url]
    assert len(subprocess.run(words, capture_output=True, check=True).stdout.split()) == 32
    assert is_empty(daemon)


# ---- Recovery ----


@pytest.mark.parametrize("number, recurrent", [(signal.SIGKILL, True), (signal.SIGHUP, False)])
def test_generations_outlive_the_engine(daemon, client, number, recurrent):
    """They cannot end before the restart, since unread log-probabilities hold them up."""
    add_model(client, recurrent=recurrent, context=1 << 14, pool_tokens=1 << 15)
    talker, flat = Talker(client), {"sampling": {"temperature": 1e6}, "seed": 1}
    idle = talker.open().start(prompt_of(50), sampling=WARM).wait()
    masked = talker.open().start([1], 2, mask=b"\x02" + bytes(15), mask_each=True).wait(1)
    made = [talker.open().start(prompt_of(30, i), None, top_logprobs=2, **flat) for i in range(2)]
    made[0].wait(5)
    daemon.kill_engine(number)
    client.ask("allow", sequence=masked.id, mask=b"\x04" + bytes(15))
    talker.receive()
    count = max(len(each.results) for each in made) + 30
    first, second = (each.wait(count).cancel() for each in made)
    assert first.check().results[:count] == second.check().results[:count]
    assert masked.check().results == [1, 2]
    idle.start([1], sampling=WARM).check()


def test_a_penalty_remembers_what_came_before_a_crash(daemon, client):
    add_model(client)
    everything = b"\xff" * 16
    settings = {"sampling": {"presence_penalty": 1e3}, "mask": everything, "mask_each": True}
    made = Talker(client).open().start([1], VOCABULARY, **settings)
    for count in range(1, VOCABULARY):
        made.wait(count)
        if count == 50:
            daemon.kill_engine()
        client.ask("allow", sequence=made.id, mask=everything)
    assert sorted(made.check().results) == list(range(VOCABULARY))


def test_a_request_that_comes_again_changes_nothing(daemon, client):
    add_model(client)
    made = Talker(client).open().start([1], 30, sampling=WARM).wait(5)
    daemon.kill_engine()
    client.ask("generate", sequence=made.id, turn=made.turn, at=0, tokens=b"\1\0\0\0")
    assert len(made.check().results) == 30


def test_results_whose_reply_was_lost_come_again(client):
    add_model(client)
    talker = Talker(client)
    made = talker.open().start([1], 150, sampling=WARM)
    while not made.end:
        talker.receive()
        if not made.end:
            client.exchange(talker.poll())
    assert len(made.check().results) == 150


def test_the_sequences_of_a_client_that_left_between_engines_go(daemon, client):
    add_model(client)
    with Client(daemon.url) as other:
        Talker(other).open().start([1], 900)
        daemon.kill_engine()
        assert figures(daemon)["sequences"] == 1
        daemon.admin("evict", client=other.hello["client"])
    daemon.kill_engine()
    eventually(lambda: is_empty(daemon))
