"""The TIR functions of a Relax module are checked against their calls."""

import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx
from tvm.script import tirx as T

import tessera_tvm as tessera
from tessera_tvm.errors import TesseraError
from tests.relax_kit import noise

N, M = tirx.Var("n", "int64"), tirx.Var("m", "int64")
X = noise(8, 4)
EMULATED_GPU = {"target": "cuda", "emulate": True}


def tensor(*shape, dtype="float32"):
    return relax.TensorType(shape, dtype)


def kernel(parameters, *lines, s_tir=True):
    body = "".join(f"    {line}\n" for line in lines)
    text = f"@T.prim_func(private=True, s_tir={s_tir})\ndef k({parameters}):\n{body}"
    return tvm.script.from_source(text, {"T": T})


def module_with(build, *types):
    blocks, inputs = relax.BlockBuilder(), [relax.Var(f"x{n}", ty) for n, ty in enumerate(types)]
    with blocks.function("main", inputs):
        blocks.emit_func_output(build(blocks, *inputs))
    return blocks.get()


def calling(function, *types, result=None, scalars=()):
    def build(blocks, *inputs):
        name = blocks.add_func(function, "mine")
        return relax.call_tir(name, [*inputs, *scalars], result or types[0])

    return module_with(build, *types)


def fails(code, words):
    return pytest.raises(TesseraError, match=words, check=lambda error: error.code == code)


PAIR = 'a: T.Buffer((8, 4), "float32"), b: T.Buffer((8, 4), "float32")'
GRID = "for i, j in T.grid(8, 4):"
ADD_ONE = kernel(PAIR, GRID, "  b[i, j] = a[i, j] + T.float32(1)")


@pytest.mark.parametrize(
    ("types", "result", "words"),
    [
        ([tensor(16, 4)], tensor(8, 4), r"a as float32\[8, 4\], but operand 0 is float32\[16, 4\]"),
        ([tensor(8, 4)], tensor(8, 5), r"result 0 is float32\[8, 5\]"),
        ([tensor(32)], tensor(8, 4), r"operand 0 is float32\[32\]"),
        ([tensor(8, 4, dtype="int32")], tensor(8, 4), "operand 0 is int32"),
        ([tensor(8, 4)] * 2, tensor(8, 4), "has 2 parameters"),
        ([tensor(8, 4)], [tensor(8, 4)] * 2, "has 2 parameters"),
    ],
)
def test_buffers_must_match_their_tensors(types, result, words):
    with fails("E_SHAPE_MISMATCH", f"the kernel mine .*{words}"):
        tessera.compile(calling(ADD_ONE, *types, result=result))


@pytest.mark.parametrize("view", ["strides=(8, 1)", "strides=(1, 8)", "elem_offset=4"])
def test_a_buffer_must_be_contiguous(view):
    function = kernel(PAIR.replace('"),', f'", {view}),'), GRID, "  b[i, j] = a[i, j]")
    with fails("E_SHAPE_MISMATCH", "strides or an offset"):
        tessera.compile(calling(function, tensor(8, 4)))


