"""The Fourier transform in Graph IR, and the Schedule IR operator that a CPU computes it with."""

from __future__ import annotations

from dataclasses import dataclass, fields

from tvm import ir, relax

from tessera_tvm.ir.graph import dims
from tessera_tvm.ir.ops import Operator, shape_operand
from tessera_tvm.ir.types import Dim, Shape, Value, simplify, tensor_type, type_shape
from tessera_tvm.schedules.common import ix


@dataclass(frozen=True)
class Transform:
    """A discrete Fourier transform along one axis.

    The `kind` is "c2c" from complex to complex, "r2c" from a real signal to the first half of its
    spectrum, or "c2r" from that half to the real signal.
    """

    kind: str
    length: Dim  # of the signal
    sign: int  # of the exponent: -1 forward, and 1 for the inverse
    norm: int = 0  # divides the result by nothing if 0, the length's root if 1, and the length if 2

    @staticmethod
    def of(call: ir.Call) -> Transform:
        sizes = next(x for x in call.args if isinstance(x, relax.ShapeExpr))
        kind, sign, norm = (call.attrs[name] for name in ("kind", "sign", "norm"))
        return Transform(str(kind), dims(sizes.values)[0], int(sign), int(norm))

    @property
    def attrs(self) -> dict[str, str | int]:
        return {"kind": self.kind, "sign": self.sign, "norm": self.norm}

    @property
    def inputs(self) -> Dim:
        return simplify(self.length // 2 + 1) if self.kind == "c2r" else self.length

    @property
    def outputs(self) -> Dim:
        return simplify(self.length // 2 + 1) if self.kind == "r2c" else self.length

    @property
    def points(self) -> Dim:
        """The length of the complex transform that does the work. It is half an even real one's."""
        if self.kind == "c2c":
            return ix.max(self.length, 1)
        return ix.max(self.length * (1 + self.length % 2) // 2, 1)


def _fft_type(call: ir.Call) -> relax.TensorType:
    sizes, transform = list(type_shape(call.args[0].ty)), Transform.of(call)
    sizes[int(call.attrs["axis"])] = transform.outputs
    return tensor_type(sizes + [2] * (transform.kind != "c2r"), str(call.args[0].ty.dtype))


# Applies a `Transform` along `axis`. Its operands are the real part, the imaginary part unless the
# input is real, and the length as a shape. A complex result has its parts along a new last axis.
FFT = Operator("fft", _fft_type)


@dataclass(frozen=True)
class Layout:
    """How a batch of `outer` by `inner` lines lies in the operands or the result of a kernel."""

    rows: bool  # whether the axes are (outer, inner, element), rather than (outer, element, inner)
    interleaved: bool = False  # whether real and imaginary parts alternate along the last axis

    def shape(self, outer: Dim, inner: Dim, elements: Dim) -> Shape:
        middle, last = (inner, elements) if self.rows else (elements, inner)
        return outer, middle, ix.mul(last, 1 + self.interleaved)


@dataclass(frozen=True)
class Tables:
    """The operands that depend on the length alone. Complex ones are forward, and (2, count)."""

    twiddles: Value  # the roots of unity for the passes, whose length may exceed the `points`
    order: Value  # where the passes leave each bin, and then one spare position
    real_twiddles: Value | None = None  # these separate the even and odd samples' spectra
    chirp: Value | None = None  # for Bluestein's algorithm; if it is empty, that is not needed
    response: Value | None = None  # the scaled spectrum of the conjugated chirp
    radices: Value | None = None  # for a symbolic length, the radix of each pass

    @property
    def present(self) -> dict[str, Value]:
        named = ((field.name, getattr(self, field.name)) for field in fields(self))
        return {name: table for name, table in named if table is not None}


@dataclass(frozen=True)
class Problem:
    """The operands and attributes of a `BATCHED_FFT`."""

    parts: list[Value]  # one real or interleaved tensor, or the real and the imaginary part
    transform: Transform
    outer: Dim
    inner: Dim
    source: Layout
    result: Layout  # a complex result that is not interleaved has its parts along a first axis
    tables: Tables

    @staticmethod
    def of(call: ir.Call) -> Problem:
        attrs, args = call.attrs, list(call.args)
        at = next(n for n, x in enumerate(args) if isinstance(x, relax.ShapeExpr))
        _, outer, inner = dims(args[at].values)
        source = Layout(bool(attrs["reads_rows"]), bool(attrs["reads_pairs"]))
        result = Layout(bool(attrs["writes_rows"]), bool(attrs["writes_pairs"]))
        tables = Tables(**dict(zip(str(attrs["tables"]).split(), args[at + 1 :], strict=True)))
        return Problem(args[:at], Transform.of(call), outer, inner, source, result, tables)

    def call(self) -> ir.Call:
        return BATCHED_FFT(
            *self.parts,
            shape_operand((self.transform.length, self.outer, self.inner)),
            *self.tables.present.values(),
            **self.transform.attrs,
            reads_rows=self.source.rows,
            reads_pairs=self.source.interleaved,
            writes_rows=self.result.rows,
            writes_pairs=self.result.interleaved,
            tables=" ".join(self.tables.present),
        )

    @property
    def padded(self) -> Dim:
        """The length that the passes transform."""
        return type_shape(self.tables.twiddles.ty)[1]

    @property
    def workspace(self) -> Dim:
        """The floats that one line needs. Bluestein's algorithm has two arrays."""
        points, chirp = self.padded + 1, self.tables.chirp
        return 2 * (points + (0 if chirp is None else type_shape(chirp.ty)[1]))

    @property
    def writes_planes(self) -> bool:
        return self.transform.kind != "c2r" and not self.result.interleaved


def _batched_type(call: ir.Call) -> relax.TensorType:
    problem, dtype = Problem.of(call), str(call.args[0].ty.dtype)
    sizes = problem.result.shape(problem.outer, problem.inner, problem.transform.outputs)
    return tensor_type((2, *sizes) if problem.writes_planes else sizes, dtype)


BATCHED_FFT = Operator("batched_fft", _batched_type)
