"""The `search` family: a binary search without branches, in which each lane seeks one value."""

from tvm import ir

from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import Dim, as_expr, numel, tensor_type, type_shape
from tessera_tvm.schedules.common import Index, ix, vec
from tessera_tvm.schedules.common.kernel import E, Kernel
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, for_elements, with_loop_plan
from tessera_tvm.schedules.family import Family, ShapeOf
from tessera_tvm.schedules.gpu.emitter import GpuKernel
from tessera_tvm.schedules.gpu.threads import ThreadPlan, with_thread_plan
from tessera_tvm.schedules.plan import typical

# Takes a sorted (row, entry) table and (row, value) values, both of one integer dtype. It gives the
# number of the row's entries that are below each value, or with `right` not above it.
SEARCH_SORTED = Operator(
    "search_sorted", lambda call: tensor_type(type_shape(call.args[1].ty), "int64")
)

_CHAINS = 4  # vectors that are sought at once, since each step waits for the last one's loads


def _search(kernel: Kernel[E], at: Index) -> None:
    e, (table, values) = kernel.e, kernel.call.args
    size = type_shape(table.ty)[1]
    dtype = "int32" if isinstance(size, int) and size < 1 << 30 else "int64"
    value = e.keep(vec.splat(kernel.read(values, at), ix.lane_count(at.flat)))
    low, high, last = (
        vec.splat(as_expr(n).astype(dtype), ix.lane_count(value)) for n in (0, size, size - 1)
    )
    low, high, one = e.register(low, "low"), e.register(high, "high"), vec.like(1, low)
    longest = e.register(as_expr(size), "longest")  # of the lanes' ranges
    with e.loop_while(longest.get() > 0):
        middle = e.keep((low.get() + high.get()) >> one, "middle")
        place = e.keep(vec.cast(vec.smaller(middle, last), "int64"), "place")
        entry = kernel.read(table, (at.coords[0], place))
        is_before = entry <= value if kernel.call.attrs["right"] else entry < value
        high.set(vec.select(is_before, high.get(), middle))
        low.set(vec.smaller(vec.select(is_before, middle + one, low.get()), high.get()))
        longest.set(longest.get() >> as_expr(1))
    kernel.write(at, vec.cast(low.get(), "int64"))


def _steps(call: ir.Call) -> int:
    return typical(type_shape(call.args[0].ty)[1]).bit_length()


def _emit_cpu(kernel: CpuKernel, plan: LoopPlan) -> None:
    lanes = plan.lanes * _CHAINS
    grain = plan.grain and max(plan.grain // _steps(kernel.call), lanes)
    for_elements(kernel.e, LoopPlan("", lanes, grain), kernel.shape, lambda at: _search(kernel, at))


def _emit_gpu(kernel: GpuKernel, plan: ThreadPlan) -> None:
    with kernel.e.for_each(numel(kernel.shape), plan.threads) as item:
        _search(kernel, Index(kernel.shape, flat=item))


def _comparisons(call: ir.Call, shape_of: ShapeOf) -> Dim:
    return numel(shape_of(call.ty)) * _steps(call)


SEARCH = Family(
    "search",
    [SEARCH_SORTED.name],
    cpu=with_loop_plan(_emit_cpu),
    gpu=with_thread_plan(_emit_gpu),
    inlined=(1,),
    flops=_comparisons,
)
