"""The `Family` record, which holds all that the compiler knows about one kind of kernel.

A kernel is at most one *anchor* operator (a GEMM, a reduction, ...), fused with the elementwise and
data movement operators around it. Passes, costs and tuning ask the anchor's family about it, and
never test its name. `families/__init__.py` lists the families.
"""

import importlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from tvm import ir, relax, tirx

from tessera_tvm.base.target import CpuTarget, GpuTarget, Target
from tessera_tvm.base.tuning_records import Fields, Key
from tessera_tvm.ir import ops
from tessera_tvm.ir.types import Dim, Shape, Value, numel
from tessera_tvm.schedules.plan import P, Plan, Space

T = TypeVar("T", CpuTarget, GpuTarget)

# A plan is chosen for the anchor call, or for the whole function if the kernel arrives as TIR.
Subject: TypeAlias = ir.Call | tirx.PrimFunc
ShapeOf = Callable[[relax.TensorType], Shape]  # may give values to symbolic sizes


class Tiling(NamedTuple, Generic[P]):
    """Lets users ask for a kernel's (M, N, K) tile."""

    # Returns the fields of the plan that has the tile, or None if the space has no such plan.
    fit: Callable[[Sequence[int], Space[P], ir.Call], Fields | None]
    elements_read: Callable[[P, ir.Call], int]  # the operand elements that all the tiles load


class PackedOperand(NamedTuple):
    """An operand that an earlier pass packed into panels as wide as the plan's `vectors`."""

    panels: ir.Var
    matrix: Shape  # its shape before packing
    vector_width: int  # a panel's elements per vector


@dataclass(frozen=True)
class Implementation(Generic[P, T]):
    """A family's plans and emitter for one kind of device."""

    plan: type[P]
    choose: Callable[[Subject, T], P]  # returns the default plan
    # `emit(kernel, plan)` writes the TIR for any plan in the space. For a kernel that arrives as
    # TIR, `emit(function, plan, target)` returns a new function.
    emit: Callable[..., tirx.PrimFunc | None]
    # Returns the plans that tuning may try, given the default one.
    space: Callable[[P, Subject, T], Space[P]] = lambda default, subject, target: Space(default, {})
    # Returns the tuning key of an anchor. Without this, the key is a hash of the whole kernel.
    key: Callable[[ir.Call, T], Key] | None = None
    tiling: Tiling[P] | None = None
    packed_operand: Callable[[ir.Call, T], PackedOperand | None] = lambda call, target: None


@dataclass(frozen=True)
class Family:
    """One kind of kernel. Its name is stored in plans, and `plan_<name>` can be disabled."""

    name: str
    anchors: Collection[str] = ()  # the names of its operators, as `op_name` gives them
    meanings: Collection[str] = ()  # it replaces `custom_kernel`s that have these meanings
    # Either may be the name of a module that defines `IMPLEMENTATION`. It is then imported only
    # when a model needs it, so that the compiler starts sooner.
    cpu: Implementation[Any, CpuTarget] | str | None = None
    gpu: Implementation[Any, GpuTarget] | str | None = None
    accepts: Callable[[ir.Call, Target], bool] = lambda call, target: True

    # Computes an anchor with simpler operators or a `custom_kernel`, and returns its results. It
    # is used below opt level 2, for calls that are not accepted, and without an implementation.
    reference: Callable[[ir.Call], Value | Sequence[Value]] | None = None
    # By anchor, the name in `disabled_passes` that forces the reference; else `<name>_kernel`.
    switches: Mapping[str, str] = field(default_factory=dict)
    # Checks the operands and attributes of a new call in edited Graph IR, and builds the call.
    parse: Callable[..., Value] | None = None

    inlined: Collection[int] | None = None  # the operands whose producers are fused; None is all
    reads_together: bool = False  # whether those are all read at one index, by one `Reader`
    epilogue: bool = True  # whether elementwise consumers are fused; never with several results
    scratch_results: int = 0  # the number of last results that are workspace, not compared

    flops: Callable[[ir.Call, ShapeOf], Dim] = lambda call, shape: numel(shape(call.args[0].ty))
    # The dtype whose peak rate applies to those FLOPs.
    math_dtype: Callable[[ir.Call], str] = lambda call: ops.result_dtype(call)
    rarely_read: Collection[int] = ()  # the operands that do not count as memory traffic

    def supports(self, target: Target) -> bool:
        return (self.gpu if isinstance(target, GpuTarget) else self.cpu) is not None

    def on(self, target: Target) -> Implementation[Any, Any]:
        """Returns the implementation for a target that the family supports."""
        implementation = self.gpu if isinstance(target, GpuTarget) else self.cpu
        if isinstance(implementation, str):
            implementation = importlib.import_module(implementation).IMPLEMENTATION
        assert isinstance(implementation, Implementation)
        return implementation

    def space(self, subject: Subject, target: Target, policy: str = "stable") -> Space[Plan]:
        """Returns a kernel's plans. Under the "stable" policy, all give the default's bits."""
        implementation = self.on(target)
        space = implementation.space(implementation.choose(subject, target), subject, target)
        return space.stable() if policy == "stable" else space

    def switch(self, anchor: str) -> str:
        return self.switches.get(anchor, f"{self.name}_kernel")