@pytest.mark.parametrize(
    ("lines", "code", "words"),
    [
        (
            [GRID, "  b[i, j] = a[i + 1, j]"],
            "E_ILLEGAL_ADDRESS",
            "reads a out of bounds.*reaches 8",
        ),
        ([GRID, "  b[i, j] = a[i, j - 1]"], "E_ILLEGAL_ADDRESS", "axis 1 has size 4.*reaches -1"),
        (["for i, j in T.grid(9, 4):", "  b[i, j] = a[0, j]"], "E_ILLEGAL_ADDRESS", "writes b"),
        (
            [GRID, "  b[i, j] = T.if_then_else(i > 0, a[i + 1, j], 0.0)"],
            "E_ILLEGAL_ADDRESS",
            "reads a",
        ),
        (
            [GRID, "  a[i, j] = 0.0", "  b[i, j] = 0.0"],
            "E_GRAPH_INVALID",
            "writes to its operand a",
        ),
        (
            ['v = T.decl_buffer((32,), "float32", data=a.data)', "v[0] = 1.0"],
            "E_GRAPH_INVALID",
            "writes to its operand a",
        ),
        (
            ["for i in range(8):", "  b[i, T.ramp(0, 1, 4)] = a[i, T.ramp(1, 1, 4)]"],
            "E_ILLEGAL_ADDRESS",
            "axis 1 has size 4.*reaches 4",
        ),
        ([GRID, "  if i < 4:", "    b[i, j] = a[i, j]"], "E_GRAPH_INVALID", "end of axis 0"),
        (["T.evaluate(0)"], "E_GRAPH_INVALID", "never writes its result b"),
        (["for i, j in T.grid(7, 4):", "  b[i, j] = a[i, j]"], "E_GRAPH_INVALID", "end of axis 0"),
        ([GRID, "  b[i, j] = b[i, j] + a[i, j]"], "E_GRAPH_INVALID", "b before writing it"),
        (
            ['T.evaluate(T.call_packed("f", a.data, b.data))'],
            "E_UNSUPPORTED_OP",
            "another function",
        ),
    ],
)
def test_a_kernel_that_would_give_garbage_is_refused(lines, code, words):
    with fails(code, words):
        tessera.compile(calling(kernel(PAIR, *lines), tensor(8, 4)))


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            [GRID, "  b[i, j] = T.if_then_else(i < 7, a[i + 1, j], 0.0)"],
            np.pad(X[1:], [(0, 1), (0, 0)]),
        ),
        (["for i in range(32):", "  b[0, i] = a[0, i]"], X),
        (["for i in range(40):", "  if i < 32:", "    b[0, i] = a[0, i]"], X),
        ([GRID, "  if i < 4:", "    b[i, j] = a[i, j]", "  else:", "    b[i, j] = a[i, j]"], X),
        (
            [GRID, "  b[i, j] = 0.0", "  for k in range(i):", "    b[i, j] += a[i - k - 1, j]"],
            X.cumsum(0) - X,
        ),
        (
            [
                "for i, j in T.grid(5, 7):",
                "  t = i * 7 + j",
                "  if t < 32:",
                "    b[t // 4, t % 4] = 1.0",
            ],
            1,
        ),
        ([GRID, "  b[i, j] = a[i, j]", "for i in range(0):", "  b[i + 9, 0] = 0.0"], X),
    ],
)
def test_lookalikes_that_stay_in_bounds_run(lines, expected):
    model = tessera.compile(calling(kernel(PAIR, *lines, s_tir=False), tensor(8, 4)))
    np.testing.assert_allclose(model(X), expected, atol=1e-6)


def test_a_fixed_size_is_guarded_when_the_tensors_is_symbolic():
    model = tessera.compile(calling(ADD_ONE, tensor(N, 4)))
    np.testing.assert_array_equal(model(X), X + 1)
    with fails("E_SHAPE_MISMATCH", "n must equal 8"):
        model(X[:3])


def test_an_access_that_is_out_of_bounds_at_some_sizes_is_guarded():
    def add(a, b):
        return te.compute(a.shape, lambda i: a[i] + b[i])

    model = tessera.compile(module_with(lambda bb, *x: bb.emit_te(add, *x), tensor(N), tensor(M)))
    np.testing.assert_array_equal(model(X[0, :3], X[1]), X[0, :3] + X[1, :3])
    with fails("E_ILLEGAL_ADDRESS", "the kernel add reads x1 out of bounds"):
        model(X[0], X[1, :3])


def test_an_access_that_is_out_of_bounds_at_every_size_is_refused():
    def shift(a):
        return te.compute(a.shape, lambda i: a[i + 1])

    with fails("E_ILLEGAL_ADDRESS", "has size n, and its index reaches n"):
        tessera.compile(module_with(lambda bb, x: bb.emit_te(shift, x), tensor(N)))


