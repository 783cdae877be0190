"""Every operator, against NumPy in float64."""

import ml_dtypes
import numpy as np
import pytest
import torch
from scipy import special

import tessera_tvm as tessera
from tessera_tvm import op, policy, tensor
from tessera_tvm.errors import TesseraError
from tests.lang.kit import EDGES, assert_all_close, next_line, normal, together

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SAME = """abs ceil conj cos exp expm1 floor imag isfinite isnan log log1p real round sign sin sqrt
    tan tanh"""
UNARY = {name: getattr(np, name) for name in SAME.split()} | {
    "erf": special.erf,
    "gelu": lambda x: x * special.ndtr(x),
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": special.expit,
    "silu": lambda x: x * special.expit(x),
}
BINARY = ["add", "subtract", "multiply", "divide", "maximum", "minimum", "power", "atan2"]
SIGNS = ["floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NARROW = {
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_elementwise_at_edge_values(dtype):
    x = np.array(EDGES, dtype)

    def build(x):
        found = {name: getattr(op, name)(x) for name in UNARY}
        found |= {name: getattr(op, name)(x[:, None], x) for name in BINARY}
        found |= {name: getattr(x[4:12, None], f"__{name}__")(x[4:12]) for name in SIGNS}
        return found | {"clip": op.clip(x, -1, 2), "where": op.where(x > 0, x, 7), "cube": x**3}

    wide = x.astype(np.float64)
    expected = {name: f(wide) for name, f in UNARY.items()}
    expected |= {name: getattr(np, name)(wide[:, None], wide) for name in BINARY}
    expected |= {name: getattr(wide[4:12, None], f"__{name}__")(wide[4:12]) for name in SIGNS}
    expected |= {"clip": wide.clip(-1, 2), "where": np.where(wide > 0, wide, 7), "cube": wide**3}
    found, expected = together(build, x), {k: v.astype(dtype) for k, v in expected.items()}
    assert_all_close(found, {"gelu": expected.pop("gelu")}, atol=2e-8)  # only an absolute bound
    assert_all_close(found, expected, atol=1e-37)


def test_integers_wrap_and_reduce_widely():
    arrays = [np.array([np.iinfo(x).min, 1, 7, np.iinfo(x).max], x) for x in INTEGERS]

    def formulas(*xs):
        kinds = [
            lambda x: x * x + 3,
            lambda x: x // 2 - x % 3,
            lambda x: ~x ^ (x & 5),
            lambda x: x.sum(),
            lambda x: x.max(),
            lambda x: x > 1,
        ]
        return {(n, k): f(x) for n, x in enumerate(xs) for k, f in enumerate(kinds)}

    found = together(formulas, *arrays)
    for key, wanted in formulas(*arrays).items():
        np.testing.assert_array_equal(found[key], wanted, strict=True, err_msg=str(key))


@pytest.mark.parametrize("name", NARROW)
def test_narrow_floats_round_each_result(name):
    x, dtype = np.concatenate([np.float32(EDGES), 100 * normal(48)]), NARROW[name]
    rounded, w = x.astype(dtype), normal(48, 5).astype(dtype)
    found = together(
        lambda x, r, w: {"cast": x.astype(name), "sum": r * 0.3 + r, "product": r[16:] @ w},
        x,
        rounded,
        w,
    )
    wide = rounded.astype(np.float32)
    expected = {
        "cast": rounded,
        "sum": (wide * np.float32(0.3)).astype(dtype) + wide,
        "product": wide[16:] @ w.astype(np.float32),
    }
    for key, wanted in expected.items():
        assert found[key].dtype == dtype
        np.testing.assert_array_equal(
            found[key].astype(np.float32), wanted.astype(dtype).astype(np.float32)
        )


def test_shapes_and_indexing():
    x, rows = normal(4, 5, 6), np.array([[3, -1], [0, 0]])
    keys = [
        1,
        (..., -1),
        (slice(None, None, -2), None, slice(1, 4)),
        (rows, ..., 2),
        (0, slice(3, 0, -1), rows),
        slice(9, 12),
        slice(-9, None, -1),
    ]

    def build(x):
        return {n: x[key] for n, key in enumerate(keys)} | {
            "reshape": op.transpose(op.reshape(x, (4, -1)), (1, 0)),
            "slice": op.slice(x, starts=(0, 1, 2), sizes=(2, -1, 3)),
            "concat": op.concat([x, x[..., :2]], axis=-1),
            "stack": op.stack([x, x + 1], 1),
            "pad": op.pad(x, pads=((0, 0), (1, 2), (0, 1)), value=-np.inf),
            "gather": op.gather(x, rows, axis=1),
            "broadcast": op.broadcast_to(x[0, 0], (2, 6)) + tensor.arange(6),
        }

    expected = {n: x[key] for n, key in enumerate(keys)} | {
        "reshape": x.reshape(4, -1).T,
        "slice": x[:2, 1:, 2:5],
        "concat": np.concatenate([x, x[..., :2]], -1),
        "stack": np.stack([x, x + 1], 1),
        "pad": np.pad(x, ((0, 0), (1, 2), (0, 1)), constant_values=-np.inf),
        "gather": x.take(rows, 1),
        "broadcast": np.broadcast_to(x[0, 0], (2, 6)) + np.arange(6),
    }
    assert_all_close(together(build, x), expected)


def test_reductions():
    x, names, axes = (
        normal(3, 4, 5),
        ["sum", "mean", "max", "min", "prod", "all", "any"],
        [None, -1, (0, 2), ()],
    )
    x[1, 2, 3], x[2, 0, 0] = np.nan, 0

    def build(x):
        found = {
            (n, a): getattr(op, f"reduce_{n}")(x, a, keepdims=a == -1) for n in names for a in axes
        }
        return found | {
            "argmax": op.argmax(x, 1),
            "argmin": op.argmin(x[0]),
            "cumsum": op.cumsum(x, 1),
            "empty": x[:0].sum(0, stable=True),
        }

    wide = x.astype(np.float64)
    expected = {(n, a): getattr(np, n)(wide, a, keepdims=a == -1) for n in names for a in axes}
    expected |= {
        "argmax": x.argmax(1),
        "argmin": x[0].argmin(),
        "cumsum": wide.cumsum(1),
        "empty": np.zeros((4, 5)),
    }
    assert_all_close(together(build, x), expected)


def test_a_stable_sum_rounds_once():
    for x in (normal(10_000_000), np.abs(normal(10_000_000)) + 1):
        exact = x.sum(dtype=np.float64)
        assert abs(float(op.reduce_sum(x, stable=True)) - exact) <= 2 * np.spacing(
            np.float32(abs(exact))
        )
    hard = np.array([[1e16, 1, -1e16, 1], [np.inf, 1, 2, 3]])
    assert op.reduce_sum(hard, -1, stable=True).numpy().tolist() == [2, np.inf]


def test_matmul_and_einsum():
    a, b, q = normal(2, 33, 70), normal(70, 17), normal(2, 5, 3, 8)
    codes = (40 * normal(9, 70)).astype(np.int8)

    def build(a, b, q, codes):
        return {
            "batch": op.matmul(a, b, tile_shape=(128, 128, 64), accumulate="fp32"),
            "vector": a[0, 0] @ b,
            "einsum": op.einsum("bthd,bThd->btTh", q, q),
            "trace": op.einsum("ii", b[:17]),
            "codes": codes @ codes.T,
            "complex": (a * (1 + 2j)) @ (b * 1j),
        }

    wide, whole = a.astype(np.float64) @ b, codes.astype(int)
    expected = {
        "batch": wide,
        "vector": wide[0, 0],
        "einsum": np.einsum("bthd,bThd->btTh", q, q),
        "trace": b[:17].trace(),
        "codes": whole @ whole.T,
        "complex": wide * (1j - 2),
    }
    assert_all_close(together(build, a, b, q, codes), expected, atol=3e-5)
    np.testing.assert_array_equal(
        op.matmul(a, b, accumulate="fp64").numpy(), wide.astype(np.float32)
    )


@pytest.mark.parametrize(
    ("lengths", "dtype", "error"),
    [((1, 2, 63, 97, 400, 4096), np.float32, 1e-6), ((134, 1369), np.float64, 1e-14)],
)
@pytest.mark.extended
def test_fourier_transforms_of_any_length(lengths, dtype, error):
    signals = [normal(n, 3, dtype=dtype) + 1j * normal(n, 3, dtype=dtype, seed=1) for n in lengths]
    found = together(
        lambda *xs: {
            (n, f.__name__): f(x, axis=0) for n, x in enumerate(xs) for f in (op.fft, op.ifft)
        },
        *signals,
    )
    for (n, name), result in found.items():
        wanted = getattr(np.fft, name)(signals[n].astype(complex), axis=0)
        assert result.dtype == signals[n].dtype
        np.testing.assert_allclose(result, wanted, rtol=0, atol=error * np.abs(wanted).max())


def test_a_long_prime_transform_takes_less_than_quadratic_work():
    def flops(length):
        model = tessera.compile(
            lambda x: torch.fft.fft(x), (x := torch.from_numpy(normal(length)),)
        )
        torch.testing.assert_close(model(x), torch.fft.fft(x), rtol=0, atol=1e-3)
        facts = {kernel.name: int(kernel.flops or 0) for kernel in model._artifact.kernels}
        return sum(facts[site.kernel] for site in model._artifact.sites)

    assert flops(16381) < 1.5 * 16 * flops(1021)


def test_complex_arithmetic():
    z = (normal(7) + 1j * normal(7, seed=1)).astype(np.complex64)

    def formulas(z, library):
        named = {
            name: getattr(library, name)(z)
            for name in ["abs", "conj", "exp", "log", "sqrt", "sin", "cos", "real", "imag"]
        }
        return named | {
            "mixed": (z**2 - 1j) / (2 + z) + z**-1,
            "equal": z == z[0],
            "sum": z.sum(),
            "mean": z.mean(),
            "item": z[::-1][[0, 2]],
        }

    assert_all_close(together(lambda z: formulas(z, op), z), formulas(z.astype(complex), np))


def _attention(q, k, v, bias):
    weights = special.softmax(
        q.astype(np.float64) @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5 + bias, -1
    )
    return np.nan_to_num(weights) @ v


def test_neural_operators():
    x, labels, q, k = 50 * normal(6, 9), np.arange(6), normal(2, 3, 5, 8), normal(2, 3, 7, 8)
    x[0, 1], mask = -np.inf, normal(2, 1, 5, 7) > 0
    mask[0, 0, 2] = False

    def build(x, q, k):
        return {
            "softmax": op.softmax(x, axis=0),
            "log_softmax": op.log_softmax(x),
            "layernorm": op.layernorm(x[1:], 2.0, x[1]),
            "labels": op.cross_entropy(x, labels),
            "chances": op.cross_entropy(x, np.eye(9, dtype=np.float32)[labels], reduction="none"),
            "masked": op.flash_attention(q, k, k[..., :4], mask),
            "causal": op.flash_attention(q[0, 0], k[0, 0], k[0, 0], causal=True),
        }

    wide = x.astype(np.float64)
    logs, centred = special.log_softmax(wide, -1), wide[1:] - wide[1:].mean(-1, keepdims=True)
    expected = {
        "softmax": special.softmax(wide, 0),
        "log_softmax": logs,
        "layernorm": 2 * centred / centred.std(-1, keepdims=True) + wide[1],
        "labels": -logs.diagonal().mean(),
        "chances": -logs.diagonal(),
        "masked": _attention(q, k, k[..., :4], np.where(mask, 0, -np.inf)),
        "causal": _attention(q[0, 0], k[0, 0], k[0, 0], np.where(np.tri(5, 7), 0, -np.inf)),
    }
    assert_all_close(together(build, x, q, k), expected, rtol=1e-5)


@pytest.mark.parametrize(("kind", "k"), [("top2", 2), ("topk", 3), ("switch", 1)])
@pytest.mark.extended
def test_a_token_meets_only_its_own_experts(kind, k):
    x, gate = np.abs(normal(2, 6, 8)), normal(8, 5)
    gate[:, 4] = -9  # the last expert gets no token
    experts = [op.mlp(8, [16], 3, "relu", seed=n) for n in range(4)]
    counting = [
        lambda rows, layer=layer: layer(rows) + (rows * 0 + 1).sum(0)[0] for layer in experts
    ]
    router = op.router(kind, k, weights=gate)
    found = op.mixture_of_experts(x, [*counting, lambda rows: rows[:, :3] * np.nan], router=router)

    logits = x.astype(np.float64) @ gate
    chosen = logits >= np.sort(logits)[..., [-k]]
    weights = (
        special.softmax(logits if kind == "switch" else np.where(chosen, logits, -np.inf), -1)
        * chosen
    )
    results = [
        np.maximum(x @ e.weights[0].numpy(), 0) @ e.weights[1].numpy() + chosen[..., n].sum()
        for n, e in enumerate(experts)
    ]
    np.testing.assert_allclose(
        found.numpy(), sum(weights[..., [n]] * y for n, y in enumerate(results)), atol=1e-5
    )


def test_differences_on_a_grid_are_exact_for_a_quadratic():
    x, y = np.mgrid[0:2:9j, 0:1:11j]
    found = together(
        lambda u: {
            "x": op.grad(u, "x", 0.25),
            "y": op.grad(u, axis="y", spacing=0.1),
            "both": op.laplacian(u, spacing=(0.25, 0.1)),
        },
        x * x * y + 3 * y * y,
    )
    assert_all_close(found, {"x": 2 * x * y, "y": x * x + 6 * y, "both": 2 * y + 6})


def test_random_numbers_depend_on_seed_and_position_alone():
    first, again, other = (op.random_normal((100, 100), seed).numpy() for seed in (1, 1, 2))
    assert (first == again).all() and abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.05
    assert abs(first.mean()) < 0.05 and abs(first.std() - 1) < 0.05
    uniform, dropped = (
        op.random_uniform(10_000, 3).numpy(),
        op.dropout(tensor.ones(10_000), 0.25, 3).numpy(),
    )
    assert 0 <= uniform.min() < 0.01 and 0.99 < uniform.max() < 1
    np.testing.assert_allclose(dropped, (uniform >= 0.25) / 0.75, rtol=1e-6)


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ("fp16", "fp32", "fp32"),
        ("fp16", "bf16", "fp32"),
        ("int64", "fp16", "fp16"),
        ("uint8", "int8", "int16"),
        ("fp8_e4m3", "bf16", "bf16"),
        ("fp64", "complex64", "complex128"),
        ("bool", "uint32", "uint32"),
    ],
)
def test_policies(a, b, result):
    x, y = tensor.ones(2, a), tensor.ones((), b)
    assert (x + y).dtype == result
    with policy("strict"):
        assert (x.astype(b) + y * 1).dtype == b
        with pytest.raises(TesseraError, match=r"E_DTYPE_MISMATCH.*strict"):
            x + y
    assert (y + x).dtype == result


