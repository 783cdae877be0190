"""Random operators. They follow PyTorch's distributions, but do not draw the same numbers."""

from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import random, shapes, sorting
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch.operators import aten, prims
from tessera_tvm.frontends.torch.table import Call, converts
from tessera_tvm.ir.builder import dtype, shape
from tessera_tvm.ir.types import Dim, Value, highest, is_float, is_one


@converts(aten.rand, aten.rand_like)
def rand(_shape: object, *, call: Call) -> Value:
    return random.uniform(call.random_key(), call.shape, call.dtype)


@converts(aten.randn, aten.randn_like)
def randn(_shape: object, *, call: Call) -> Value:
    return random.normal(call.random_key(), call.shape, call.dtype)


@converts(aten.uniform)
def uniform(x: Value, low: float, high: float, *, call: Call) -> Value:
    return P.add(P.mul(rand(x, call=call), high - low), low)


@converts(aten.normal, aten.normal_functional, prims.normal)
def normal(*_shape: object, mean: P.Operand, std: P.Operand, call: Call) -> Value:
    return P.add(P.mul(randn(None, call=call), std), mean)


@converts(aten.exponential)
def exponential(_like: Value, rate: float, *, call: Call) -> Value:
    draws = random.uniform(call.random_key(), call.shape, "float64")
    return P.cast(P.div(R.log(P.sub(1, draws)), -rate), call.dtype)


@converts(aten.randint, aten.randint_like)
def randint(*_shape: object, low: Dim = 0, high: Dim, call: Call) -> Value:
    draws = random.bits(call.random_key(), call.shape)
    return P.cast(P.add(P.floor_mod(draws, P.sub(high, low)), low), call.dtype)


@converts(aten.random.default)
def any_integer(_like: Value, *, call: Call) -> Value:
    """Draws from 0 up to the largest integer below which the dtype represents every integer."""
    if is_float(call.dtype):
        return randint(high=2 ** random.SIGNIFICANT_BITS[call.dtype] + 1, call=call)
    count = min(int(highest(call.dtype)).bit_length(), 63)
    return P.cast(random.bits(call.random_key(), call.shape, count), call.dtype)


@converts(aten.random.to)
def integer_below(_like: Value, high: int, *, call: Call) -> Value:
    return randint(high=high, call=call)


@converts(aten.randperm)
def randperm(count: Dim, *, call: Call) -> Value:
    return P.cast(sorting.argsort(random.bits(call.random_key(), [count]), 0), call.dtype)


def _with_chance(chance: P.Operand, call: Call) -> Value:
    return P.lt(random.uniform(call.random_key(), call.shape, "float32"), chance)


@converts(aten.bernoulli)
def bernoulli(x: Value, chance: P.Operand | None = None, *, call: Call) -> Value:
    return P.cast(_with_chance(x if chance is None else chance, call), call.dtype)


@converts(aten.multinomial)
def multinomial(weights: Value, count: Dim, replacement: bool, *, call: Call) -> Value:
    weights = P.cast(weights, "float64")
    if replacement or is_one(count):
        return random.categorical(call.random_key(), call.shape, weights)
    # Each class waits an exponential time with its weight as the rate, and the first ones win.
    waits = R.negative(R.log(random.uniform(call.random_key(), shape(weights), "float64")))
    return sorting.top_k(P.div(weights, waits), count, -1)[1]


@converts(aten.native_dropout)
def native_dropout(x: Value, rate: float, train: bool | None, *, call: Call) -> tuple[Value, Value]:
    if train is False or rate == 0:
        return x, shapes.full(call.shape, True, "bool")
    kept = _with_chance(1 - rate, call)
    return P.mul(P.mul(x, P.cast(kept, dtype(x))), 0 if rate == 1 else 1 / (1 - rate)), kept


@converts(aten.dropout)
def dropout(x: Value, rate: float, train: bool, *, call: Call) -> Value:
    return native_dropout(x, rate, train, call=call)[0] if train and rate else x


@converts(aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
def inactive_dropout(x: Value, rate: float, train: bool) -> Value:
    if train and rate:
        raise Unsupported("in training mode")
    return x


@converts(aten.rrelu)
def rrelu(x: Value, lower: float, upper: float, training: bool, *, call: Call) -> Value:
    slope = uniform(x, lower, upper, call=call) if training else (lower + upper) / 2
    return P.where(P.gt(x, 0), x, P.mul(x, slope))
