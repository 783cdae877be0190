"""Integer division, powers and greatest common divisors, on values in registers."""

from tvm import tirx

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.emitter import Emitter
from tessera_tvm.schedules.common.vector import Vector


def is_signed(x: Vector) -> bool:
    return not vec.element(x).startswith("u")


def negative(x: Vector) -> Vector:
    return vec.subtract(vec.like(0, x), x)


def absolute(x: Vector) -> Vector:
    return vec.select(x < vec.like(0, x), negative(x), x)


def _as_floats(a: Vector, b: Vector, dtype: str) -> Vector:
    """Divides in a float dtype. The truncated quotient is exact if that holds both operands."""
    return vec.cast(tirx.Div(vec.cast(a, dtype), vec.cast(b, dtype)), vec.element(a))


def _quotient(e: Emitter, a: Vector, b: Vector) -> Vector:
    """Divides through floats where that is exact, since CPUs divide integers one at a time."""
    dtype = vec.element(a)
    size = numpy_dtype(dtype).itemsize
    if size < 8:
        return e.keep(_as_floats(a, b, "float64" if size == 4 else "float32"))
    quotient = e.register(a, "quotient")
    sizes = vec.reinterpret(absolute(a) | absolute(b) if is_signed(a) else a | b, "uint64")
    with e.when(e.any_lane(sizes >= vec.like(2**31, sizes))):
        quotient.set(tirx.Div(a, b))
    with e.otherwise():
        narrow = _as_floats(vec.cast(a, "int32"), vec.cast(b, "int32"), "float64")
        quotient.set(vec.cast(narrow, dtype))
    return quotient.get()


def divide(e: Emitter, a: Vector, b: Vector, *, by_constant: bool = False) -> tuple[Vector, Vector]:
    """Returns the truncated quotient and the remainder, without dividing by 0 or -1, which trap.

    LLVM turns a division by a constant into a multiplication, so that stays one of integers.
    """
    flips = vec.equal(b, -1) if is_signed(b) else vec.equal(b, 0)
    safe = e.keep(vec.select(vec.either(vec.equal(b, 0), flips), 1, b))
    is_direct = by_constant or e.simt or ix.lane_count(a) == 1
    quotient = e.keep(tirx.Div(a, safe)) if is_direct else _quotient(e, a, safe)
    remainder = e.keep(tirx.Sub(a, tirx.Mul(quotient, safe)))
    return e.keep(vec.select(flips, negative(a), quotient)), remainder


def power(e: Emitter, base: Vector, exponent: Vector) -> Vector:
    """Squares and multiplies. A negative exponent gives 0, unless the base is 1 or -1."""
    zero, one = vec.like(0, base), vec.like(1, base)
    result, square = e.register(one), e.register(base)
    bits = e.register(vec.select(exponent < zero, exponent & one, exponent))
    with e.loop_while(e.any_lane(bits.get() > zero)):
        product = vec.multiply(result.get(), square.get())
        result.set(vec.select(vec.equal(bits.get() & one, 0), result.get(), product))
        square.set(vec.multiply(square.get(), square.get()))
        bits.set(bits.get() >> one)
    is_fraction = vec.both(exponent < zero, tirx.Not(vec.equal(absolute(base), 1)))
    return vec.select(is_fraction, 0, result.get())


def gcd(e: Emitter, a: Vector, b: Vector) -> Vector:
    """Runs Euclid's algorithm until every lane is done."""
    larger, smaller = e.register(a), e.register(b)
    with e.loop_while(e.any_lane(tirx.Not(vec.equal(smaller.get(), 0)))):
        divisor = e.keep(smaller.get())
        smaller.set(divide(e, larger.get(), divisor)[1])
        larger.set(vec.select(vec.equal(divisor, 0), larger.get(), divisor))
    return absolute(larger.get())
