"""Arithmetic, comparisons and logic, with PyTorch's type promotion."""

from collections.abc import Callable
from functools import partial

from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes, special
from tessera_tvm.frontends.ops.promotion import Operand
from tessera_tvm.frontends.ops.special import bit_shift, libm
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch.internals import OpOverload, schema_of
from tessera_tvm.frontends.torch.operators import aten, prims
from tessera_tvm.frontends.torch.table import Call, converts, overloads
from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import dtype, rank
from tessera_tvm.ir.types import Value, highest, is_float, lowest, working_dtype

Operator = Callable[..., Value]


def operands(call: Call, *values: Operand, common: str = "") -> list[Value]:
    """Casts operands to the dtype that PyTorch computes in. Scalars are not rounded to 16 bits."""
    common = common or call.dtype
    rounded = (P.cast(x, common) if P.is_tensor(x) and rank(x) else x for x in values)
    return [shapes.align(P.cast(x, working_dtype(common)), call.shape) for x in rounded]


def named(names: str) -> list[OpOverload]:
    """Returns the overloads that return a tensor, of the ATen and prims operators in `names`."""
    packets = [getattr(space, name, None) for name in names.split() for space in (aten, prims)]
    found = [op for packet in packets if packet for op in overloads(packet)]
    return [op for op in found if [str(r.type) for r in schema_of(op).returns] == ["Tensor"]]


def _unary(names: str, function: Operator) -> None:
    @converts(*named(names))
    def convert(x: Operand, *, call: Call) -> Value:
        return P.cast(function(*operands(call, x)), call.dtype)


def _binary(names: str, function: Operator) -> None:
    @converts(*named(names))
    def convert(a: Operand, b: Operand, *, call: Call) -> Value:
        return P.cast(function(*operands(call, a, b)), call.dtype)


def _comparison(names: str, function: Operator) -> None:
    @converts(*named(names))
    def convert(a: Operand, b: Operand, *, call: Call) -> Value:
        return function(*(shapes.align(P.cast(x, call.promoted), call.shape) for x in (a, b)))


def _predicate(name: str, on_integers: bool) -> None:
    @converts(*named(name))
    def convert(x: Value, *, call: Call) -> Value:
        if is_float(dtype(x)):
            return getattr(R, name)(P.widen(x))
        return shapes.full(call.shape, on_integers, "bool")


def _if_float(function: Operator) -> Operator:
    return lambda x: function(x) if is_float(dtype(x)) else x


def _logical(on_bools: Operator, on_integers: Operator) -> Operator:
    return lambda *xs: (on_bools if dtype(xs[0]) == "bool" else on_integers)(*xs)


