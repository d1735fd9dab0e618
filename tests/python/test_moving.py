"""Bytes move by the cheapest way, and no more of them than the tensor has."""

import concurrent.futures
import tracemalloc

import numpy as np
import pytest

import decoded

MIB = 1 << 20
ROWS, COLUMNS = 8192, 1024  # 32 MiB of f32, of which a column has 32 KiB
VALUES = np.arange(ROWS * COLUMNS, dtype="f4").reshape(ROWS, COLUMNS)


def test_reading_a_column_leaves_the_rest_behind(client):
    tensor = client.tensor(VALUES)
    tracemalloc.start()
    column, corner = client.read(tensor[:, 5]), client.read(tensor.permute(1, 0)[3:5, ::2])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(column, VALUES[:, 5]) and np.array_equal(corner, VALUES.T[3:5, ::2])
    assert peak < MIB


def test_a_steps_columns_travel_without_their_gaps(remote, kit):
    whole, wanted = kit.put(VALUES), VALUES.copy()
    with remote.record() as step:
        step.copy(src=whole[:, 0:1], dst=whole[:, 7:8])
        step.copy(src=whole[:, 7:8], dst=whole[:, 9:10])
    for _ in range(2):
        whole[:, 0] += 1
        wanted[:, [0, 7, 9]] = wanted[:, :1] + 1
        step.run()
        assert np.array_equal(kit.get(whole), wanted)
    assert remote.counters()["memory_bytes"] <= 2 * MIB


def test_columns_that_overlap_still_travel_together(remote):
    whole = VALUES[:64].copy()
    with remote.record() as step:
        step.copy(src=whole[:, 0:2], dst=whole[:, 4:6])
        step.copy(src=whole[:, 5:7], dst=whole[:, 8:10])
    step.run()
    assert np.array_equal(whole[:, 8:10], VALUES[:64, [1, 6]])


def test_threads_move_large_tensors_through_shared_memory(cpu_daemon):
    with decoded.connect(cpu_daemon.url) as client:

        def round_trip(number):
            values = VALUES.ravel()[number : number + 2 * MIB + 77]
            return np.array_equal(client.read(client.tensor(values)), values)

        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            assert all(pool.map(round_trip, range(8)))
        assert client.stats()["memory"]["transfer_bytes"] > 0


@pytest.mark.parametrize("cpu_daemon", [("--max-host-memory", "1M")], indirect=True)
def test_without_room_for_shared_memory_they_move_in_messages(cpu_daemon):
    with decoded.connect(cpu_daemon.url) as client:
        assert np.array_equal(client.read(client.tensor(VALUES[:512])), VALUES[:512])
        assert client.stats()["memory"]["transfer_bytes"] == 0


def test_mapped_weights_that_are_replaced_come_back_once_they_are_let_go(cpu_daemon):
    with decoded.connect(cpu_daemon.url) as client:
        for i in range(30):
            tensors = {"w": np.full(3 * MIB // 2, i, "u1"), f"keep{i}": np.zeros(MIB // 4, "u1")}
            client.publish(tensors, mappable=True, replace=True)
            assert client.lookup("w").numpy()[-1] == i
        assert client.stats()["memory"]["device_bytes"] < 30 * MIB
