"""The operator for inclusive prefix scans, and its definition as plain loops."""

from tvm import ir, tirx
from tvm.relax import op as R

from tessera_tvm.ir.builder import dtype, shape
from tessera_tvm.ir.combiners import combine, identity
from tessera_tvm.ir.loops import Loops, Variable, custom_kernel, load
from tessera_tvm.ir.ops import Operator, shape_operand
from tessera_tvm.ir.types import Value, is_float, numel

KINDS = ("sum", "prod", "max", "min", "logaddexp")

# Scans a tensor of integers or wide floats along `axis`, which is not negative, as `kind` says.
CUMULATIVE = Operator("cumulative", lambda call: call.args[0].ty)


def running_dtype(call: ir.Call) -> str:
    """Returns the dtype of the running value. PyTorch too keeps a float32 sum in float64."""
    own = str(call.ty.dtype)
    return "float64" if is_float(own) and call.attrs["kind"] not in ("max", "min") else own


def reference(call: ir.Call) -> Value:
    (x,), kind, axis = call.args, str(call.attrs["kind"]), int(call.attrs["axis"])
    sizes = outer, size, inner = numel(shape(x)[:axis]), shape(x)[axis], numel(shape(x)[axis + 1 :])
    running = running_dtype(call)

    def write(loops: Loops, source: tirx.Buffer, result: tirx.Buffer) -> None:
        with loops.range(outer, "o", parallel=True) as o, loops.range(inner, "j") as j:
            total = Variable(loops, "total", tirx.const(identity(kind, running), running))
            with loops.range(size) as i:
                total.set(combine(kind, total.get(), tirx.Cast(running, load(source, o, i, j))))
                loops.store(result, tirx.Cast(dtype(x), total.get()), o, i, j)

    lines, name = R.reshape(x, shape_operand(sizes)), f"running_{kind}"
    (result,) = custom_kernel(name, [lines], [(sizes, dtype(x))], write, f"scan.{kind}")
    return R.reshape(result, shape_operand(shape(x)))
