"""The `selection` family, which sorts and selects on a CPU, and the `sort` family of a GPU.

On a GPU a selection becomes its reference, whose `custom_kernel` the `sort` family replaces.
"""

from tessera_tvm.schedules.families.sort import operators, reference
from tessera_tvm.schedules.family import Family

SELECTION = Family(
    "selection",
    [operators.PARTIAL_SORT.name, operators.NTH_ELEMENT.name],
    cpu=f"{__name__}.cpu",
    reference=reference.reference,
    inlined=(0,),
)
SORT = Family("sort", meanings=["argsort"], gpu=f"{__name__}.gpu", scratch_results=1)
