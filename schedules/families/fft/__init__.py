"""The `fft` family: batches of Fourier transforms on a CPU, with one transform in each lane.

The pass `lower_fft` builds its calls from the `FFT`s of Graph IR, and splits long transforms.
"""

from tvm import ir

from tessera_tvm.ir.types import Dim, numel
from tessera_tvm.schedules.families.fft.operators import BATCHED_FFT, Problem
from tessera_tvm.schedules.family import Family, ShapeOf
from tessera_tvm.schedules.plan import typical


def _flops(call: ir.Call, shape_of: ShapeOf) -> Dim:
    """Counts the customary 5 n log2(n) for a complex transform, and half that for a real one."""
    problem = Problem.of(call)
    numbers = sum(numel(shape_of(part.ty)) for part in problem.parts)
    return numbers * (5 * (typical(problem.transform.length) - 1).bit_length()) // 2


FOURIER = Family(
    "fft",
    [BATCHED_FFT.name],
    cpu=f"{__name__}.cpu",
    inlined=(0, 1),
    flops=_flops,
)
