"""Holds each math function to its bound in the manual, and to C's special values."""

import dataclasses
import re

import mpmath as mp
import numpy as np
import pytest
import torch
from tvm.relax import const
from tvm.relax import op as R

import tessera_tvm as tessera
from tessera_tvm import numerics
from tessera_tvm.ir.ops import libm
from tests.relax_kit import module_of, noise, run
from tests.schedules.math_references import BINARY, ELEMENTARY, SPECIAL, documented_bounds
from tests.schedules.qemu_kit import run_on_arm
from tests.system_tools import require

NAMES = [*ELEMENTARY, *BINARY, *SPECIAL]
WITH_ROOTS = {"j0", "j1", "y0", "y1", "digamma"}
EDGE_COUNT = 16


def edges(dtype):
    limits = np.finfo(dtype)
    sizes = np.array([0, limits.smallest_subnormal, 0.5, 1, 2, 3, limits.max, np.inf], dtype)
    return np.concatenate([sizes, -sizes[:5], -sizes[6:], [np.nan]]).astype(dtype)


@np.errstate(all="ignore")
def operands(dtype, count):
    """Returns every pair of edge values, and then `count` points from each of several ranges.

    The second operand is the first one shuffled. The third gives powers of every magnitude.
    """
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    overflow = np.log(limits.max)

    def signed(low, high):
        return random.uniform(low, high, count) * random.choice([-1, 1], count)

    ranges = [
        np.frombuffer(random.bytes(count * limits.bits // 8), dtype),
        signed(0, 1),
        signed(0, 10),
        signed(0, overflow),
        signed(overflow - 2, overflow + 2),
        signed(overflow, overflow + limits.nmant),
        signed(1, 2) * 2 ** signed(0, 31),
        1 + signed(1, 2) * 2 ** -random.uniform(0, limits.nmant, count),
        np.round(2 ** random.uniform(0, 28, count)) * (np.pi / 2),
    ]
    x = np.stack(ranges, 1).ravel().astype(dtype)
    y = random.uniform(-1.2, 1.05, len(x)) * overflow / np.log(np.abs(x))
    y[::4] = np.round(y[::4])
    first, second = (grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype)))
    parts = (first, x), (second, random.permutation(x)), (second, y)
    return [np.concatenate(part).astype(dtype) for part in parts]


def arguments(name, x, y, exponent):
    return (x, exponent if name == "pow" else y) if name in BINARY else (x,)


def every_function(*inputs):
    return tuple(libm(name, *arguments(name, *inputs)) for name in NAMES)


def exact_values(name, inputs, samples):
    """Returns a function's values, and which of them are precise enough to measure errors by."""
    x = inputs[0]
    if name not in SPECIAL:
        wide = [x.dtype, "f8" if x.dtype == "f4" else np.longdouble][name != "nextafter"]
        return (ELEMENTARY | BINARY)[name](*(a.astype(wide) for a in inputs)), np.isfinite(x)
    quick, slow = SPECIAL[name]
    values = quick(x.astype("f8")).astype(np.longdouble)
    if x.dtype == "f4":
        return values, np.isfinite(x)
    is_chosen = np.isfinite(values) & (np.abs(x) < (12 if name[0] == "k" else 100))
    is_chosen &= (np.abs(x) > 1e-300) & (np.arange(len(x)) >= EDGE_COUNT**2)
    is_chosen &= np.cumsum(is_chosen) <= samples
    with mp.workdps(22):
        values[is_chosen] = [np.longdouble(str(slow(mp.mpf(point)))) for point in x[is_chosen]]
    return values, is_chosen


@np.errstate(all="ignore")
def assert_accurate(name, found, inputs, samples):
    x, limits = inputs[0], np.finfo(found.dtype)
    exact, is_precise = exact_values(name, inputs, samples)
    nearest = exact.astype(found.dtype)
    is_special = ~np.isfinite(nearest) | ~np.isfinite(found)
    np.testing.assert_array_equal(found[is_special], nearest[is_special], name)
    is_zero = (nearest == 0) & (found == 0) & (name not in WITH_ROOTS)
    np.testing.assert_array_equal(np.signbit(found[is_zero]), np.signbit(nearest[is_zero]), name)
    size = np.minimum(np.abs(nearest), np.nextafter(limits.max, 0))
    if name in WITH_ROOTS or name == "lgamma":
        size = np.where((x < 0) | (name != "lgamma"), np.maximum(size, 1), size)
    if name in ("silu", "mish"):  # these lose results that are close to underflow
        size = np.maximum(size, limits.smallest_normal / limits.eps * 2**10)
    errors = np.where(is_special, 0, np.abs(found - exact) / np.spacing(size))
    worst = np.argmax(np.where(is_precise, errors, 0))
    bound = documented_bounds(found.dtype.name)[name]
    assert errors[worst] <= bound, f"{name}{[a[worst] for a in inputs]}: {errors[worst]:.2f} ULP"
    errors[np.minimum(size, np.abs(x)) < limits.smallest_normal] = 0  # SciPy flushes these
    assert errors.max() * limits.eps < 1e-6, f"{name}({x[errors.argmax()]})"


