"""Every op and every form of tensor, by each way to run them."""

import ml_dtypes
import numpy as np
import problems
import pytest
from kits import BF16, E4M3, OnlyDLPack, Torch
from problems import assert_close, check, normal, packed, unpack, wide

import decoded
from decoded import _native
from decoded._catalogue import OPS


@pytest.fixture(params=["local", "remote", "local step", "remote step", "in process"])
def run(request):
    """run(op, **arguments) gives the op's result, and raises its bad_index too."""

    def in_process(op, **arguments):
        result = getattr(decoded.ops, op)(**arguments)
        decoded.ops.synchronize()
        return result

    def as_step(op, **arguments):
        with client.record() as step:
            result = getattr(step, op)(**arguments)
        step.run()
        return result

    if request.param == "in process":
        return in_process
    client = request.getfixturevalue(request.param.split()[0])
    return as_step if "step" in request.param else lambda op, **given: getattr(client, op)(**given)


def test_every_op_is_in_all_three_places_and_has_a_problem():
    assert {make().op for make in problems.ALL} == set(OPS)
    for op in OPS:
        assert getattr(decoded.Client, op) is getattr(decoded.Step, op)
        assert getattr(decoded.Client, op) is getattr(decoded.ops, op).__func__


def test_every_code_has_its_exception():
    names = [_native.client.dcd_code_name(code).decode() for code in range(1, 100)]
    exported = {getattr(getattr(decoded, name), "code", None) for name in decoded.__all__}
    assert exported - {None, "error"} == set(names) - {names[-1]}


@pytest.mark.parametrize("make", problems.ALL)
def test_an_op_matches_float64(make, run, kit):
    problem = make()
    given = kit.put_all(problem.arguments)
    check(problem, kit, given, run(problem.op, **given))


def test_tensors_too_large_for_one_message(run, kit):
    w, x = np.tile(normal(1, 100, 2048), (45, 1)), normal(2, 1, 2048)
    expected = np.tile(wide(x) @ wide(w[:100]).T, 45)
    assert_close(kit.get(run("gemv", w=kit.put(w), x=kit.put(x))), expected)


def test_slices_are_read_and_written_and_their_neighbours_kept(run, kit):
    w, whole = normal(1, 16, 64), normal(2, 3, 80)
    held = kit.put(whole)
    out = held[:, 56:72]
    assert run("gemv", w=kit.put(w)[:, 16:48], x=held[:, 8:40], out=out) is out
    after = kit.get(held).copy()
    assert_close(after[:, 56:72], wide(whole[:, 8:40]) @ wide(w[:, 16:48]).T)
    after[:, 56:72] = whole[:, 56:72]
    assert after.tobytes() == whole.tobytes()


def test_ops_that_work_in_place(run, kit):
    problem = problems.gdn_conv()
    given = kit.put_all(problem.arguments)
    check(problem, kit, given, run("gdn_conv", **given, out=given["x"]))
    slots, rows = kit.put(np.arange(8.0).reshape(4, 2)), kit.put(np.array([0, 3]))
    run("copy", src=slots, dst=slots, src_rows=rows[:1], dst_rows=rows[1:])
    assert kit.get(slots).tolist() == [[0, 1], [2, 3], [4, 5], [0, 1]]


def test_an_empty_batch(run, kit):
    out = run("gemv", w=kit.put(normal(1, 8, 16)), x=kit.put(normal(2, 0, 16)))
    assert tuple(out.shape) == (0, 8)


