"""Rounds rows of activations to 16-bit integers, in the form that a micro-kernel takes.

A row has one *unit*, the value of its integer 1. The unit is large enough that the row's product
with any column of int8 fits 32 bits, so accumulators may wrap around on the way and are never
rescaled. The sums are exact, and so the same whichever tiles, threads or instructions compute them.

Each block of 64 elements becomes two *terms* of 16 words. For a dot product of bytes, those are the
signed high and low bytes. For one of 16-bit pairs, they are the even and the odd elements. Rows are
stored in *strips*, as [strip][block][row][term][word].
"""

import operator
from typing import NamedTuple

from tvm import tirx

from tessera_tvm.ir.types import Dim
from tessera_tvm.runtime.quantized_panels import BIAS, BLOCK
from tessera_tvm.schedules.common import Coord, Vector, ix, vec
from tessera_tvm.schedules.cpu import microkernels
from tessera_tvm.schedules.cpu.emitter import CpuEmitter

TERM_WORDS = BLOCK // 4
ROW_WORDS = 2 * TERM_WORDS  # of one row in one block

_LARGEST = 127 * 256 + 127  # that two signed bytes hold
# 128 times a row's sum of magnitudes must stay below 2**31, after every element is rounded.
_LARGEST_TOTAL = 16e6
_SHRINK = 2.0**-16  # keeps the sum of a finite row's magnitudes finite
_SMALLEST_UNIT = 2.0**-110  # what shrinks to a denormal number then counts for at most one unit
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in a float32's low bits


class QuantizedRows(NamedTuple):
    terms: tirx.Buffer
    units: tirx.Buffer  # NaN or infinite, if the row is not finite
    corrections: tirx.Buffer  # what the weights' bias adds to each of the row's sums
    height: Dim  # of a strip

    def start(self, row: Dim, blocks: Dim) -> Dim:
        """Returns where a row's first block lies in `terms`."""
        place = ix.mod(row, self.height)
        return ix.mul(ix.add(ix.mul(row - place, blocks), place), ROW_WORDS)


def takes_bytes(dot: str) -> bool:
    return microkernels.BY_NAME[dot].k == 4


def takes_signed_weights(dot: str) -> bool:
    return microkernels.BY_NAME[dot].dtypes[0] == "int8"


def multiplier(e: CpuEmitter, dot: str, lanes: int) -> microkernels.MultiplyAdd:
    """Returns a micro-kernel as a function of weights, activations and an accumulator."""
    multiply_add = microkernels.BY_NAME[dot].import_into(e, lanes)
    assert not isinstance(multiply_add, microkernels.MatrixMultiplyAdd)
    return multiply_add


def viewed(value: Vector, dtype: str) -> Vector:
    """Reinterprets a vector of integers as integers of another width."""
    bits = ix.lane_count(value) * microkernels.word_bits(vec.element(value), 1)
    return tirx.reinterpret(vec.with_lanes(dtype, bits // microkernels.word_bits(dtype, 1)), value)


def quantize_row(
    e: CpuEmitter,
    dot: str,
    lanes: int,
    source: tirx.Buffer,
    blocks: Dim,
    rows: QuantizedRows,
    row: Dim,
) -> None:
    """Stores `source`, which zeros pad to whole blocks, as one of the rows."""
    unit = _unit(e, lanes, source, blocks)
    factor = e.keep(vec.number(1, "float32") / unit)
    start, width = e.let(rows.start(row, blocks), "start"), 4 * lanes
    total = e.register(vec.splat(vec.number(0, "int32"), lanes))
    with e.rolled([blocks], "block") as (block,):
        at = e.let(start + block * rows.height * ROW_WORDS, "at")
        for first in range(0, BLOCK, width):
            scaled = e.keep(e.get(source, ix.Lanes(block * BLOCK + first, width)) * factor)
            bits = vec.reinterpret(e.keep(scaled + vec.like(_ROUNDER, scaled)), "int32")
            integers = e.keep(vec.cast(bits, "int16"))
            for number, term in enumerate(_terms(e, dot, integers)):
                e.put(rows.terms, ix.Lanes(at + number * TERM_WORDS + first // 4, lanes), term)
            for n in range(0, width, lanes):
                part = vec.cast(vec.shuffle([integers], list(range(n, n + lanes))), "int32")
                total.set(vec.add(total.get(), part))
    bias = vec.number(0 if takes_signed_weights(dot) else BIAS, "int32")
    e.put(rows.corrections, row, vec.multiply(e.reduce_lanes(total.get(), vec.add), bias))
    e.put(rows.units, row, unit)


def _unit(e: CpuEmitter, lanes: int, source: tirx.Buffer, blocks: Dim) -> Vector:
    def magnitudes(at: Coord) -> Vector:
        return e.keep(vec.reinterpret(vec.magnitude(e.get(source, at)), "float32"))

    zeros = vec.splat(vec.number(0, "float32"), 2 * lanes)
    peak, total = e.register(zeros), e.register(zeros)
    with e.rolled([blocks * (BLOCK // (2 * lanes))], "j") as (j,):
        x = magnitudes(ix.Lanes(j * (2 * lanes), 2 * lanes))
        peak.set(vec.larger(x, peak.get()))
        total.set(x * vec.like(_SHRINK, x) + total.get())
    by_peak = e.keep(e.reduce_lanes(peak.get(), vec.larger) * (1 / _LARGEST))
    by_total = e.keep(e.reduce_lanes(total.get(), operator.add) * (1 / _SHRINK / _LARGEST_TOTAL))
    # A NaN reaches the total, which `larger` returns if it is the second operand.
    return e.keep(
        vec.larger(e.keep(vec.larger(by_peak, vec.like(_SMALLEST_UNIT, by_peak))), by_total)
    )


def byte_terms(e: CpuEmitter, integers: Vector) -> list[Vector]:
    """Returns words of the signed high bytes, and words of the signed low bytes."""
    high = (integers + vec.like(128, integers)) >> vec.like(8, integers)
    return [viewed(e.keep(vec.cast(x, "int8")), "int32") for x in (high, integers)]


def _terms(e: CpuEmitter, dot: str, integers: Vector) -> list[Vector]:
    if takes_bytes(dot):
        return byte_terms(e, integers)
    halves = (list(range(n, ix.lane_count(integers), 2)) for n in (0, 1))
    return [viewed(e.keep(vec.shuffle([integers], half)), "int32") for half in halves]


def integers_of(e: CpuEmitter, dot: str, terms: tirx.Buffer, at: Dim, count: int) -> Vector:
    """Returns `count` elements as int16, given where their first term lies."""
    words = [e.get(terms, ix.Lanes(at + n * TERM_WORDS, count // 4)) for n in (0, 1)]
    if takes_bytes(dot):
        high, low = (vec.cast(e.keep(viewed(x, "int8")), "int16") for x in words)
        return high * vec.like(256, high) + low
    halves = [e.keep(viewed(x, "int16")) for x in words]
    return vec.shuffle(halves, [n // 2 + n % 2 * count // 2 for n in range(count)])
