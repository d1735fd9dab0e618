"""What PyTorch can do to a tensor behind the back of a step or a call."""

import threading

import pytest

import decoded

torch = pytest.importorskip("torch")


def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize("way", ["run", "submit", "enqueue"])
@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, lambda x: x.resize_(1 << 20)])
def test_a_step_refuses_a_tensor_whose_memory_has_moved(client, way, move):
    w = ones(4, 16)
    with client.record() as step:
        out = step.gemv(w=w, x=ones(1, 16))
    step.run()
    move(out)
    with pytest.raises(decoded.BadArgument, match="out of call 0: its memory has moved"):
        getattr(step, way)()
    with pytest.raises(decoded.BadArgument, match="w of call 0: its memory has moved"):
        with client.record() as step:
            step.gemv(w=w, x=ones(1, 16))
            move(w)


def test_a_step_that_rings_refuses_it_too(local):
    x = local.tensor(ones(1, 16), "host").torch()
    with local.record() as step:
        step.gemv(w=local.tensor(ones(4, 16)), x=x)
    step.run()
    x.share_memory_()
    with pytest.raises(decoded.BadArgument, match="x of call 0"):
        step.run()


def test_a_step_from_inference_mode_runs_outside_it(client):
    with torch.inference_mode(), client.record() as step:
        out = step.gemv(w=ones(4, 16), x=ones(1, 16), expert_ids=torch.tensor([0]))
    step.run()
    assert (out == 16).all()


def test_a_lazily_negated_view_is_refused(local):
    with pytest.raises(decoded.BadArgument, match="x: .*resolve_neg"):
        local.gemv(w=ones(4, 16), x=ones(1, 16)._neg_view())


def test_threads_keep_each_others_rows_of_a_copied_cache(client):
    kv = 0 * ones(4, 32, 576)

    def append(first):
        for slot in range(first, first + 32):
            client.mla_append(rows=ones(1, 576), slots=torch.tensor([slot]), kv=kv)

    threads = [threading.Thread(target=append, args=(32 * page,)) for page in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert (kv == 1).all()


def test_a_run_that_no_stream_can_order_is_not_left_out_of_a_graph(remote, monkeypatch):
    x = remote.tensor(ones(1, 16))
    with remote.record() as step:
        step.gemv(w=x, x=x)
    monkeypatch.setattr(decoded._cuda, "is_capturing", lambda: True)
    with pytest.raises(decoded.Unsupported, match="cannot capture"):
        step.enqueue()
