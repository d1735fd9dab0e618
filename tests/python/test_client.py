"""Buffers, published tensors and steps."""

import concurrent.futures
import gc

import numpy as np
import problems
import pytest
from kits import BF16, Torch, eventually
from problems import assert_close, normal, wide

import decoded


def test_a_tensor_is_zeroed_written_and_read(client, kit):
    tensor, values = client.empty((3, 4, 8), "bf16"), normal(1, 3, 4, 8)
    assert (tensor.shape, tensor.dtype) == ((3, 4, 8), "bf16")
    assert not client.read(tensor).any()
    client.write(tensor, kit.put(values))
    for key in (1, np.s_[1:, ::2], np.s_[..., 3], np.s_[2, 3, 7], np.s_[:, 1, 2:6], np.s_[3:]):
        part = np.asarray(-values[key])
        client.write(tensor[key], kit.put(part))
        values[key] = part
        assert client.read(tensor[key]).tobytes() == part.tobytes()
        assert client.read(tensor).tobytes() == values.tobytes()
    transposed = client.tensor(kit.permute(kit.put(values), (2, 0, 1)))
    assert client.read(transposed.permute(1, 2, 0)).tobytes() == values.tobytes()
    assert client.read(client.tensor(tensor[1])).tobytes() == values[1].tobytes()


def test_views_agree_with_numpy(local):
    values = np.arange(240, dtype=np.int32).reshape(4, 6, 10)
    tensor = local.tensor(values)
    for key in (np.s_[:], np.s_[:, :, :8], np.s_[::2], np.s_[:, 2:4], np.s_[1:2, :, ::2]):
        for shape in [(-1,), (2, -1), (-1, 2), (2, 1, 2, -1), (-1, 6, 1, 2), (-1, 3, 2, 2, 4)]:
            try:
                expected = values[key].reshape(shape, copy=False)
            except ValueError:
                with pytest.raises(decoded.BadArgument, match="has no view"):
                    tensor[key].view(*shape)
            else:
                assert np.array_equal(local.read(tensor[key].view(*shape)), expected)


def test_mistakes_with_memory(local, remote):
    tensor = local.empty((2, 4), np.float32)
    for error, message, attempt in [
        (decoded.BadArgument, "needs f32", lambda: local.write(tensor, np.ones((2, 4)))),
        (decoded.BadArgument, r"\[2, 4\]", lambda: local.write(tensor, np.ones(8, "f4"))),
        (decoded.BadArgument, "negative", lambda: local.empty((-1, 2), "u8")),
        (decoded.BadArgument, "dtype", lambda: local.empty(2, "float")),
        (decoded.BadArgument, "memory", lambda: local.empty(2, "u8", "disk")),
        (decoded.BadArgument, "backwards", lambda: tensor[::-1]),
        (IndexError, "range", lambda: tensor[2]),
        (IndexError, "too many", lambda: tensor[0, 0, 0]),
        (decoded.Limit, "max-memory", lambda: local.empty(2**50, "u8")),
        (decoded.Limit, "any memory", lambda: local.empty((2**32, 2**32), "u8")),
        (decoded.BadHandle, "another client", lambda: remote.read(tensor)),
        (decoded.BadHandle, "src: .*another client", lambda: remote.copy(src=tensor, dst=tensor)),
        (decoded.Unsupported, "ipc://", lambda: remote.empty(1, "u8", "host").numpy()),
        (decoded.BadArgument, "NUL", lambda: local.lookup("a\0b")),
    ]:
        with pytest.raises(error, match=message):
            attempt()


@pytest.mark.parametrize("library", ["numpy", "torch", "dlpack"])
def test_mapped_memory_travels_without_a_copy(local, library):
    if library == "torch":
        pytest.importorskip("torch")
    view = {"numpy": decoded.Tensor.numpy, "torch": decoded.Tensor.torch, "dlpack": np.from_dlpack}
    held = view[library](local.empty((4, 8), "f32", "host"))
    with local.record() as step:
        step.copy(src=held[:2, 1:4], dst=held[2:, 4:7])
    before = local.stats()["doorbell_runs"]
    for value in (3, 4):
        held[:2] = value
        step.run()
        assert held[3].tolist() == [0] * 4 + [value] * 3 + [0]
    assert local.stats()["doorbell_runs"] == before + 2
    assert local.counters()["buffers"] == 1


