import math

import ml_dtypes
import numpy as np
import pytest
import torch
from tvm.relax import const
from tvm.relax import op as R
from tvm.relax.transform import LegalizeOps

import tessera_tvm as tessera
from tests.relax_kit import module_of, noise, run

FLOATS = [0.0, -0.0, 0.5, 1.5, 2.5, -2.5, 3.0, -7.25, 1e6, 6.2831853, math.inf, -math.inf, math.nan]

BINARY = {
    R.add: torch.add,
    R.subtract: torch.sub,
    R.multiply: torch.mul,
    R.maximum: torch.maximum,
    R.minimum: torch.minimum,
    R.floor_divide: torch.floor_divide,
    R.floor_mod: torch.remainder,
    R.mod: torch.fmod,
    R.not_equal: torch.ne,
    R.greater_equal: torch.ge,
}


def check_pairs(table, left, right, **tolerance):
    a, b = (x.ravel() for x in np.meshgrid(left, right))
    results = run(lambda a, b: tuple(op(a, b) for op in table), a, b)
    for result, reference in zip(results, table.values(), strict=True):
        expected = reference(torch.tensor(a), torch.tensor(b))
        torch.testing.assert_close(torch.tensor(result), expected, equal_nan=True, **tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float_pairs(dtype):
    values = np.array(FLOATS, dtype)
    check_pairs(BINARY | {R.divide: torch.div, R.power: torch.pow}, values, values)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_integer_pairs_wrap_and_round_like_torch(dtype):
    limits = np.iinfo(dtype)
    left = np.array([0, 1, 7, -1, -7, 100, limits.max, limits.min + 1]).astype(dtype)
    table = BINARY | {
        R.divide: lambda a, b: torch.div(a, b, rounding_mode="trunc"),
        R.power: torch.pow,
        lambda a, _: R.negative(a): lambda a, _: -a,
        lambda a, _: R.abs(a): lambda a, _: a.abs(),
        lambda a, _: const(0, dtype) - a: lambda a, _: 0 - a,
        R.left_shift: torch.bitwise_left_shift,
        R.right_shift: torch.bitwise_right_shift,
    }
    check_pairs(table, left, np.array([1, 2, 3, -1, -3, 70]).astype(dtype))


def test_the_quotient_that_overflows_does_not_trap():
    lowest = np.full(9, np.iinfo("int64").min)
    quotient, remainder = run(lambda a, b: (R.divide(a, b), R.mod(a, b)), lowest, np.full(9, -1))
    np.testing.assert_array_equal(quotient, lowest)
    np.testing.assert_array_equal(remainder, 0)


@np.errstate(all="ignore")
def test_nan_survives_what_a_simplifier_would_remove():
    x = np.float32(FLOATS)

    def expressions(x):
        return x * const(0.0), x - x, R.not_equal(x, x), R.nn.relu(x), R.round(x)

    expected = x * 0, x - x, x != x, np.maximum(x, 0), np.rint(x)
    for result, reference in zip(run(expressions, x), expected, strict=True):
        np.testing.assert_array_equal(result, reference)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@np.errstate(all="ignore")
def test_half_floats_round_after_each_operator(dtype):
    x = np.concatenate([noise(1000) * 100, np.float32(FLOATS)])
    name, half = np.dtype(dtype).name, x.astype(dtype)

    def chain(x):
        half = R.astype(x, name)
        return half * half + half

    np.testing.assert_array_equal(run(chain, x).astype("f4"), (half * half + half).astype("f4"))


def test_movement_fuses_with_arithmetic(target):
    x, y, indices = noise(3, 5, 37), noise(5, 1), np.array([[36, 0], [2, 2]])

    def moves(x, y, indices):
        return (
            R.reshape(R.permute_dims(x + y, (2, 0, 1)), (37, 15)) * const(2.0),
            R.concat([R.flip(x, 2), R.strided_slice(x, [2], [1], [30], [3])], 2),
            R.nn.pad(R.take(x, indices, 2), [0, 0, 1, 2, 0, 0, 3, 0], pad_value=7.0),
        )

    expected = (
        (x + y).transpose(2, 0, 1).reshape(37, 15) * 2,
        np.concatenate([x[..., ::-1], x[..., 1:30:3]], 2),
        np.pad(x[..., indices], [(0, 0), (1, 2), (0, 0), (3, 0)], constant_values=7),
    )
    for result, reference in zip(run(moves, x, y, indices, target=target), expected, strict=True):
        np.testing.assert_array_equal(result, reference)


def test_an_operator_without_a_family_runs_in_parallel():
    x = noise(300, 200)
    np.testing.assert_array_equal(run(lambda x: R.tile(R.tril(x), 2), x), np.tile(np.tril(x), 2))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.bool_])
def test_an_operator_without_a_family_takes_any_dtype(dtype):
    x = noise(9, 20).round().astype(dtype)
    np.testing.assert_array_equal(run(R.tril, x).astype("f4"), np.tril(x).astype("f4"))


def test_a_users_own_bfloat16_kernel():
    x = noise(9, 20).astype(ml_dtypes.bfloat16)
    module = LegalizeOps()(module_of(lambda x: x * x, x))
    np.testing.assert_array_equal(tessera.compile(module)(x).astype("f4"), (x * x).astype("f4"))


def test_padding_an_empty_tensor_reads_nothing(monkeypatch):
    def padded(x):
        return R.nn.pad(R.flatten(R.permute_dims(x)), [1, 2], pad_value=7.0)

    monkeypatch.setenv("TESSERA_KERNEL_ASSERT", "1")
    model = tessera.compile(module_of(padded, (("n", 3), "float32")))
    for x in (noise(0, 3), noise(11, 3)):
        np.testing.assert_array_equal(model(x), np.pad(x.T.ravel(), (1, 2), constant_values=7))


def test_a_size_that_would_overflow_is_out_of_memory():
    def huge(k):
        return torch.ones(k.item(), k.item()).cumsum(0).sum()

    model = tessera.compile(huge, (torch.tensor(3),))
    with pytest.raises(tessera.errors.RuntimeError, match=r"E_OOM.*free"):
        model(torch.tensor(2**31))
    assert model(torch.tensor(3)) == 18


@pytest.mark.parametrize("shape", [(64, 48), (3, 37, 101), (2, 16, 17)])
def test_transposition_with_whole_and_partial_tiles(shape):
    x = torch.randn(shape)
    model = tessera.compile(lambda x: x.mT.contiguous() + 1, (x,))
    torch.testing.assert_close(model(x), x.mT + 1, rtol=0, atol=0)
