"""Gradients, JVPs and Hessian-vector products, against finite differences in float64."""

import numpy as np
import pytest

import tessera_tvm as tessera
from tessera_tvm import graph, op, tensor
from tessera_tvm.errors import TesseraError
from tests.lang.kit import normal
from tests.marks import with_slow

GATE, MASK = normal(6, 3, dtype=np.float64), normal(4, 4) > 0.5
EXPERTS = [op.mlp(6, [5], 6, dtype="fp64", seed=n) for n in range(3)]

CASES = {
    "smooth": lambda x, y: (
        op.tanh(x) * op.exp(y)
        + op.log(x * x + 1) / op.sqrt(2 + op.sin(y))
        + op.sigmoid(x) ** 3
        + op.erf(y) * op.cos(x)
    ),
    "activations": lambda x, y: (
        op.gelu(x) * op.relu(y)
        + op.silu(x) * op.maximum(x, y)
        + op.abs(x) ** y
        + op.clip(x, -1, 1) * op.where(x > 0, y, x)
    ),
    "movement": lambda x, y: (
        op.concat(
            [op.pad(x.T, ((1, 0), (0, 0)), y[0, 0])[::-2], op.gather(y, [0, 0, 3, -1], 1)]
        ).reshape(-1)[3:]
        ** 2
    ),
    "reductions": lambda x, y: (
        (x * y).sum(0, stable=True) * x.max(0) + op.reduce_prod(y, 0) + op.cumsum(x, 1).mean(0) ** 2
    ),
    "products": lambda x, y: op.einsum("ij,kj->ik", x, y) @ (x @ y.T),
    "neural": lambda x, y: (
        op.layernorm(x, y[0], y[1]) * op.softmax(y) + op.cross_entropy(x * y, [0, 5, 2, 2])
    ),
    "attention": lambda x, y: (
        op.flash_attention(x, y, x * y, causal=True)
        + op.flash_attention(y, x, x, op.where(MASK, x[:, :4], -np.inf))
    ),
    "fourier": lambda x, y: (
        op.abs(op.ifft(op.fft(x) * op.fft(y * 1j + x))) + op.fft(x * y, n=70).real[:, :6]
    ),
    "experts": lambda x, y: op.mixture_of_experts(
        x, EXPERTS, op.router("top2", weights=GATE * y[0, :3])
    ),
    "checkpoint": lambda x, y: (
        graph.checkpoint(lambda x: op.tanh(graph.checkpoint(op.sin)(x * y)))(x) * x
    ),
    "grid": lambda x, y: op.laplacian(x * y) * op.grad(op.layout_cast(x, "col_major"), axis="y"),
}


@pytest.mark.parametrize(
    "name",
    with_slow(CASES, "experts", "fourier", "grid", extended=["activations", "movement", "neural"]),
)
def test_derivatives(name):
    point, direction = (
        [normal(4, 6, dtype=np.float64, seed=n) for n in pair] for pair in ((1, 2), (3, 4))
    )
    function = CASES[name]

    def loss(x, y):
        result = function(x, y)
        return op.reduce_sum(result * normal(*result.shape))

    @graph.module
    def everything(x, y):
        value, moved = graph.forward(function, (x, y), tangents=direction)
        total = loss(x, y)
        return (
            total,
            value,
            op.stack(graph.backward(total, wrt=[x, y])),
            moved,
            op.stack(graph.hvp(loss, wrt=[x, y], dir=direction)),
        )

    def slopes(steps):
        ahead, behind = (
            everything(*(p + h * s for p, s in zip(point, steps, strict=True)))
            for h in (1e-6, -1e-6)
        )
        return [(a.numpy() - b.numpy()) / 2e-6 for a, b in zip(ahead[:3], behind[:3], strict=True)]

    _, _, gradient, moved, curved = (x.numpy() for x in everything(*point))
    by_element = [slopes(unit.reshape(2, 4, 6))[0] for unit in np.eye(48)[::5]]
    along, expected_moved, expected_curved = slopes(direction)
    close = {"rtol": 1e-6, "atol": 1e-6}
    np.testing.assert_allclose(gradient.ravel()[::5], by_element, **close)
    np.testing.assert_allclose(np.vdot(gradient, direction), along, **close)
    np.testing.assert_allclose(moved, expected_moved, **close)
    np.testing.assert_allclose(curved, expected_curved, **close)