SCALED = kernel(
    "pa: T.handle, scale: T.float32, count: T.int32, pb: T.handle",
    "n, step = T.int32(), T.int32()",
    'a = T.match_buffer(pa, (n, 4), "float32", strides=(step, 1), offset_factor=1)',
    'b = T.match_buffer(pb, (n, 4), "float32")',
    "for i, j in T.grid(n, 4):",
    '  with T.sblock("b"):',
    '    vi, vj = T.axis.remap("SS", [i, j])',
    '    b[vi, vj] = a[vi, vj] * scale + T.Cast("float32", count)',
)


@pytest.mark.parametrize("options", [{}, EMULATED_GPU])
@pytest.mark.parametrize("rows", [8, N])
def test_scalars_int32_sizes_and_symbolic_strides_take_the_calls_values(rows, options):
    model = tessera.compile(calling(SCALED, tensor(rows, 4), scalars=[0.5, rows * 2]), **options)
    np.testing.assert_allclose(model(X), X * 0.5 + 16)


def test_a_size_that_the_call_does_not_give_is_refused():
    function = kernel(
        "pa: T.handle, pb: T.handle",
        "n = T.int64()",
        'a = T.match_buffer(pa, (n * 2,), "float32")',
        'b = T.match_buffer(pb, (n * 2,), "float32")',
        "for i in range(n * 2):",
        "  b[i] = a[i]",
    )
    with fails("E_GRAPH_INVALID", "uses n, to which the call gives no value"):
        tessera.compile(calling(function, tensor(8)))


@pytest.mark.parametrize("options", [{}, EMULATED_GPU])
def test_a_call_in_place_works_on_a_copy(options):
    function = kernel(
        "pa: T.handle, pb: T.handle",
        "n = T.int64()",
        'a = T.match_buffer(pa, (n, 4), "float32")',
        'b = T.match_buffer(pb, (n, 4), "float32")',
        "for i, j in T.grid(n, 4):",
        '  with T.sblock("a"):',
        '    vi, vj = T.axis.remap("SS", [i, j])',
        "    a[vi, vj] = a[vi, vj] + b[vi, vj]",
    )

    def build(blocks, x):
        name, weight = blocks.add_func(function, "add"), relax.const(np.ones_like(X))
        return relax.call_tir_inplace(name, [weight, x], 0, x.ty)

    model = tessera.compile(module_with(build, tensor(8, 4)), **options)
    for _ in range(2):
        np.testing.assert_array_equal(model(X), X + 1)


