"""Lowers the Fourier transforms of Graph IR: to the `fft` family on a CPU, and else to matmuls."""

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.ir.builder import emit, shape
from tessera_tvm.ir.types import Value
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rewriter, rule
from tessera_tvm.passes.schedule.decompose import SANITIZERS
from tessera_tvm.passes.schedule.fft import kernels, matmuls
from tessera_tvm.passes.schedule.fft.identities import along_last_axis
from tessera_tvm.schedules.families.fft.operators import FFT, Transform

CHOICE = "fft_kernel"


@rule(FFT.name, required=True)
def lower_transform(call: ir.Call) -> Value | None:
    """Picks the lowering. Strict numerics take the matmuls, whose bits a GPU gives too."""
    shared, parts = context(), list(call.args[:-1])
    transform, axis, target = Transform.of(call), int(call.attrs["axis"]), shared.target
    suits = isinstance(target, CpuTarget) and not target.strict and shared.opt_level >= 2
    with rewriter().also_applying(SANITIZERS):
        if suits and isinstance(target, CpuTarget) and shared.allows(CHOICE, call.span):
            result = kernels.lower(parts, transform, axis, target)
        else:
            result = along_last_axis(matmuls.lower, parts, transform, axis)
        return emit(shapes.reshape(result, shape(call)))
