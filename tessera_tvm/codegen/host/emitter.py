"""Emits the host function's basic statements, which are calls into the native runtime."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tvm import ir, tirx

from tessera_tvm.base.target import GpuTarget, Target
from tessera_tvm.codegen.abi import call_checked, fail_if
from tessera_tvm.codegen.host.sizes import Sizes, saturate
from tessera_tvm.ir.location import locations
from tessera_tvm.ir.loops import Loops, Variable, buffer
from tessera_tvm.ir.types import Dim, as_expr, nbytes
from tessera_tvm.ir.weight_layout import WeightLayout
from tessera_tvm.ir.weights import Weight
from tessera_tvm.runtime.artifact import Site

Addresses = list[ir.Expr]  # of tensors, as int64 expressions


@dataclass
class MemoryLayout:
    """The memory that the host function expects from the runtime, and its table of call sites."""

    weights: Mapping[Weight, int]  # the offset of each stored weight
    arena_bytes: int = 0
    sites: list[Site] = field(default_factory=list)
    reads_back: bool = False  # whether the host's actions depend on a tensor's values


@dataclass
class HostEmitter:
    """The state of the host function while it is being written."""

    loops: Loops
    module: ir.IRModule
    weights: WeightLayout
    target: Target
    weight_base: ir.Expr
    arena_base: ir.Expr
    sizes: Sizes
    layout: MemoryLayout = field(init=False)

    def __post_init__(self) -> None:
        self.layout = MemoryLayout(self.weights.stored)

    def _memory_call(self, dtype: str, action: str, *args: ir.Expr) -> ir.Expr:
        prefix = "tessera_device" if isinstance(self.target, GpuTarget) else "tessera"
        return tirx.call_extern(dtype, f"{prefix}_{action}", *args)

    def allocate(self, size: Dim, *, varies: bool = False) -> ir.Expr:
        """Returns a new block's address. A size `varies` if it depends on more than symbols."""
        count = saturate(size) if varies else self.sizes.shared(size, saturate)
        block = Variable(self.loops, "block", self._memory_call("int64", "alloc", count))
        fail_if(self.loops, tirx.EQ(block.get(), as_expr(0)))
        return block.get()

    def free(self, address: ir.Expr) -> None:
        self.loops.add(tirx.Evaluate(self._memory_call("void", "free", address)))

    def copy(self, to: ir.Expr, source: ir.Expr, size: Dim) -> None:
        self.loops.add(tirx.Evaluate(self._memory_call("void", "copy", to, source, as_expr(size))))

    def read_tensor(self, address: ir.Expr, dtype: str, size: int) -> tirx.Buffer:
        """Returns a buffer through which the host can read a tensor, until it reads another."""
        self.layout.reads_back = True
        if isinstance(self.target, GpuTarget):
            count = as_expr(nbytes((size,), dtype))
            address = self.loops.let(self._memory_call("int64", "read", address, count))
            fail_if(self.loops, tirx.EQ(address, as_expr(0)))
        array = buffer("values", (size,), dtype)
        pointer = tirx.call_intrin(array.data.ty, "tirx.reinterpret", address)
        self.loops.add(tirx.DeclBuffer(array, data=pointer))
        return array

    def enter_site(
        self, name: str, call: ir.Call, failure: Mapping[str, str] | None = None
    ) -> None:
        """Tells the runtime which call site runs next, which also lets it cancel the call there."""
        sites, texts = self.layout.sites, {key: str(x) for key, x in (failure or {}).items()}
        call_checked(self.loops, "tessera_enter", tirx.IntImm("int32", len(sites)))
        sites.append(Site(name, tuple(locations(call.span)), **texts))
