"""The tables of Fourier transforms: weights for a static length, and kernels for a symbolic one."""

import math
from dataclasses import replace

import numpy as np
import tvm_ffi
from tvm import ir
from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.ir.builder import constant, rank
from tessera_tvm.ir.evaluate import constant_value
from tessera_tvm.ir.types import Dim, Value, simplify
from tessera_tvm.passes.rewrite import rewriter
from tessera_tvm.schedules.families.fft import radices
from tessera_tvm.schedules.families.fft.operators import Layout, Problem, Tables, Transform


def roots_of_unity(exponents: Value, order: Dim, sign: int, of: str) -> Value:
    """Returns `exp(sign * 2 pi i * exponents / order)`, with its two parts along a new first axis.

    The exponents lie in `range(order)`. Angles are reduced exactly, so zeros are exact too.
    """
    is_imag = P.cast(shapes.iota(2, rank(exponents)), "float64")
    quarter = P.cast(order, "float64")  # a quarter turn, in quarters of an exponent
    angles = P.sub(P.mul(P.cast(exponents, "float64"), 4), P.mul(P.add(is_imag, 2), quarter))
    folded = P.sub(quarter, R.abs(P.sub(R.abs(angles), P.mul(quarter, 2))))
    sines = R.sin(P.mul(P.div(folded, quarter), math.pi / 2))
    roots = P.cast(P.mul(sines, P.add(P.mul(is_imag, sign - 1), 1)), of)
    notes = rewriter().notes
    if roots not in notes:  # so that equal tables are one weight
        known = constant_value(roots)
        notes[roots] = roots if known is None else constant(known, "roots")
    return notes[roots]


def _as_complex(table: Value) -> np.ndarray:
    parts = constant_value(table)
    assert parts is not None
    return parts[0] + 1j * parts[1]


def root_array(exponents: np.ndarray, order: int, sign: int) -> np.ndarray:
    """Returns `roots_of_unity` as a complex128 array, for any exponents."""
    return _as_complex(roots_of_unity(constant(exponents % order), order, sign, "float64"))


def _chirp(points: Dim, padded: Dim, of: str) -> tuple[Value, Value]:
    """Returns Bluestein's chirp, wrapped around at `padded`, and the taps to convolve with."""
    steps = shapes.iota(padded)
    distances = P.minimum(steps, P.sub(padded, steps))
    chirp = roots_of_unity(P.floor_mod(P.mul(distances, distances), 2 * points), 2 * points, -1, of)
    conjugate = P.mul(chirp, constant(np.array([[1], [-1]], of)))
    return chirp, P.where(P.lt(distances, points), conjugate, 0)


def static_chirp(points: int, padded: int, of: str) -> tuple[Value, Value]:
    """Returns the `chirp` and the `response` of `Tables`."""
    chirp, taps = (_as_complex(x) for x in _chirp(points, padded, "float64"))
    tables = chirp, np.fft.fft(taps, norm="forward")
    first, second = (constant(np.array([x.real, x.imag], of), "chirp") for x in tables)
    return first, second


def _symbolic_tables(points: Dim, of: str) -> Tables:
    notes, key = rewriter().notes, tvm_ffi.StructuralKey(points)
    if key not in notes:  # transforms of one length share their symbols, and so their tables
        notes[key] = ir.Tuple(list(radices.factorize_at_run_time(points)))
    found: Value = notes[key]
    padded, is_padded, factors, order = found.fields
    tables = Tables(roots_of_unity(shapes.iota(padded), padded, -1, of), order, radices=factors)
    chirp, taps = _chirp(points, is_padded * padded, of)
    parts = [shapes.reshape(x, (is_padded, 1, padded)) for x in shapes.split(taps, 0, [1, 1])]
    spectrum, rows = Transform("c2c", padded, -1, norm=2), Layout(rows=True)
    problem = Problem(parts, spectrum, is_padded, 1, rows, rows, tables)
    response = shapes.reshape(problem.call(), (2, is_padded * padded))
    return replace(tables, chirp=chirp, response=response)


def _static_tables(points: int, of: str) -> Tables:
    if (factors := radices.factorize(points)) is not None:
        twiddles = roots_of_unity(shapes.iota(points), points, -1, of)
        return Tables(twiddles, constant(radices.digit_reversal(factors), "order"))
    padded = radices.convolution_length(points)
    chirp, response = static_chirp(points, padded, of)
    return replace(_static_tables(padded, of), chirp=chirp, response=response)


def kernel_tables(transform: Transform, of: str) -> Tables:
    points = simplify(transform.points)
    tables = _static_tables(points, of) if isinstance(points, int) else _symbolic_tables(points, of)
    if transform.kind == "c2c":
        return tables
    roots = roots_of_unity(shapes.iota(points // 2 + 1), 2 * points, -1, of)
    return replace(tables, real_twiddles=roots)