def test_a_guard_survives_the_sizes_that_it_divides_by():
    def cycle(a, b):
        return te.compute(a.shape, lambda i: b[i % b.shape[0]] + a[i // b.shape[0] + 1])

    model = tessera.compile(module_with(lambda bb, *x: bb.emit_te(cycle, *x), tensor(N), tensor(M)))
    np.testing.assert_array_equal(model(X[0], X[1, :2]), X[1, [0, 1, 0, 1]] + X[0, [1, 1, 2, 2]])
    assert model(X[0, :0], X[1, :0]).shape == (0,)
    for count in (0, 1):
        with fails("E_ILLEGAL_ADDRESS", "out of bounds"):
            model(X[0], X[1, :count])


def test_tvms_own_definitions_need_no_guards():
    def network(blocks, x):
        y = relax.op.nn.conv2d(x, relax.const(noise(2, 1, 3, 3)), strides=2, padding=1)
        y = relax.op.nn.max_pool2d(y, 3, 2, 1, ceil_mode=True)
        return relax.op.tile(relax.op.concat([y, y]), (2, 1, 1, 1))

    module = relax.transform.LegalizeOps()(module_with(network, tensor(N, 1, M, 8)))
    assert "tessera.check" not in tessera.import_model(module).lower("graph").text


@pytest.mark.parametrize("s_tir", [False, True])
def test_plain_loops_run_at_any_size_with_any_local_array(s_tir):
    function = kernel(
        PAIR.replace("(8, 4)", "(2048, 2048)"),
        't = T.alloc_buffer((2048, 2048), "float32", scope="local")',
        "for i, j in T.grid(2048, 2048):",
        "  t[j, i] = a[i, j]",
        "for i in T.parallel(2048):",
        "  for j in T.parallel(2048):",
        "    b[i, j] = t[i, j]",
        s_tir=s_tir,
    )
    x = noise(2048, 2048)
    np.testing.assert_array_equal(tessera.compile(calling(function, tensor(*x.shape)))(x), x.T)


def by_index(*lines):
    parameters = PAIR.replace(", b:", ', at: T.Buffer((8,), "int32"), b:')
    return calling(kernel(parameters, *lines), tensor(8, 4), tensor(8, dtype="int32"))


ORDER = np.int32([3, 1, 7, 0, 2, 6, 5, 4])
LOADED = {
    "gather": (
        ["for i in T.parallel(8):", "  for j in range(4):", "    b[i, j] = a[at[i], j]"],
        X[ORDER],
    ),
    "scatter": ([GRID, "  t = at[i]", "  b[t, j] = a[i, j]"], X[ORDER.argsort()]),
    "vectorized": (
        [
            "for j in range(4):",
            "  for i in T.vectorized(8):",
            "    t = at[i]",
            "    b[i, j] = a[t, j]",
        ],
        X[ORDER],
    ),
    "extent": (
        [GRID, "  b[i, j] = 0.0", "  for k in range(at[i]):", "    b[i, j] += a[k, j]"],
        (X.cumsum(0) - X)[ORDER],
    ),
}


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in LOADED), ("gather", EMULATED_GPU)]
)
def test_an_index_from_memory_is_checked_as_the_kernel_runs(name, options):
    lines, expected = LOADED[name]
    model = tessera.compile(by_index(*lines), **options)
    with fails("E_ILLEGAL_ADDRESS", "kernel mine reached element .* of 8"):
        model(X, ORDER * 1000)
    np.testing.assert_allclose(model(X, ORDER), expected, atol=1e-6)


def test_a_loaded_index_is_checked_against_its_own_axis_or_clamped():
    module = by_index(GRID, "  b[i, j] = a[j, at[i]]")
    with fails("E_ILLEGAL_ADDRESS", "element -1 of 4"):
        tessera.compile(module)(X, ORDER % 4 - 1)
    clamped = tessera.compile(module, guards=False)(X, ORDER - 1)
    np.testing.assert_array_equal(clamped, X[:4, (ORDER - 1).clip(0, 3)].T)


def test_a_loaded_index_whose_element_is_not_used_is_no_fault():
    module = by_index(
        GRID, "  b[i, j] = T.Select(at[i] >= 0 and a[at[i], j] > 0, a[at[i], j], 0.0)"
    )
    expected = np.where((ORDER > 0)[:, None], X[ORDER - 1].clip(0), 0)
    np.testing.assert_array_equal(tessera.compile(module)(X, ORDER - 1), expected)


