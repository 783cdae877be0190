"""The `recurrent` family: the loop over time of an LSTM, a GRU or a plain RNN."""

from tessera_tvm.schedules.families.recurrent import operator
from tessera_tvm.schedules.family import Family

RECURRENT = Family(
    "recurrent",
    [operator.OPERATOR.name],
    cpu=f"{__name__}.cpu",
    gpu=f"{__name__}.gpu",
    inlined=(1, 2),  # the initial states, which are read once
    flops=operator.flops,
)
