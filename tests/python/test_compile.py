"""decoded.ops as PyTorch's own: torch.compile, CUDA graphs and streams."""

import numpy as np
import problems
import pytest
from kits import BF16, Torch
from problems import assert_close, check, normal, packed, unpack, wide

import decoded

torch = pytest.importorskip("torch")
inductor = pytest.importorskip("torch._inductor.config")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def kit(request):
    return Torch(request.param)


def call_all(calls):
    return [function(**given) for function, given in calls]


@pytest.fixture(autouse=True)
def no_cpp_compiler():
    """Probing it takes half a minute, and these graphs have no arithmetic of PyTorch's own."""
    with inductor.patch({"cpp.vec_isa_ok": False}):
        yield


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_every_op_compiles_into_one_graph(kit, backend):
    made = [make() for make in problems.ALL]
    calls = [(getattr(decoded.ops, each.op), kit.put_all(each.arguments)) for each in made]
    for _, given in calls if backend == "inductor" else []:
        given |= {
            k: kit.put(np.array(given[k], "f4"))
            for k in ("alpha", "up_alpha", "kv_scale")
            if k in given
        }
    results = torch.compile(call_all, fullgraph=True, backend=backend)(calls)
    for problem, (_, given), returned in zip(made, calls, results, strict=True):
        check(problem, kit, given, returned)
    decoded.ops.synchronize()


def test_outputs_follow_a_symbolic_number_of_tokens(kit):
    def layer(ids, table, weight, router, up, down):
        x = decoded.ops.rms_norm(x=decoded.ops.embed(table=table, ids=ids), weight=weight)
        x = decoded.ops.gemv(x=decoded.ops.swiglu(gate=x, up=x), w=up[0], activation="swiglu")
        scores = decoded.ops.gemv(x=x, w=router, out_dtype="f32")
        chosen, weights = decoded.ops.route(scores=scores, top_k=2)
        x = decoded.ops.experts(
            x=x, expert_ids=chosen, expert_weights=weights, w_up=up, w_down=down
        )
        return decoded.ops.quantize_fp8(x=x)[0].view(torch.uint8)

    shapes = [(40, 32), (32,), (4, 32), (4, 64, 32), (4, 32, 32)]
    weights = [kit.put(normal(seed, *shape)) for seed, shape in enumerate(shapes)]
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 32, 20):
        ids = kit.put(np.arange(tokens, dtype=np.int32))
        with torch._dynamo.config.patch(error_on_recompile=tokens != 3):
            assert compiled(ids, *weights).equal(layer(ids, *weights))


def test_an_extent_that_the_weights_decide_is_never_stale(kit):
    compiled = torch.compile(decoded.ops.gemv, fullgraph=True, dynamic=True, backend="aot_eager")
    torch._dynamo.reset()
    for matrices, rows in [(2, 6), (3, 10)]:
        x, w = kit.put(normal(1, 5, 16)), kit.put(normal(2, matrices, rows, 16))
        assert compiled(x=x, w=w, activation="swiglu").shape == (matrices, 5, rows // 2)


def test_one_compilation_serves_every_batch(kit):
    w, scales = packed(1, 32, 64)
    weights = torch.nn.Parameter(kit.put(w).view(torch.float4_e2m1fn_x2), requires_grad=False)
    held, bias = kit.put(scales), torch.nn.Parameter(kit.put(np.zeros(32, np.float32)))

    @torch.compile(fullgraph=True, dynamic=True)
    def layer(x):
        return decoded.ops.nvfp4_gemv(
            x=x, w=weights, w_scale=held, bias=bias, out_dtype=torch.float
        )

    for batch in (3, 5, 9):
        x = normal(batch, batch, 64)
        with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=batch > 3):
            assert_close(kit.get(layer(kit.put(x))), wide(x) @ unpack(w, scales).T, 1e-4)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_compiled_op_writes_the_slice_of_a_pool_that_it_is_given(kit, dynamic):
    def append(rows, slots, pool, layer):
        decoded.ops.mla_append(rows=rows, slots=slots, kv=pool[layer])

    torch._dynamo.reset()
    compiled = torch.compile(append, fullgraph=True, dynamic=dynamic)
    rows, slots = kit.put(np.ones((2, 576), BF16)), kit.put(np.arange(2, dtype=np.int32))
    with torch.compiler.config.patch(force_disable_caches=True):
        for layer, pages in [(0, 2), (2, 2), (3, 2), (2, 3)]:
            pool = kit.put(np.zeros((4, pages, 4, 576), BF16))
            compiled(rows, slots, pool, layer)
            assert pool.flatten(1).any(1).tolist() == [each == layer for each in range(4)]