@pytest.mark.parametrize(
    ("mistake", "code"),
    [
        (lambda x: op.matmul(x, x), "E_SHAPE_MISMATCH"),
        (lambda x: x + x.T, "E_SHAPE_MISMATCH"),
        (lambda x: op.reshape(x, (4, 2)), "E_SHAPE_MISMATCH"),
        (lambda x: op.slice(x, (1, 0), (2, 3)), "E_SHAPE_MISMATCH"),
        (lambda x: op.concat([x, x.T]), "E_SHAPE_MISMATCH"),
        (lambda x: op.einsum("ij,jk", x, x), "E_SHAPE_MISMATCH"),
        (lambda x: op.reduce_sum(x, axis=2), "E_SHAPE_MISMATCH"),
        (lambda x: op.reduce_max(x[:0]), "E_SHAPE_MISMATCH"),
        (lambda x: op.assert_shape(x, ("N", "N")), "E_SHAPE_MISMATCH"),
        (lambda x: op.flash_attention(x, x.T, x), "E_SHAPE_MISMATCH"),
        (lambda x: op.cross_entropy(x, [0, 1, 2]), "E_SHAPE_MISMATCH"),
        (lambda x: op.mlp(4, [4], 4)(x), "E_SHAPE_MISMATCH"),
        (lambda x: op.tensor(("B", 3)) + op.tensor(("T", 3)), "E_SHAPE_MISMATCH"),
        (lambda x: bool(x), "E_SHAPE_MISMATCH"),
        (lambda x: x & x, "E_DTYPE_MISMATCH"),
        (lambda x: x.astype("fp24"), "E_DTYPE_MISMATCH"),
        (lambda x: x.astype("uint8") + 300, "E_DTYPE_MISMATCH"),
        (lambda x: op.softmax(x * 1j), "E_DTYPE_MISMATCH"),
        (lambda x: op.gather(x, [0.5]), "E_DTYPE_MISMATCH"),
        (lambda x: op.matmul(x, x.T, accumulate="fp16"), "E_DTYPE_MISMATCH"),
        (lambda x: x + "one", "E_DTYPE_MISMATCH"),
        (lambda x: op.gather(x, indices=[100]), "E_ILLEGAL_ADDRESS"),
        (lambda x: op.cross_entropy(x, [0, -1]), "E_ILLEGAL_ADDRESS"),
        (lambda x: op.pad(x, 1), "E_INVALID_OPTION"),
        (lambda x: op.router("top3"), "E_INVALID_OPTION"),
        (lambda x: op.align(x, 48), "E_INVALID_OPTION"),
        (lambda x: x + x.to("cuda:sm_90", emulate=True), "E_LAUNCH_DEVICE_MISMATCH"),
    ],
)
def test_a_mistake_is_reported_at_its_line(mistake, code):
    with pytest.raises(TesseraError) as caught:
        mistake(tensor.from_numpy(normal(2, 3)))
    error = caught.value
    assert (error.code, error.location.file, error.location.line) == (
        code,
        __file__,
        mistake.__code__.co_firstlineno,
    )
    assert error.hints


def test_an_index_that_is_computed_is_checked_at_its_own_line():
    table, rows = tensor.zeros(10), tensor.from_numpy([3])
    assert op.gather(table, rows + 1).numpy() == [0]
    line = next_line()
    outside = op.gather(table, rows + 100)
    with pytest.raises(RuntimeError, match="E_ILLEGAL_ADDRESS") as caught:
        outside.numpy()
    assert caught.value.location.line == line
