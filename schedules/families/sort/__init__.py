"""The `selection` family, which sorts and selects on a CPU, and the `sort` family of a GPU.

On a GPU a selection becomes its reference, whose `custom_kernel` the `sort` family replaces.
"""

from tessera_tvm.schedules.families.sort import cpu, gpu, operators, reference
from tessera_tvm.schedules.family import Family

SELECTION = Family(
    "selection",
    [operators.PARTIAL_SORT.name, operators.NTH_ELEMENT.name],
    cpu=cpu.IMPLEMENTATION,
    reference=reference.reference,
    inlined=(0,),
)
SORT = Family("sort", meanings=["argsort"], gpu=gpu.IMPLEMENTATION, scratch_results=1)
