"""Matmuls whose operands are both known only at run time, and skinny ones."""

import dataclasses
import re

import numpy as np
import pytest
import torch
from tvm.relax import op as R

import tessera_tvm as tessera
from tests.family_kit import assert_plans_match_reference
from tests.relax_kit import module_of, noise

# (M, N, K), whether each operand is stored transposed, and the family that should compute it.
CASES = [
    ((37, 43, 29), "nn", "matmul"),
    ((37, 43, 29), "tt", "matmul"),
    ((13, 21, 2100), "tn", "matmul"),  # K is split, and the last split is shorter
    ((3, 75, 133), "nn", "skinny_matmul"),
    ((7, 23, 131), "tt", "skinny_matmul"),
    ((45, 1, 70), "nn", "skinny_matmul"),
    ((45, 2, 70), "tn", "skinny_matmul"),
]


def operands(sizes, order, dtype="float32"):
    m, n, k = sizes
    shapes = zip(((m, k), (k, n)), order, strict=True)
    return [noise(*(x[::-1] if kind == "t" else x), dtype=dtype) for x, kind in shapes]


def product(order, a, b, transpose=R.permute_dims, multiply=R.matmul):
    pairs = zip((a, b), order, strict=True)
    return multiply(*(transpose(x) if kind == "t" else x for x, kind in pairs))


def check(result, order, a, b, tolerance=1e-5):
    expected = product(order, a.astype("f8"), b.astype("f8"), np.transpose, np.matmul)
    np.testing.assert_allclose(result, expected, atol=tolerance * np.abs(expected).max(initial=1))


def compile_products(orders, specs, **options):
    def products(*xs):
        return tuple(map(product, orders, xs[::2], xs[1::2]))

    return tessera.compile(module_of(products, *specs), **options)


def families(model):
    return re.findall(r"# plan: (\w*matmul)", str(model.inspect("schedule")))


def test_operands_in_any_order(target):
    inputs = [x for sizes, order, _ in CASES for x in operands(sizes, order)]
    orders = [order for _, order, _ in CASES]
    model = compile_products(orders, inputs, target=dataclasses.replace(target, l2_bytes=32 << 10))
    assert families(model) == [family for *_, family in CASES]
    assert "pack(" not in model.inspect("schedule")
    for case in zip(model(*inputs), orders, inputs[::2], inputs[1::2], strict=True):
        check(*case)


@pytest.mark.extended
def test_symbolic_sizes():
    shapes = [
        ("k", "m"),
        ("n", "k"),
        (2, "k"),
        ("k", "n"),
        ("k", 9),
        ("k", 20),
        ("m", "k"),
        ("n", "k"),
    ]
    orders = ["tt", "nn", "tn", "nt"]
    model = compile_products(orders, [(shape, "float32") for shape in shapes], threads=2)
    for m, n, k in [(1, 1, 1), (5, 70, 0), (0, 3, 4), (50, 35, 300), (1, 37, 5001)]:
        sizes = {"m": m, "n": n, "k": k}
        inputs = [noise(*(sizes.get(size, size) for size in shape)) for shape in shapes]
        for case in zip(model(*inputs), orders, inputs[::2], inputs[1::2], strict=True):
            check(*case)


def test_views_are_read_in_place():
    def views(x, y):
        q, k, _ = x.unflatten(2, (3, 4, 10)).unbind(2)
        return q.transpose(1, 2) @ k.permute(0, 2, 3, 1), x[:, 1::2, 5:] @ y.expand(2, -1, -1)[
            :, 1:
        ]

    inputs = torch.randn(2, 19, 120), torch.randn(1, 116, 33)
    model = tessera.compile(views, inputs)
    assert str(model.inspect("schedule")).count("# plan:") == 2
    torch.testing.assert_close(model(*inputs), views(*inputs), atol=1e-4, rtol=1e-5)


def test_an_operand_may_be_one_number_broadcast():
    def sums(x):
        return torch.ones(1, 40) @ x, x @ torch.full((33, 1), 2.0)

    x = torch.randn(40, 33)
    torch.testing.assert_close(tessera.compile(sums, (x,))(x), sums(x), atol=1e-4, rtol=1e-5)


def test_other_dtypes_and_special_values():
    def products(*xs):
        return tuple(x @ x.T for x in xs), tuple(x[:2] @ x.T for x in xs), xs[0][:, :1] @ xs[0][:1]

    x, whole = torch.randn(19, 40), torch.randint(-(2**31), 2**31, (19, 40))
    x[0, 3], x[5, 39], x[18, 0], x[7, 0] = torch.inf, torch.nan, -torch.inf, -0.0
    inputs = x, x.double(), x.half(), whole.int(), whole << 9
    model = tessera.compile(products, inputs)
    assert len(families(model)) == 10
    torch.testing.assert_close(model(*inputs), products(*inputs), equal_nan=True)


def test_a_deep_k_is_split_whatever_the_threads():
    inputs = [*operands((24, 40, 9000), "tn"), *operands((1, 64, 3000), "nn")]
    models = [compile_products(["tn", "nn"], inputs, threads=n) for n in (1, 32)]
    assert str(models[0].inspect("schedule")).count("sum(") >= 2
    for one, many in zip(*(model(*inputs) for model in models), strict=True):
        np.testing.assert_array_equal(one, many)


@pytest.mark.slow
@pytest.mark.parametrize(("sizes", "order", "family"), [CASES[1], CASES[3], CASES[4]])
def test_other_plans(sizes, order, family):
    inputs = operands(sizes, order)
    module = module_of(lambda a, b: product(order, a, b), *inputs)
    assert_plans_match_reference(family, module, *inputs, tolerance=1e-4)
