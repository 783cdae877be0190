"""Modules and gradients in the tensor language, and queries of any model's graph.

Each query takes what `compile` takes, with its options, or else a compiled model.
"""

from tessera_tvm.explorer.queries import check, dump_ir, explain, trace
from tessera_tvm.lang.autodiff import backward, checkpoint, forward, hvp
from tessera_tvm.lang.modules import module, training_step
from tessera_tvm.lang.streams import stream

__all__ = [
    "backward",
    "check",
    "checkpoint",
    "dump_ir",
    "explain",
    "forward",
    "hvp",
    "module",
    "stream",
    "trace",
    "training_step",
]