for _name in ["exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "sigmoid"]:
    _unary(_name, getattr(R, _name))
for _name in ["tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"]:
    _unary(_name, partial(libm, _name))
for _name in ["expm1", "exp2", "log1p", "log2", "log10", "erfc", "erfinv", "lgamma", "digamma"]:
    _unary(_name, partial(libm, _name))
for _name in ["j0", "j1", "y0", "y1"]:
    _unary(f"special_bessel_{_name}", partial(libm, _name))
for _name in ["erfcx", "ndtri", "log_ndtr", "i0e", "i1e"]:
    _unary(f"special_{_name}", partial(libm, _name))
for _name in ["k0", "k1"]:
    _unary(f"special_modified_bessel_{_name}", partial(libm, _name))
    _unary(f"special_scaled_modified_bessel_{_name}", partial(libm, f"{_name}e"))
_unary("i0 special_modified_bessel_i0", partial(libm, "i0"))
_unary("special_i1 special_modified_bessel_i1", partial(libm, "i1"))
for _name in ["floor", "ceil", "trunc", "round"]:
    _unary(_name, _if_float(getattr(R, _name)))
for _name in ["atan2", "hypot", "copysign"]:
    _binary(_name, partial(libm, _name))
for _name in ["and", "or", "xor"]:
    _bitwise = _logical(getattr(R, f"logical_{_name}"), getattr(R, f"bitwise_{_name}"))
    _binary(f"bitwise_{_name} __{_name}__ logical_{_name}", _bitwise)
for _name in ["eq", "ne", "lt", "le", "gt", "ge"]:
    _comparison(_name, getattr(P, _name))
_unary("abs", special.absolute)
_unary("neg _neg_view", special.negate)
_unary("sign sgn", lambda x: x if dtype(x) == "bool" else special.sign(x))
_unary("reciprocal", lambda x: P.div(1, x))
_unary("square", lambda x: P.mul(x, x))
_unary("bitwise_not logical_not", _logical(R.logical_not, R.bitwise_not))
_binary("mul", P.mul)
_binary("true_divide", P.div)
_binary("floor_divide", P.floor_div)
_binary("remainder", P.floor_mod)
_binary("fmod", R.mod)
_binary("gcd", lambda a, b: ops.GCD(*shapes.broadcast(a, b)))
_binary("maximum", P.maximum)
_binary("minimum", P.minimum)
_binary("fmax", lambda a, b: P.where(R.logical_or(P.gt(a, b), P.ne(b, b)), a, b))
_binary("fmin", lambda a, b: P.where(R.logical_or(P.lt(a, b), P.ne(b, b)), a, b))
_binary("bitwise_left_shift __lshift__ shift_left", partial(bit_shift, left=True))
_binary("bitwise_right_shift __rshift__ shift_right_arithmetic", partial(bit_shift, left=False))
_predicate("isnan", False)
_predicate("isinf", False)
_predicate("isfinite", True)


def _with_alpha(op: Operator, a: Operand, b: Operand, *, alpha: Operand = 1, call: Call) -> Value:
    """Computes `op(a, alpha * b)`."""
    a, b = operands(call, a, b)
    if not (isinstance(alpha, int | float) and alpha == 1):
        b = P.mul(b, P.cast(alpha, dtype(b)))
    return P.cast(op(a, b), call.dtype)


converts(*named("add"))(partial(_with_alpha, P.add))
converts(*named("sub"))(partial(_with_alpha, P.sub))


@converts(*named("rsub"))
def rsub(a: Operand, b: Operand, *, alpha: Operand = 1, call: Call) -> Value:
    return _with_alpha(P.sub, b, a, alpha=alpha, call=call)


@converts(*named("div"))
def div(a: Operand, b: Operand, *, rounding_mode: str | None = None, call: Call) -> Value:
    quotient = (P.floor_div if rounding_mode == "floor" else P.div)(*operands(call, a, b))
    quotient = P.cast(quotient, call.dtype)
    return _if_float(R.trunc)(quotient) if rounding_mode == "trunc" else quotient


_POWERS: dict[float, Operator] = {
    **special.SMALL_POWERS,
    0.5: R.sqrt,
    -0.5: R.rsqrt,
    -1: lambda x: P.div(1, x),
    -2: lambda x: P.div(1, P.mul(x, x)),
}


@converts(*named("pow"))
def power(base: Operand, exponent: Operand, *, call: Call) -> Value:
    a, b = operands(call, base, exponent)
    if call.dtype == "bool":
        return R.logical_or(a, R.logical_not(b))
    simple = isinstance(exponent, int | float) and is_float(call.dtype) and exponent in _POWERS
    return P.cast(_POWERS[exponent](a) if simple else P.power(a, b), call.dtype)


@converts(aten.logaddexp)
def logaddexp(a: Value, b: Value, *, call: Call) -> Value:
    a, b = operands(call, a, b)
    gap = P.where(P.eq(a, b), 0, R.abs(P.sub(a, b)))  # equal infinities have no gap either
    return P.cast(P.add(P.maximum(a, b), special.softplus(R.negative(gap))), call.dtype)


@converts(aten.round.decimals)
def round_decimals(x: Value, *, decimals: int, call: Call) -> Value:
    scale, unscale = (P.mul, P.div) if decimals >= 0 else (P.div, P.mul)
    factor = 10.0 ** abs(decimals)
    return P.cast(unscale(R.round(scale(P.widen(x), factor)), factor), call.dtype)


@converts(*named("nextafter"))
def next_after(a: Value, b: Value, *, call: Call) -> Value:
    if call.dtype != working_dtype(call.dtype):
        raise Unsupported(f"for {call.dtype}")
    return libm("nextafter", *operands(call, a, b))


@converts(*named("signbit"))
def signbit(x: Value) -> Value:
    if not is_float(dtype(x)):
        return P.lt(x, 0)
    return P.lt(libm("copysign", *P.alike(1, P.widen(x))), 0)


@converts(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)
@converts(prims.where)
def where(condition: Value, a: Operand, b: Operand, *, call: Call) -> Value:
    values = (P.cast(condition, "bool"), P.cast(a, call.dtype), P.cast(b, call.dtype))
    return R.where(*(shapes.align(x, call.shape) for x in values))


@converts(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(x: Value, mask: Value, value: Operand, *, call: Call) -> Value:
    return where(mask, value, x, call=call)


@converts(aten.clamp, aten.clip, aten.clamp_min, aten.hardtanh)
def clamp(
    x: Value, low: Operand | None = None, high: Operand | None = None, *, call: Call
) -> Value:
    def bound(value: Operand | None) -> Value | None:
        if isinstance(value, int) and not is_float(call.dtype):  # so that the cast cannot wrap
            value = min(max(value, lowest(call.dtype)), highest(call.dtype))
        return None if value is None else operands(call, value)[0]

    return P.cast(P.clamp(operands(call, x)[0], bound(low), bound(high)), call.dtype)


@converts(aten.clamp_max)
def clamp_max(x: Value, high: Operand, *, call: Call) -> Value:
    return clamp(x, None, high, call=call)