def blocked_view(kit, scales):
    """By the formula of docs/ops.md, in the six axes that PyTorch's users hold."""
    count, rows, groups = scales.shape
    down, across = -(-rows // 128), -(-groups // 4)
    flat = np.full((count, down * across * 512), np.nan, E4M3)
    m, j = np.indices((rows, groups))
    flat[:, (m // 128 * across + j // 4) * 512 + m % 32 * 16 + m % 128 // 32 * 4 + j % 4] = scales
    return kit.permute(kit.put(flat.reshape(count, down, across, 32, 4, 4)), (3, 4, 1, 5, 2, 0))


@pytest.mark.parametrize("count, x_rows, blocked", [(1, 1, False), (3, 128, False), (2, 128, True)])
def test_k_major_views(run, kit, count, x_rows, blocked):
    (w, w_scale), (x, x_scale) = packed(1, count, 130, 128), packed(2, count, x_rows, 128)
    expected = (unpack(w, w_scale) @ unpack(x, x_scale)[:, :1].swapaxes(1, 2)).transpose(1, 2, 0)
    given = dict(w=w, w_scale=w_scale, x=x, x_scale=x_scale)
    given = {name: kit.permute(kit.put(array), (1, 2, 0)) for name, array in given.items()}
    if blocked:
        given.update(w_scale=blocked_view(kit, w_scale), x_scale=blocked_view(kit, x_scale))
    if isinstance(kit, Torch):
        given.update({name: given[name].view(kit.torch.float4_e2m1fn_x2) for name in "wx"})
    c = kit.permute(kit.put(np.zeros((count, 130, 1), np.float16)), (1, 2, 0))
    for out in (run("nvfp4_gemv", **given), run("nvfp4_gemv", **given, out=c)):
        assert_close(kit.get(out).T, expected.T, 1e-3)


def test_a_cache_of_fp4_with_e8m0_scales(run, kit):
    rows = np.resize(problems.E2M1, (1, 576)).astype(BF16)
    kv, scales = kit.put(np.zeros((1, 2, 288), np.uint8)), np.ones((1, 2, 18))
    if isinstance(kit, Torch):
        kv = kv.view(kit.torch.float4_e2m1fn_x2)
    cache = dict(kv=kv, kv_scale=kit.put((scales * 4).astype(ml_dtypes.float8_e8m0fnu)))
    run("mla_append", rows=kit.put(rows), slots=kit.put(np.array([1])), **cache)
    top = kit.put(np.array([[1]]))
    out = run("mla_decode", q=kit.put(normal(1, 1, 1, 576)), topk_indices=top, sm_scale=1, **cache)
    assert_close(kit.get(out)[0], rows[:, :512])


@pytest.mark.parametrize("page", [12, 2**32 + 11])
def test_a_bad_index_is_named_and_the_rest_computed(run, kit, page):
    problem = problems.mla_decode()
    problem.arguments["block_table"][1, 0] = page
    out = kit.put(normal(0, 2, 3, 512))
    with pytest.raises(decoded.BadIndex, match=rf"block_table\[1, 0\] = {min(page, 2**31 - 1)}"):
        run("mla_decode", **kit.put_all(problem.arguments), out=out)
    assert_close(kit.get(out), problem.results[0] * np.array([1, 0])[:, None, None])
    problem = problems.gemv()
    check(problem, kit, {}, run("gemv", **kit.put_all(problem.arguments)))


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda given: {"x": given["x"][:, :32]}, r"x: got bf16 \[3, 32\]"),
        (lambda given: {"x": given["w"].T[:3]}, "x: .*contiguous last axis"),
        (lambda given: {"w": [1, 2]}, "w: got list"),
        (lambda given: {"w": None}, "w: "),
        (lambda given: {"out_dtype": "i32"}, "out_dtype has no choice 'i32'"),
        (lambda given: {"out": given["bias"]}, r"out: got f32 \[24\]"),
    ],
)
def test_a_bad_argument_is_named(run, kit, change, message):
    given = kit.put_all(problems.gemv().arguments)
    with pytest.raises(decoded.BadArgument, match=message):
        run("gemv", **given | change(given))


def test_arrays_that_cannot_be_taken(run):
    given = problems.gemv().arguments
    frozen = np.broadcast_to(np.zeros(24, BF16), (3, 24))
    for change, message in [
        ({"out": frozen}, "out: got a read-only array"),
        ({"x": given["x"][::-1]}, "x: .*negative"),
        ({"bias": given["bias"].astype(">f4")}, "bias: got dtype >f4"),
        ({"bias": given["bias"].reshape(1, 1, 1, 1, 1, 1, -1)}, "bias: got 7 axes"),
        ({"out_dtype": np.complex128}, "needs one of"),
    ]:
        with pytest.raises(decoded.BadArgument, match=message):
            run("gemv", **given | change)


def test_any_library_with_dlpack(client, kit):
    w, x = normal(1, 2, 8, 32, dtype=np.float16), normal(2, 2, 32, dtype=np.float16)
    given = dict(w=kit.put(w)[:, :, 16:], x=kit.put(x)[:, :16], expert_ids=kit.put(np.array([1])))
    given = {name: OnlyDLPack(array) for name, array in given.items()}
    out = client.gemv(**given, out_dtype=np.float32)
    out = client.read(out) if isinstance(out, decoded.Tensor) else out
    assert_close(out, wide(x[:, :16]) @ wide(w[1, :, 16:]).T, 1e-4)


def test_dlpack_carries_the_small_floats():
    kit, problem = Torch("cpu"), problems.nvfp4_gemv()
    given = kit.put_all(problem.arguments)
    given["w"] = given["w"].view(kit.torch.float4_e2m1fn_x2)
    given.update({name: OnlyDLPack(given[name]) for name in ("w", "w_scale", "x")})
    assert_close(decoded.ops.nvfp4_gemv(**given), problem.results[0], 1e-4)


def test_in_process_has_no_daemons_tensors(local):
    given = problems.gemv().arguments
    for w in ("published", local.tensor(given["w"])):
        with pytest.raises(decoded.BadArgument, match="w: decoded.ops has no daemon"):
            decoded.ops.gemv(**given | {"w": w})


def test_weights_transposed_by_mistake_are_not_taken_for_k_major():
    w = normal(1, 16, 16, 16).transpose(0, 2, 1)
    with pytest.raises(decoded.BadArgument, match="w: "):
        decoded.ops.gemv(x=normal(2, 16, 16, 16).transpose(0, 2, 1), w=w)


def test_an_index_tensor_that_is_written_is_not_narrowed():
    scores, ids = normal(1, 2, 8, dtype=np.float32), np.zeros((2, 3), np.int64)
    with pytest.raises(decoded.BadArgument, match="expert_ids: got i64"):
        decoded.ops.route(scores=scores, top_k=3, expert_ids=ids)