def check(dtype, count=2048, samples=30, profile="fast", **options):
    inputs = operands(dtype, count)
    with numerics.profile(profile):
        results = run(every_function, *inputs, **options)
    for name, found in zip(NAMES, results, strict=True):
        is_reducible = ~(np.abs(inputs[0]) >= 2**29)
        periodic = profile == "strict" and re.fullmatch("sin|cos|tan|[jy][01]", name)
        kept = is_reducible if periodic else slice(None)
        assert_accurate(name, found[kept], [a[kept] for a in arguments(name, *inputs)], samples)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.extended)])
def test_bounds(dtype):
    check(dtype)


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param("float32", marks=pytest.mark.extended),
        pytest.param("float64", marks=pytest.mark.slow),
    ],
)
def test_bounds_under_strict_numerics(dtype):
    check(dtype, profile="strict")


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["cpu", "cpu:x86-64"], ids=["native", "without-fma"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_bounds_on_many_points(dtype, cpu):
    check(dtype, 1 << 15, 300, target=cpu)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_bounds_on_arm(dtype, tmp_path):
    inputs = operands(dtype, 512)
    module = module_of(every_function, *inputs)
    results, _ = run_on_arm(module, tuple(map(torch.tensor, inputs)), tmp_path, "aarch64")
    for name, found in zip(NAMES, results, strict=True):
        assert_accurate(name, found.numpy(), arguments(name, *inputs), 30)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_result_depends_on_neither_its_neighbours_nor_the_vector_width(dtype, target):
    inputs = [a[:-3] for a in operands(dtype, 64)]
    symbolic = tessera.compile(module_of(every_function, *[(("n",), dtype)] * 3), target=target)
    backwards = symbolic(*(a[::-1].copy() for a in inputs))
    for name, a, b in zip(NAMES, symbolic(*inputs), backwards, strict=True):
        np.testing.assert_array_equal(a, b[::-1], name)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_gpu_agrees_and_under_strict_numerics_gives_the_same_bits(dtype):
    require("c++")
    inputs = operands(dtype, 64)
    for profile, tolerance in (("strict", 0), ("fast", 200 * np.finfo(dtype).eps)):
        with numerics.profile(profile):
            cpu = run(every_function, *inputs)
            gpu = run(every_function, *inputs, target="cuda", emulate=True)
        for name, a, b in zip(NAMES, cpu, gpu, strict=True):
            np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_results_that_are_integers_are_exact(dtype):
    base, exponent = (grid.ravel() for grid in np.meshgrid(np.arange(-16, 16), np.arange(6)))
    tens = np.arange(11)

    def functions(base, exponent, powers):
        return libm("pow", base, exponent), libm("log10", powers)

    powers, logs = run(functions, *(a.astype(dtype) for a in (base, exponent, 10**tens)))
    np.testing.assert_array_equal(powers, base**exponent)
    np.testing.assert_array_equal(logs, tens)


def test_constant_powers():
    x, exponents = operands("float32", 64)[0], (0, 5, -4, 64, 65, 1.7)
    results = run(lambda x: tuple(R.power(x, const(n, "float32")) for n in exponents), x)
    for n, found in zip(exponents, results, strict=True):
        assert_accurate("pow", found, (x, np.full_like(x, n)), 0)


def test_interleaved_vectors_cover_rows_of_any_length(target, monkeypatch):
    monkeypatch.setenv("TESSERA_KERNEL_ASSERT", "1")
    module = module_of(lambda x, y: R.sin(x) + y, ((3, "n"), "float32"), ((3, 1), "float32"))
    one, several = (
        tessera.compile(module, target=dataclasses.replace(target, cores=n)) for n in (1, 3)
    )
    for n in (0, 1, 15, 64, 95, 8192 + 77):
        x, y = noise(3, n), noise(3, 1)
        np.testing.assert_allclose(one(x, y), np.sin(x) + y, atol=5e-7)
        np.testing.assert_array_equal(one(x, y), several(x, y))