def test_an_output_is_made_where_the_input_is(local):
    problem = problems.gemv()
    given = {name: local.tensor(array, "host") for name, array in problem.arguments.items()}
    assert_close(local.gemv(**given).numpy(), problem.results[0])
    out = local.gemv(**given | {"x": given["x"].numpy()})
    assert_close(out, problem.results[0])
    eventually(lambda: local.counters()["buffers"] == 4)


def test_memory_goes_with_its_last_view(local):
    part = local.tensor(np.arange(8, dtype=np.int32), "host")[2:].numpy()[1:]
    gc.collect()
    assert local.counters()["buffers"] == 1
    assert part.tolist() == [3, 4, 5, 6, 7]
    del part
    assert local.counters()["buffers"] == 0


@pytest.mark.parametrize("cpu_daemon", [("--max-memory", "64M")], indirect=True)
def test_freed_memory_can_be_taken_again_at_once(cpu_daemon):
    with decoded.connect(cpu_daemon.url) as client:
        for _ in range(10):
            assert client.empty(48 << 20, "u8").numpy()[-1] == 0


def test_a_mapped_array_outlives_close(daemon, local):
    def present():
        return "leaver" in [each["name"] for each in local.stats()["clients"]]

    with decoded.connect(daemon.url, name="leaver") as client:
        unmapped, array = client.empty(4, "u8"), client.empty(4, "u8", "host").numpy()
    array[:] = 7
    assert array.sum() == 28 and present()
    for attempt in (lambda: client.read(unmapped), client.stats, unmapped.numpy):
        with pytest.raises(decoded.Disconnected, match="closed"):
            attempt()
    del array
    eventually(lambda: not present())


def test_published_layers(local, remote, kit):
    problem = problems.nvfp4_gemv()
    given = kit.put_all(problem.arguments)
    layer = {name: given.pop(name) for name in ("w", "w_scale", "alpha")}
    remote.publish({"p.up": layer, "p.x": given["x"]})
    try:
        assert local.names("p.") == ["p.up:alpha", "p.up:w", "p.up:w_scale", "p.x"]
        assert_close(kit.get(local.nvfp4_gemv(w="p.up", **given)), problem.results[0])
        x = local.lookup("p.x")
        out = local.nvfp4_gemv(w="p.up", **given | {"x": x})
        assert_close(local.read(out), problem.results[0])
        with pytest.raises(decoded.Denied):
            local.write(x, given["x"])
        with pytest.raises(decoded.Exists, match="p.x"):
            remote.publish({"p.new": given["x"], "p.x": given["x"]})
        with pytest.raises(decoded.NotFound, match="p.new"):
            local.gemv(w="p.new", x=given["x"])
        remote.publish({"p.x": given["x"][:1]}, replace=True)
        assert local.lookup("p.x").shape == (1, 64)
        assert remote.counters()["buffers"] == 0
    finally:
        remote.remove(*local.names("p."))
    assert local.names("p.") == []


def test_remove_takes_tensors_and_layers(local):
    one = np.ones(1, "f4")
    local.publish({"r": {"w": one, "bias": one}, "r2": {"w": one}, "r3": one, "r4": one})
    local.publish({"r": one})
    with pytest.raises(decoded.NotFound, match="'r5'"):
        local.remove("r", "r5")
    assert len(local.names("r")) == 6
    local.remove("r", "r:w", "r3")
    assert local.names("r") == ["r2:w", "r4"]
    local.remove("r2", "r4")
    assert local.names("r") == []


def test_a_step_keeps_replaced_weights_and_a_lookup_goes_stale(local):
    x = np.ones((1, 16), "f2")
    local.publish({"s": {"w": x}})
    found = local.lookup("s:w")
    with local.record() as step:
        out = step.gemv(w="s", x=x)
    local.publish({"s": {"w": 2 * x}}, replace=True)
    step.run()
    assert (out.item(), local.gemv(w="s", x=x).item()) == (16, 32)
    with pytest.raises(decoded.BadHandle):
        local.read(found)
    local.remove("s")


