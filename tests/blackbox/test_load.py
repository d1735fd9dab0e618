"""decodectl load, against the weights that each checkpoint means."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import termios
from pathlib import Path

import numpy as np
import pytest
from checkpoints import (
    INDEX,
    K,
    M,
    Nvfp4,
    compressed_tensors,
    fused_experts,
    modelopt,
    normal,
    write_header,
    write_sharded,
    write_single,
    write_zeros,
)
from harness import Client, Refused, ctl, ctl_command, eventually, from_inline
from loads import MOE, X, assert_product, moe_tensors, multiply, names, refusal, stored_bytes
from safetensors.numpy import load_file, save_file
from workloads import MIB, gemv_call, holdings


@pytest.fixture
def rng():
    return np.random.default_rng(1)


# ---- What a load gives ----


@pytest.mark.parametrize("write", [write_single, write_sharded])
@pytest.mark.parametrize("convention", [modelopt, compressed_tensors])
def test_a_model_is_usable_by_its_names(daemon, client, tmp_path, rng, convention, write):
    query, bias, head = Nvfp4.draw(rng), normal(rng, M), normal(rng, 40, K)
    experts = [Nvfp4.draw(rng) for _ in range(12)]  # 10 and 11 sort before 2 as text
    tensors = {
        **convention("q_proj", query),
        **moe_tensors(convention, experts),
        "q_proj.bias": bias,
        "lm_head.weight": head,
        "norm.weight": normal(rng, K),
        "positions": np.arange(5),
    }
    done = ctl(daemon, "load", write(tmp_path, tensors))
    assert f"Tensors: {len(tensors)}, layers: 3, stacks of experts: 4" in done.stdout
    assert done.stderr == ""

    for name, tensor in tensors.items():
        assert stored_bytes(client, name) == tensor.tobytes(), name
    assert_product(multiply(client, "q_proj"), query.values(), bias=bias.astype("f8"))
    assert_product(multiply(client, "lm_head", "gemv"), head)
    assert_product(multiply(client, f"{MOE}.10.up_proj"), experts[10].values())
    chosen = [11, 0, 2, 11]
    routed = multiply(client, f"{MOE}.up_proj", experts=chosen)
    assert_product(routed, *(experts[n].values() for n in chosen))


def test_16_bit_experts_are_stacked_with_their_biases(daemon, client, tmp_path, rng):
    weights, biases = normal(rng, 3, M, K), normal(rng, 3, M)
    tensors = {f"{MOE}.{n}.w1.weight": weights[n] for n in range(3)}
    tensors |= {f"{MOE}.{n}.w1.bias": biases[n] for n in range(3)}
    ctl(daemon, "load", write_single(tmp_path, tensors))
    for got in multiply(client, f"{MOE}.w1", "gemv", [2]), multiply(client, f"{MOE}.2.w1", "gemv"):
        assert_product(got, weights[2], bias=biases[2].astype("f8"))


@pytest.mark.parametrize("shape", [(), (3,), (3, 2)])
def test_fused_experts_get_a_global_scale_for_all_for_each_or_for_each_half(
    daemon, tmp_path, rng, shape
):
    layer, multipliers = f"{MOE}.gate_up_proj", rng.uniform(1, 9, shape).astype("f4")
    experts = [Nvfp4.draw(rng) for _ in range(3)]
    ctl(daemon, "load", write_single(tmp_path, fused_experts(layer, experts, multipliers)))
    halves = np.broadcast_to(multipliers.T, (2, 3)).T
    for expert, pair in zip(experts, halves, strict=True):
        expert.multiplier = pair.repeat(M // 2)[:, None]

    given, result = tmp_path / "in", tmp_path / "out"
    save_file({"x": X, "expert_ids": np.array([2, 0])}, given)
    ctl(daemon, "call", "nvfp4_gemv", given, result, f"w=@{layer}", "out_dtype=f32")
    assert_product(load_file(result)["out"], experts[2].values(), experts[0].values())
    ctl(daemon, "rm", layer)
    assert names(daemon) == {f"{layer}_weight_scale", f"{layer}_weight_scale_2"}


def test_names_share_memory_and_it_goes_with_the_last(daemon, tmp_path, rng):
    tensors = moe_tensors(modelopt, [Nvfp4.draw(rng, 512, 2048) for _ in range(4)])
    size = sum(tensor.nbytes for tensor in tensors.values())
    ctl(daemon, "load", write_single(tmp_path, tensors))
    assert size <= daemon.stats()["memory"]["published_bytes"] < size * 1.01
    ctl(daemon, "rm", "--prefix", "model.")
    eventually(lambda: holdings(daemon)[0] == 0)


def test_a_tensor_of_several_chunks_arrives_whole(daemon, client, tmp_path, rng):
    members = [rng.integers(0, 256, 7 * MIB + 3, "u1") for _ in range(3)]
    tensors = {f"{MOE}.{n}.table": member for n, member in enumerate(members)}
    ctl(daemon, "load", write_single(tmp_path, tensors))
    stack = client.ask("lookup", name=f"{MOE}.table")["tensor"]
    wanted = np.concatenate(members).tobytes()
    for start in range(0, len(wanted), MIB):
        piece = wanted[start : start + MIB]
        read = client.ask("read", buffer=stack["buffer"], offset=start, size=len(piece))
        assert read["data"] == piece, start


def test_more_names_than_one_message_holds(start_daemon, tmp_path):
    daemon = start_daemon("--max-message", "128K")
    shapes = {f"{MOE}.{n}.table": [4] for n in range(4000)}
    ctl(daemon, "load", write_zeros(tmp_path / "many", shapes))
    assert names(daemon) == {*shapes, f"{MOE}.table"}


def test_prefix_replace_and_raw(daemon, client, tmp_path, rng):
    old, new = Nvfp4.draw(rng), Nvfp4.draw(rng)
    ctl(daemon, "load", write_single(tmp_path, modelopt("up", old)))
    path = write_single(tmp_path, compressed_tensors("up", new))
    assert "is already published; use --replace or --prefix" in refusal(daemon, path)
    ctl(daemon, "load", "--prefix", "draft/", path)
    assert_product(multiply(client, "up"), old.values())
    assert_product(multiply(client, "draft/up"), new.values())
    ctl(daemon, "load", "--replace", path)
    assert_product(multiply(client, "up"), new.values())

    before, tensors = names(daemon), modelopt(f"{MOE}.5.up_proj", old)
    ctl(daemon, "load", "--raw", write_single(tmp_path, tensors))
    assert names(daemon) - before == set(tensors)


def test_a_replaced_layer_never_inherits_the_old_ones_scale(daemon, client, tmp_path, rng):
    ctl(daemon, "load", write_single(tmp_path, modelopt("up", Nvfp4.draw(rng))))
    weights = normal(rng, M, K)
    path = write_single(tmp_path, {"up.weight": weights})
    ctl(daemon, "load", "--replace", path)
    assert_product(multiply(client, "up", "gemv"), weights)
    assert {name for name in names(daemon) if ":" in name} == {"up:w"}


def test_new_weights_inherit_no_part_of_an_old_layer(start_daemon):
    daemon = start_daemon("--max-names", 4)
    with Client(daemon.url) as client:
        w, bias = client.put(np.ones((M, K), "f2")), client.put(np.full(M, 100, "f4"))

        def product():
            reply = client.ask("call", **gemv_call({"name": "l"}, np.ones((1, K), "f2")))
            return set(from_inline(reply["outputs"]["out"]).flat)

        client.ask("publish", tensors={"l:bias": bias, "l:m:bias": bias, "l:note": bias})
        with pytest.raises(Refused, match="exists: 'l:bias' .* part of the new layer"):
            client.ask("publish", tensors={"l:w": w})
        client.ask("publish", tensors={"l:w": w, "l:bias": bias}, replace=True)
        assert product() == {K + 100}
        client.ask("publish", tensors={"l:w": w, "other": bias}, replace=True)
        assert product() == {K}
    daemon.kill_engine()
    assert names(daemon) == {"l:w", "l:m:bias", "l:note", "other"}


def test_an_index_may_be_named_or_have_been_saved_on_windows(daemon, tmp_path, rng):
    tensors = modelopt("up", Nvfp4.draw(rng))
    index = write_sharded(tmp_path, tensors) / INDEX
    index.write_text(index.read_text(), encoding="utf-8-sig", newline="\r\n")
    ctl(daemon, "load", index)
    assert names(daemon) > set(tensors)


@pytest.mark.parametrize("convention", [modelopt, compressed_tensors])
def test_nan_scales_are_reported_by_tensor(daemon, client, tmp_path, rng, convention):
    experts = [Nvfp4.draw(rng) for _ in range(3)]
    experts[1].scales.view("u1")[[2, 9], [1, 0]] = 0x7F, 0xFF
    write_single(tmp_path, moe_tensors(convention, experts))
    (warning,) = ctl(daemon, "load", tmp_path).stderr.splitlines()
    assert f"'{MOE}.1.up_proj.weight_scale' has NaN in 2 of its scale bytes, first at 13" in warning
    spoilt = np.isnan(multiply(client, f"{MOE}.up_proj")).any(axis=1)
    assert np.argwhere(spoilt).tolist() == [[1, 2], [1, 9]]


# ---- Refusals ----


def test_a_file_cut_anywhere_is_refused(daemon, tmp_path, rng):
    path = write_single(tmp_path, modelopt("up", Nvfp4.draw(rng)))
    whole = path.read_bytes()
    data_start = 8 + int.from_bytes(whole[:8], "little")
    for size in 0, 7, 8, data_start - 1, data_start, data_start + 4, len(whole) - 1:
        path.write_bytes(whole[:size])
        assert f"{path}: truncated" in refusal(daemon, path), size


def test_a_wrong_header_is_refused(daemon, tmp_path):
    def entry(start, end, dtype="U8", shape=(8,)):
        return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}

    twice = json.dumps({"a": entry(0, 8), "b": entry(8, 16)}).replace('"b"', '"a"').encode()
    path = tmp_path / "wrong"
    for header, size, cause in [
        ({"a": entry(0, 8), "b": entry(4, 12)}, 12, "tensors 'a' and 'b' overlap"),
        ({"a": entry(0, 8), "b": entry(9, 17)}, 17, "1 bytes before tensor 'b' belong to no"),
        ({"a": entry(0, 8)}, 11, "3 bytes at the end belong to no tensor"),
        ({"a": entry(0, 8, "F32")}, 8, "takes 32 bytes, but its data_offsets span 8"),
        ({"a": entry(8, 0)}, 8, "data_offsets span -8"),
        ({"a": entry(0, 8, "C128")}, 8, "tensor 'a': its dtype, 'C128'"),
        ({"a": entry(0, 8, shape=[-8])}, 8, "not negative"),
        ({"a": entry(0, 0, shape=[1 << 32] * 2)}, 0, "tensor 'a'"),
        ({"a" * 256: entry(0, 8)}, 8, "has 256 bytes"),
        ({"a\x1b": entry(0, 8)}, 8, "control character"),
        (twice, 16, "duplicate"),
        (b"{", 0, "not valid JSON"),
        ([], 0, "not a JSON object"),
    ]:
        assert cause in refusal(daemon, write_header(path, header, size))
    path.write_text("version of a pointer to a large file")
    assert "git lfs pull" in refusal(daemon, path)
    path.write_text("<!DOCTYPE html>")
    assert "not a safetensors file" in refusal(daemon, path)


def test_shards_that_disagree_with_their_index_are_refused(daemon, tmp_path, rng):
    tensors = modelopt("up", Nvfp4.draw(rng))
    first, second = (tmp_path / f"model-0000{n}-of-00003.safetensors" for n in (1, 2))

    def point_weights_at(file):
        text = (tmp_path / INDEX).read_text()
        (tmp_path / INDEX).write_text(text.replace(second.name, file))

    for spoil, cause in [
        (second.unlink, f"cannot open {second}"),
        (lambda: os.truncate(second, second.stat().st_size - 1), f"{second}: truncated"),
        (lambda: point_weights_at(first.name), f"puts 'up.weight' in {first.name}, which does not"),
        (lambda: point_weights_at(f"../{second.name}"), "a file in its own folder"),
        (lambda: os.truncate(tmp_path / INDEX, 60), "is not JSON in UTF-8: line 5"),
        (lambda: (tmp_path / INDEX).write_text("{}"), "the index has no weight_map"),
        ((tmp_path / INDEX).unlink, "has no *.safetensors.index.json, and 3 *.safetensors files"),
    ]:
        write_sharded(tmp_path, tensors)
        spoil()
        assert cause in refusal(daemon, tmp_path)


def test_a_checkpoint_that_does_not_fit_leaves_nothing(start_daemon, tmp_path):
    daemon = start_daemon("--max-memory", "64M")
    path = write_zeros(tmp_path / "large", {"fits": [MIB], "too_large": [128 * MIB]})
    assert "too_large: " in refusal(daemon, path)
    eventually(lambda: holdings(daemon)[0] == 0)


# ---- While it runs ----


class Terminal:
    """A load whose standard error is a terminal. With a stopped one, it stands still at its first
    progress bar until that is read."""

    def __init__(self, daemon, path, stopped=False):
        self.screen, self.device = pty.openpty()
        if stopped:
            termios.tcflow(self.device, termios.TCOOFF)
        self.process = subprocess.Popen(ctl_command(daemon, "load", path), stderr=self.device)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.screen)
        if self.device is not None:
            os.close(self.device)

    def read_all(self):
        termios.tcflow(self.device, termios.TCOON)
        os.close(self.device)
        self.device = None
        text = b""
        with contextlib.suppress(OSError):  # how a terminal ends
            while piece := os.read(self.screen, 65536):
                text += piece
        return text.decode()


def test_a_terminal_shows_progress_and_is_left_clean(daemon, tmp_path):
    with Terminal(daemon, write_zeros(tmp_path / "zeros", {"a": [MIB], "b": [3 * MIB]})) as load:
        text = load.read_all()
        assert load.process.wait() == 0
    bars = re.findall(r"\r\[(#*) *\] +(\d+)%  (.*?) of 4.0 MiB  \S+ \w+/s", text)
    assert bars == [("#" * 7, "25", "1.0 MiB"), ("#" * 30, "100", "4.0 MiB")]
    assert text.endswith("\r\x1b[K") and "\n" not in text


@pytest.mark.parametrize("mishap", ["killed", "file_shrinks"])
def test_a_load_that_ends_half_way_leaves_nothing(daemon, tmp_path, mishap):
    path = write_zeros(tmp_path / "zeros", {"a": [MIB], "b": [MIB]})
    with Terminal(daemon, path, stopped=True) as load:
        eventually(lambda: holdings(daemon)[0] > 0)
        assert names(daemon) == set()
        if mishap == "killed":
            load.process.send_signal(signal.SIGKILL)
        else:
            os.truncate(path, path.stat().st_size - 1)
            assert "truncated while it was being read" in load.read_all()
        assert load.process.wait() != 0
    eventually(lambda: holdings(daemon)[0] == 0)
    assert names(daemon) == set()


def test_memory_does_not_grow_with_the_file(daemon, tmp_path):
    def peak_mib(size):
        """Read while the loader waits to write its last line to a full pipe."""
        path = write_zeros(tmp_path / "zeros", {f"t{size}": [size * MIB]})
        reader, writer = os.pipe2(os.O_NONBLOCK)
        os.write(writer, bytes(MIB))
        os.set_blocking(writer, True)
        # ASan would otherwise hold on to freed memory.
        env = {**os.environ, "ASAN_OPTIONS": "quarantine_size_mb=1"}
        load = subprocess.Popen(ctl_command(daemon, "load", path), stdout=writer, env=env)
        try:
            eventually(lambda: daemon.stats()["memory"]["published_bytes"] >= size * MIB)
            status = Path(f"/proc/{load.pid}/status").read_text()
        finally:
            load.kill()
            load.wait()
            os.close(reader)
            os.close(writer)
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024

    small = peak_mib(32)
    assert peak_mib(256) < small + 32