def test_one_compilation_serves_every_float_scale(kit):
    w = kit.put(np.ones((2, 16), BF16))
    scaled = torch.compile(decoded.ops.gemv, fullgraph=True, dynamic=True, backend="aot_eager")
    torch._dynamo.reset()
    for alpha in (0.5, 0.25, 3.0):
        with torch._dynamo.config.patch(error_on_recompile=alpha != 0.5):
            assert (scaled(x=w, w=w, alpha=alpha) == 16 * alpha).all()


def test_numpys_scalars_and_dtypes_are_taken_and_meta_tensors_refused(kit):
    w = kit.put(np.ones((2, 16), BF16))
    out = decoded.ops.gemv(x=w, w=w, alpha=np.float32(2), out_dtype=np.float32)
    assert out.dtype == torch.float32 and (out == 32).all()
    with pytest.raises(decoded.BadArgument, match="w: got a tensor on meta"):
        decoded.ops.gemv(x=w, w=w.to("meta"))


def test_a_compiled_cache_of_fp4(kit):
    rows, slots = np.resize(problems.E2M1, (1, 576)).astype(BF16), kit.put(np.array([1], np.int32))
    kv, scales = (kit.put(np.zeros((1, 2, size), np.uint8)) for size in (288, 18))
    kv, e8m0 = kv.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
    append = torch.compile(decoded.ops.mla_append, fullgraph=True)
    decode = torch.compile(decoded.ops.mla_decode, fullgraph=True)
    with pytest.raises(Exception, match="cannot write e8m0; pass uint8"):
        append(rows=kit.put(rows), slots=slots, kv=kv, kv_scale=e8m0)
    append(rows=kit.put(rows), slots=slots, kv=kv, kv_scale=scales)
    out = decode(
        q=kit.put(normal(1, 1, 1, 576)),
        topk_indices=slots[None],
        kv=kv,
        kv_scale=e8m0,
        sm_scale=1.0,
    )
    assert_close(kit.get(out)[0], rows[:, :512])


def test_the_schemas_name_all_that_is_written(kit):
    class Checker(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            tensors = zip(op._schema.arguments, arguments, strict=False)
            kept = [(value, value.clone()) for each, value in tensors if is_input(op, each, value)]
            result = op(*arguments, **options or {})
            assert all(kit.get(now).tobytes() == kit.get(then).tobytes() for now, then in kept)
            seen.add(op.name())
            return result

    def is_input(op, argument, value):
        return op.namespace == "decoded" and torch.is_tensor(value) and not argument.is_write

    seen = set()
    for problem in (make() for make in problems.ALL):
        given = kit.put_all(problem.arguments)
        with Checker():
            getattr(decoded.ops, problem.op)(**given)
        assert f"decoded::{problem.op}" in seen


@pytest.mark.cuda
@pytest.mark.parametrize("heads", [3, 128])
def test_a_graph_replays_with_new_lengths_and_reports_a_bad_index(heads):
    kit, graph = Torch("cuda"), torch.cuda.CUDAGraph()
    made = [problems.mla_decode(heads), *(make() for make in problems.ALL[1:])]
    decoded.ops.gemv(**kit.put_all(problems.gemv().arguments))
    calls = [(getattr(decoded.ops, each.op), kit.put_all(each.arguments)) for each in made]
    with torch.cuda.graph(graph):
        results = call_all(calls)
    graph.replay()
    for problem, (_, given), returned in zip(made, calls, results, strict=True):
        check(problem, kit, given, returned)

    lengths = calls[0][1]["kv_lens"]
    lengths[1] = 17
    graph.replay()
    with pytest.raises(decoded.BadIndex, match=r"mla_decode: block_table\[1, 1\] = -1"):
        decoded.ops.synchronize()
    lengths[0], lengths[1] = 33, 16
    graph.replay()
    decoded.ops.synchronize()
    check(problems.mla_decode(heads, (33, 16)), kit, {}, results[0])


@pytest.mark.cuda
def test_an_op_waits_its_turn_on_the_current_stream():
    kit, problem = Torch("cuda"), problems.gemv()
    given = kit.put_all(problem.arguments)
    late = torch.zeros_like(given["x"])
    decoded.ops.gemv(**given)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        check(problem, kit, {}, decoded.ops.gemv(**given | {"x": late.copy_(given["x"])}))
    with pytest.raises(decoded.BadArgument, match="w: got a tensor on the CPU, needs one on GPU"):
        decoded.ops.gemv(**given | {"w": given["w"].cpu()})


@pytest.mark.cuda
def test_compiled_with_graphs_among_other_ops():
    kit, problem = Torch("cuda"), problems.mla_decode()
    given = kit.put_all(problem.arguments)

    @torch.compile(fullgraph=True, mode="reduce-overhead")
    def attend(q):
        return decoded.ops.mla_decode(**given | {"q": -q})[0].float() * 2

    for _ in range(4):
        assert_close(kit.get(attend(-given["q"])), problem.results[0] * 2)