def test_a_replica_prefills_from_mapped_weights(daemon, local):
    kit = Torch("cuda" if local.backend == "cuda" else "cpu")
    layer, x = decoded.nvfp4.quantize(kit.put(normal(1, 32, 64))), kit.put(normal(2, 4, 64))
    with decoded.connect(daemon.url) as loader:
        loader.publish({"m": layer}, mappable=True)
        loader.publish({"m.hidden": x})
    try:
        mapped = {name: local.lookup(f"m:{name}").torch() for name in layer}
        assert local.lookup("m:w").torch().data_ptr() == mapped["w"].data_ptr()
        prefilled = kit.get(x.float() @ decoded.nvfp4.dequantize(**mapped).T)
        assert_close(kit.get(local.nvfp4_gemv(x=x, w="m")), prefilled)
        assert_close(kit.get(local.nvfp4_gemv(x=x, **mapped)), prefilled)
        assert_close(kit.get(decoded.ops.nvfp4_gemv(x=x, **mapped)), prefilled)
        with pytest.raises(decoded.Denied):
            local.copy(src=layer["w"], dst=mapped["w"])
        with pytest.raises(decoded.Denied):
            local.lookup("m.hidden").torch()
        if local.backend == "cpu":
            assert not local.lookup("m:w").numpy().flags.writeable
    finally:
        local.remove(*local.names("m"))


@pytest.mark.parametrize("way", ["run", "submit", "enqueue"])
def test_each_run_sees_the_tensors_as_they_are_then(client, kit, way):
    w, x = normal(1, 3, 16, 16), normal(2, 4, 2, 16)
    held, ids, weights = kit.put(x[0]), kit.put(np.array([0])), client.tensor(w)
    with client.record() as step:
        middle = step.gemv(x=held, w=weights, expert_ids=ids)
        out = step.gemv(x=middle[1:], w=weights[0], alpha=2.0)
    for turn in (1, 2, 0):
        held[:], ids[0] = kit.put(x[turn]), turn
        request = getattr(step, way)()
        request.wait() if request else client.synchronize()
        first = (wide(x[turn]) @ wide(w[turn]).T).astype(BF16)
        assert_close(kit.get(out), 2 * wide(first[1:]) @ wide(w[0]).T)


def test_int64_indices_in_the_daemon_are_refused_with_the_remedy(local):
    rows, ids = local.empty((2, 4), "f32"), local.tensor(np.array([0]))
    with pytest.raises(decoded.BadArgument, match="src_rows: got i64.*convert it to int32"):
        local.copy(src=rows[:1], dst=rows[1:], src_rows=ids)


def test_int64_indices_that_the_step_writes(client, kit):
    rows, out = kit.put(np.arange(4, dtype="f4")[:, None]), kit.put(np.zeros((1, 1), "f4"))
    three, ids = kit.put(np.array([[3]])), kit.put(np.zeros((2, 1), np.int64))
    with pytest.raises(decoded.BadArgument, match="src_rows: .*call 0 writes.*int32") as caught:
        with client.record() as step:
            step.copy(src=three, dst=ids[1:])
            step.copy(src=rows, dst=out, src_rows=ids[1])
    assert caught.value.call == 1
    with client.record() as step:
        step.copy(src=three, dst=ids[:1])
        step.copy(src=rows, dst=out, src_rows=ids[1])
        step.copy(src=three, dst=ids[1:])
    for expected in (0, 3):
        step.run()
        assert kit.get(out).item() == expected


def test_mapped_int64_indices_that_the_daemon_writes(local):
    rows, out = np.arange(4, dtype="f4")[:, None], np.zeros((1, 1), "f4")
    three, ids = local.tensor(np.array([[3]])), local.empty((1, 1), "i64", "host")
    gather = dict(src=rows, dst=out, src_rows=ids.numpy()[0])
    with pytest.raises(decoded.BadArgument, match="call 0 writes"), local.record() as step:
        step.copy(src=three, dst=ids)
        step.copy(**gather)
    with local.record() as step:
        step.quantize_fp8(x=local.empty((256, 4096), "bf16"))  # keeps the daemon busy
        step.copy(src=three, dst=ids)
    request = step.submit()
    local.copy(**gather)
    request.wait()
    assert out.item() == 3