def test_gradients_nest_as_wrt_does_and_reach_through_values_that_were_read():
    w, unused = tensor.from_numpy([1.0, 2.0]), tensor.ones(3)
    hidden = w * w
    loss = (hidden * 3 + op.stop_gradient(w)).sum()
    assert hidden.numpy().tolist() == [1, 4] and float(loss) == 18
    found = graph.backward(loss, wrt={"w": w, "hidden": hidden, "unused": unused})
    assert {name: x.numpy().tolist() for name, x in found.items()} == {
        "w": [6, 12],
        "hidden": [3, 3],
        "unused": [0, 0, 0],
    }
    assert graph.backward(found["w"].sum(), w).numpy().tolist() == [6, 6]


def test_a_gradient_through_lost_history_is_refused():
    x = tensor.from_numpy([1.0])
    back = (x * 2).to("cuda:sm_90", emulate=True).to("cpu")
    with pytest.raises(TesseraError, match="another device"):
        graph.backward((back + x).sum(), x)


def test_narrow_casts_pass_gradients():
    x = tensor.from_numpy([1.1, 2.2])
    rounded = x.astype("fp8_e4m3").astype("bf16")
    assert graph.backward((rounded * rounded).sum(), x).numpy().tolist() == [2.25, 4.5]


def test_a_derivative_in_space_follows_its_points():
    xs = np.linspace(0, 1, 4, dtype=np.float32)
    x, u = tensor.coordinate(xs, "x"), tensor.zeros(4)
    found = [op.grad(f, "x") for f in (x[::-1] ** 2, u.assign(x**2), op.grad(x**3, "x"))]
    np.testing.assert_allclose(op.stack(found), [2 * xs[::-1], 2 * xs, 6 * xs], rtol=1e-6)
    op.grad(x - op.stop_gradient(x.mean()), "x")
    op.laplacian(u, spacing=0.5)
    for mixed in (x - x.mean(), op.softmax(x), x - x[0], op.cumsum(x)):
        with pytest.raises(TesseraError, match="several points"):
            op.grad(mixed, "x")
    with pytest.raises(TesseraError, match="has no spacing"):
        op.grad(x**2, "x", spacing=0.5)


@pytest.mark.extended
def test_derivatives_by_coordinates_are_exact():
    xs, ys = np.linspace(0, 1, 5)[:, None], np.linspace(1, 2, 4)[None]
    for a, b in ((xs, ys), np.broadcast_arrays(xs, ys)):
        x, y, t = (
            tensor.coordinate(a, "x"),
            tensor.coordinate(b, "y"),
            tensor.coordinate(np.float64(1), "t"),
        )
        u = op.sin(x) * y**3 * t**2
        found = op.stack([op.grad(u, axis="x"), op.grad(u, y), op.laplacian(u)]).numpy()
        expected = np.cos(a) * b**3, 3 * np.sin(a) * b**2, np.sin(a) * (6 * b - b**3)
        np.testing.assert_allclose(found, expected, atol=1e-12)


def _arena(function, *shapes):
    program = tessera.import_model(graph.module(function), tuple(map(tensor.zeros, shapes)))
    return int(str(program.lower("schedule")).partition("arena: ")[2].split()[0].replace(",", ""))


def test_a_checkpoint_saves_memory():
    def arena(wrap):
        def gradient(x, w):
            block = wrap(lambda x: op.tanh(op.tanh(op.tanh(x @ w) @ w.T) @ w) @ w.T)
            for _ in range(6):
                x = block(x)
            return graph.backward(x.sum(), w)

        return _arena(gradient, (2048, 16), (16, 256))

    assert arena(graph.checkpoint) < arena(lambda block: block) / 2


def test_attention_and_its_gradient_take_linear_memory():
    def gradient(q, k):
        return graph.backward((op.flash_attention(q, k, k) * q).sum(), [q, k])

    block_of_scores = 512 * 8192 * 4  # the full scores would be 16 such blocks
    assert _arena(gradient, (8192, 32), (8192, 32)) < 5 * block_of_scores
    assert _arena(lambda q: op.flash_attention(q, q, q) + 1, (8192, 64)) < 8192 * 64 * 4 * 3


def test_attention_gradients_join_their_blocks():
    q, k, bias = (
        tensor.from_numpy(normal(*s, dtype=np.float64)) for s in ((600, 4), (30, 4), (600, 30))
    )
    plain = op.softmax(op.where(np.tri(600, 30, dtype=bool), q @ k.T / 2 + bias, -np.inf)) @ k
    both = (op.flash_attention(q, k, k, bias, causal=True), plain)
    ours, theirs = graph.module(
        lambda: [graph.backward((y * y).sum(), [q, k, bias]) for y in both]
    )()
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), atol=1e-10)
