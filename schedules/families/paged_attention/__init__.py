"""The `paged_attention` family: attention of ragged batches over a key-value cache in pages."""

from tessera_tvm.schedules.families.paged_attention import operator
from tessera_tvm.schedules.families.paged_attention.operator import paged_attention
from tessera_tvm.schedules.families.paged_attention.reference import reference
from tessera_tvm.schedules.family import Family

__all__ = ["PAGED_ATTENTION", "paged_attention"]

PAGED_ATTENTION = Family(
    "paged_attention",
    [operator.OPERATOR.name],
    cpu=f"{__name__}.cpu",
    accepts=operator.accepts,
    reference=reference,
    inlined=(),
    rarely_read=(1,),
    flops=operator.flops,
)