def counting_step(client):
    """Each run moves a 1 down by a row."""
    rows, spare = client.tensor(np.eye(400, 1, dtype=np.float32)), client.empty((400, 1), "f32")
    with client.record() as step:
        step.copy(src=rows[:-1], dst=spare[1:])
        step.copy(src=spare, dst=rows)
    return step, lambda: client.read(rows).argmax()


def test_runs_keep_their_order_and_dropped_ones_run(client):
    step, count = counting_step(client)
    requests = [step.submit() for _ in range(300)]
    step.submit()
    step.run()
    for request in requests:
        request.wait(0)
    assert count() == 302


def test_threads_share_a_client(client):
    def work(_):
        step, count = counting_step(client)
        for _ in range(20):
            step.run()
        problem = problems.gemv()
        assert_close(client.gemv(**problem.arguments), problem.results[0])
        return count()

    with concurrent.futures.ThreadPoolExecutor(20) as pool:
        assert list(pool.map(work, range(20))) == [20] * 20


def test_a_steps_errors(client):
    rows, bad = client.empty((2, 4), "f32"), client.tensor(np.array([5], np.int32))
    with client.record() as step:
        step.copy(src=rows[:1], dst=rows[1:])
        step.copy(src=rows[:1], dst=rows[1:], src_rows=bad)
        with pytest.raises(decoded.BadArgument, match="only after"):
            step.run()
    step.enqueue()
    for attempt in (client.synchronize, step.run, lambda: step.submit().wait()):
        with pytest.raises(decoded.BadIndex, match=r"src_rows\[0\] = 5") as caught:
            attempt()
        assert (caught.value.code, caught.value.call) == ("bad_index", 1)
    client.synchronize()
    with pytest.raises(decoded.BadArgument, match="recording has ended"):
        step.copy(src=rows, dst=rows)
    with pytest.raises(decoded.BadArgument, match="deadline"):
        step.submit(deadline=-1)
    step.release()
    with pytest.raises(decoded.BadHandle, match="released"):
        step.run()


def test_a_step_goes_with_its_last_reference(local):
    step, count = counting_step(local)
    step.run()
    assert local.counters()["steps"] == 1
    del step, count
    assert (local.counters()["steps"], local.counters()["buffers"]) == (0, 0)


def test_a_bad_index_carries_the_outputs(client):
    problem = problems.nvfp4_gemv()
    with pytest.raises(decoded.BadIndex) as caught:
        client.nvfp4_gemv(**problem.arguments | {"expert_ids": np.array([2, 3])})
    assert_close(caught.value.outputs["out"][0], problem.results[0][0])


def test_info_and_stats(daemon, local):
    assert local.info("backend") == local.backend == local.stats()["backend"]
    assert local.info("limits.queue_depth") == 256
    before = local.stats()["ops"]["gemv"]["calls"]
    local.gemv(**problems.gemv().arguments)
    assert local.stats()["ops"]["gemv"]["calls"] == before + 1
    with pytest.raises(decoded.NotFound):
        local.info("colour")
    with decoded.connect(daemon.tcp_url) as far, pytest.raises(ValueError, match="stats_url"):
        far.stats()


@pytest.mark.parametrize("x_format", ["bf16", "nvfp4"])
def test_a_lone_call_on_published_weights_has_the_bits_that_it_has_in_a_step(local, x_format):
    """On CUDA, a long one takes another kernel."""
    w, scales = problems.packed(1, 7168, 16384)
    local.publish({"long": {"w": w, "w_scale": scales}})
    x, x_scale = problems.packed(2, 1, 16384)
    given = dict(x=x, x_scale=x_scale) if x_format == "nvfp4" else dict(x=normal(3, 1, 16384))
    given = {name: local.tensor(tensor) for name, tensor in given.items()}
    outs = [local.empty((1, 7168), "f32") for _ in range(3)]
    try:
        local.nvfp4_gemv(w="long", out=outs[0], **given)
        with local.record() as step:
            for out in outs[1:]:
                step.nvfp4_gemv(w="long", out=out, **given)
        step.run()
        alone, *in_step = (local.read(out) for out in outs)
        assert alone.any() and all(np.array_equal(alone, each) for each in in_step)
    finally:
        local.remove("long")