@pytest.mark.parametrize("options", [{}, EMULATED_GPU])
def test_a_divisor_from_memory_is_checked(options):
    model = tessera.compile(by_index(GRID, '  b[i, j] = T.Cast("float32", 9 // at[i])'), **options)
    with pytest.raises(TesseraError, match="kernel mine failed"):
        model(X, ORDER)
    np.testing.assert_array_equal(model(X, ORDER + 1)[:, 0], 9 // (ORDER + 1))


@pytest.mark.parametrize(
    "lines",
    [
        [GRID, "  b[i, j] = a[i * (7 - i) * 100000, j]"],
        [GRID, "  b[i, j] = T.if_then_else(i < 6, a[i + 3, j], 0.0)"],
        [GRID, "  b[i, j] = 0.0", "for i in range(0, 16, 2):", "  b[i, 0] = 1.0"],
        [GRID, "  b[i, j] = 0.0", "  if a[i, j] > -100.0:", "    b[i, j] = a[i + 1, j]"],
    ],
)
def test_an_index_that_cannot_be_proved_right_is_checked_as_the_kernel_runs(lines):
    model = tessera.compile(calling(kernel(PAIR, *lines), tensor(8, 4)))
    with fails("E_ILLEGAL_ADDRESS", "kernel mine reached element .* of 8"):
        model(X)


def test_a_kernel_that_is_proved_right_runs_without_checks():
    def network(blocks, x):
        y = relax.op.nn.conv2d(x, relax.const(noise(2, 1, 3, 3)), strides=2, padding=1)
        return relax.op.reshape(relax.op.concat([y, y], 1), (40, 4))

    module = relax.transform.LegalizeOps()(module_with(network, tensor(2, 1, 9, 8)))
    assert "tessera_bound" not in tessera.import_model(module).lower("tile").text


@pytest.mark.parametrize("declaration", ["t", "t: T.let[T.float32]"])
def test_each_lane_of_a_vectorized_loop_has_its_own_variables(declaration):
    loops = "for j in range(4):", "  for i in T.vectorized(8):"
    body = f"    {declaration} = a[i, j]", "    b[i, j] = T.if_then_else(t > 0, t, 0.0)"
    module = calling(kernel(PAIR, *loops, *body), tensor(8, 4))
    np.testing.assert_array_equal(tessera.compile(module)(X), X.clip(0))
    machine = relax.VirtualMachine(tvm.compile(module, "llvm", relax_pipeline="tessera"), tvm.cpu())
    np.testing.assert_array_equal(machine["main"](tvm.runtime.tensor(X)).numpy(), X.clip(0))


def rows_of(a, at):
    return te.compute((at.shape[0], a.shape[1]), lambda i, j: a[at[i], j], "rows")


def test_a_gather_is_still_checked_after_it_is_scheduled():
    types = tensor(M, 4), tensor(N, dtype="int32")
    program = tessera.import_model(module_with(lambda bb, *x: bb.emit_te(rows_of, *x), *types))
    listing = program.lower("schedule")
    schedule = tvm.s_tir.Schedule(listing.module)
    schedule.work_on("rows_of")
    rows, columns = schedule.get_loops(schedule.get_sblock("rows"))
    schedule.parallel(rows)
    schedule.vectorize(columns)
    model = tessera.compile(listing.edit(schedule.mod))
    np.testing.assert_array_equal(model(X, ORDER[:5]), X[ORDER[:5]])
    with fails("E_ILLEGAL_ADDRESS", "element 7 of 7"):
        model(X[:7], ORDER)


@pytest.mark.parametrize("level", ["schedule", "tile"])
def test_an_edited_kernel_is_checked_at_every_size(level):
    def pick(a):
        return te.compute(a.shape, lambda i: a[i] * 2)

    original = module_with(lambda bb, x: bb.emit_te(pick, x), tensor(N))
    listing = tessera.import_model(original).lower(level)

    def edited(index):
        module, x = listing.module, te.placeholder([N], "float32")
        function = te.create_prim_func([x, te.compute(x.shape, lambda i: x[index(i)])])
        module["pick"] = function.without_attr("global_symbol")
        return listing.edit(module)

    with fails("E_ILLEGAL_ADDRESS", "reaches n"):
        edited(lambda i: i + 1)
    model = tessera.compile(edited(lambda i: i * 0 + 3))
    np.testing.assert_array_equal(model(X[0]), X[0, [3] * 4])
    with fails("E_ILLEGAL_ADDRESS", "element 3 of 2"):
        model(X[0, :2])
