"""Bit masks of vector comparisons, and the instructions that count and find bits in an int64."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import ir, tirx

from tessera_tvm.ir.types import as_expr
from tessera_tvm.schedules.common import Emitter, Vector, ix, vec


def bit_mask(e: Emitter, condition: Vector) -> ir.Expr:
    """Returns an int64 whose bit n is lane n of a condition, which TIR itself cannot express."""
    count = ix.lane_count(condition)
    if count == 1:
        return vec.cast(condition, "int64")
    name = f"tessera_bit_mask_{count}"
    text = f"""define i64 @{name}(<{count} x i8> %lanes) {{
        %set = icmp ne <{count} x i8> %lanes, zeroinitializer
        %bits = bitcast <{count} x i1> %set to i{count}
        %word = zext i{count} %bits to i64
        ret i64 %word
    }}"""
    mask, source = e.register(as_expr(0), "mask"), ir.StringImm(text)
    # The import encloses its use, since TVM's own pipeline drops one that encloses nothing.
    with e.nested(lambda body: tirx.AttrStmt(as_expr(0), "pragma_import_llvm", source, body)):
        mask.set(tirx.call_pure_extern("int64", name, vec.cast(condition, "int8")))
    return mask.get()


def population(word: ir.Expr) -> ir.Expr:
    return tirx.call_llvm_pure_intrin("int64", "llvm.ctpop", word)


def bit_length(word: ir.Expr) -> ir.Expr:
    """Returns how many bits a word has below its leading zeros."""
    return 64 - tirx.call_llvm_pure_intrin("int64", "llvm.ctlz", word, tirx.const(False, "bool"))


@contextmanager
def each_set_bit(e: Emitter, word: ir.Expr) -> Iterator[ir.Expr]:
    """Loops over the numbers of a word's set bits, from the lowest."""
    rest = e.register(word, "bits")
    with e.loop_while(tirx.Not(vec.equal(rest.get(), 0))):
        nonzero = tirx.const(True, "bool")
        yield e.let(tirx.call_llvm_pure_intrin("int64", "llvm.cttz", rest.get(), nonzero), "bit")
        rest.set(rest.get() & vec.subtract(rest.get(), as_expr(1)))
