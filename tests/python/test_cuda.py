"""This process's GPU memory and streams, with a daemon on the same GPU."""

import os
import subprocess
import sys

import numpy as np
import problems
import pytest
from kits import Torch, eventually
from problems import assert_close, check, normal, wide

import decoded

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.cuda
OWN_ALLOCATION = 64 << 20  # bytes, for which PyTorch asks the driver anew
SLEEP_CYCLES = 50_000_000


def test_slices_of_one_allocation_share_one_import(local):
    whole = torch.arange(OWN_ALLOCATION // 4, dtype=torch.int32, device="cuda").view(-1, 1024)
    with local.record() as step:
        step.copy(src=whole[-2:, 8:24], dst=whole[5:7, 100:116])
    before = local.stats()["doorbell_runs"]
    step.run()
    assert torch.equal(whole[5:7, 100:116], whole[-2:, 8:24])
    counters = local.counters()
    assert (counters["imports"], counters["buffers"], counters["memory_bytes"]) == (1, 1, 0)
    assert local.stats()["doorbell_runs"] == before + 1


def test_a_new_allocation_at_an_old_address_is_not_the_old_one(local):
    out, addresses = local.empty((1, 4), "u8"), set()
    for value in range(1, 6):
        torch.cuda.empty_cache()
        source = torch.full((OWN_ALLOCATION // 4, 4), value, dtype=torch.uint8, device="cuda")
        addresses.add(source.data_ptr())
        local.copy(src=source[-1:], dst=out)
        assert local.read(out).tolist() == [[value] * 4]
        del source
        local.close_imports()
    assert len(addresses) < 5, "the driver reused no address, so this showed nothing"


def test_an_allocation_stays_until_the_daemon_has_closed_it(local):
    def is_allocated():
        torch.cuda.empty_cache()
        return address in [each["address"] for each in torch.cuda.memory_snapshot()]

    torch.cuda.empty_cache()
    out, source = (
        local.empty((1, 4), "u8"),
        torch.ones(OWN_ALLOCATION // 4, 4, device="cuda").byte(),
    )
    address = source.data_ptr()
    with local.record() as step:
        step.copy(src=source[:1], dst=out)
    del source
    local.close_imports()
    assert is_allocated() and local.counters()["imports"] == 1
    step.run()
    assert local.read(out).tolist() == [[1] * 4]
    del step
    eventually(lambda: not is_allocated())
    assert local.counters()["imports"] == 0


def test_the_daemons_memory_is_a_cuda_tensor(local):
    problem = problems.gemv()
    given = {name: local.tensor(array).torch() for name, array in problem.arguments.items()}
    given["x"] = torch.from_dlpack(local.empty((5, 48), torch.bfloat16))[2:].copy_(given["x"])
    check(problem, Torch("cuda"), given, local.gemv(**given))
    assert local.counters()["imports"] == 0
    with pytest.raises(decoded.BadArgument, match="on the GPU"):
        local.empty(1, "u8").numpy()


def test_mapped_memory_is_freed_after_the_kernels_that_use_it(local):
    keeps_the_slab, held = local.empty(1, "u8").torch(), local.empty(256, "u8").torch()
    torch.cuda._sleep(SLEEP_CYCLES)
    held.fill_(1)
    del held
    assert not local.empty(256, "u8").torch().any() and not keeps_the_slab.any()


def test_a_call_waits_for_the_current_stream(client):
    kit, problem = Torch("cuda"), problems.gemv()
    given = kit.put_all(problem.arguments)
    late = torch.zeros_like(given["x"])
    client.gemv(**given)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLEEP_CYCLES)
        check(problem, kit, {}, client.gemv(**given | {"x": late.copy_(given["x"])}))


def doubling_step(client):
    """`out` becomes twice `x`, or zeros for a bad `ids`."""
    x, w = Torch("cuda").put(normal(1, 1, 16)), torch.eye(16, device="cuda").bfloat16() * 2
    ids = torch.zeros(1, dtype=torch.int64, device="cuda")
    with client.record() as step:
        out = step.gemv(x=x, w=w, expert_ids=ids)
    return step, x, out, ids


def test_enqueue_keeps_the_order_of_the_stream(local):
    step, x, out, _ = doubling_step(local)
    expected = x * 2**8
    step.enqueue()
    local.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(SLEEP_CYCLES)
        for _ in range(8):
            step.enqueue()
            x.copy_(out)
    local.synchronize()
    assert stream.query() and torch.equal(x, expected)
    assert local.counters()["doorbells"] == 2


def test_a_graph_replays_a_step(local):
    (step, x, out, ids), graph = doubling_step(local), torch.cuda.CUDAGraph()
    expected, doomed = wide(x.float().cpu()) * 3**3, local.empty(4, "u8").torch()
    with torch.cuda.graph(graph):
        step.enqueue()
        del doomed
        x += out
        with pytest.raises(decoded.Unsupported, match="cannot capture"):
            step.run()
    del step
    for _ in range(3):
        graph.replay()
    local.synchronize()
    assert_close(np.asarray(x.float().cpu()), expected, 1e-2)
    ids[0] = 4
    graph.replay()
    with pytest.raises(decoded.BadIndex, match=r"expert_ids\[0\] = 4"):
        local.synchronize()


def test_a_graph_captures_a_step_that_has_only_the_daemons_tensors(local):
    x, graph = local.tensor(np.ones((1, 16), "f2")), torch.cuda.CUDAGraph()
    with local.record() as step:
        out = step.gemv(w=x, x=x)
    with torch.cuda.graph(graph):
        step.enqueue()
    assert local.read(out).item() == 0
    graph.replay()
    local.synchronize()
    assert local.read(out).item() == 16


EXPANDABLE = """
import sys, torch, decoded
client = decoded.connect(sys.argv[1])
w, x = torch.ones(2, 2, 16, device="cuda").bfloat16()
try:
    client.gemv(w=w, x=x)
except decoded.Unsupported as refusal:
    print(refusal)
shared = client.gemv(w=client.tensor(w), x=client.tensor(x).torch())
print(shared.sum().item(), decoded.ops.gemv(w=w, x=x).sum().item())
"""


def test_expandable_segments_are_refused_with_the_fix(daemon):
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    command = [sys.executable, "-c", EXPANDABLE, daemon.url]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    refusal, results = done.stdout.splitlines()
    assert "turn off expandable_segments" in refusal and "from the daemon" in refusal
    assert results == "64.0 64.0"
