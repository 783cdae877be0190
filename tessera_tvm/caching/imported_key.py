"""The key of a model that has been imported, for sources that have no key of their own.

It needs TVM, but it also covers whatever a user's converter has done.
"""

import tvm

from tessera_tvm.base.hashing import array_digest
from tessera_tvm.base.parallel import parallel_map
from tessera_tvm.base.target import CpuTarget
from tessera_tvm.caching.keys import Parts, Uncached
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.ir.graph import Graph
from tessera_tvm.passes.schedule.legalize import use_tvm_definition
from tessera_tvm.runtime.calibration import UNKEYED

_MIN_OPERATORS = 64  # with fewer, the passes take hardly any time


def imported_key(lowering: Lowering) -> Parts:
    """Returns the key of a compilation. Some obstacles to it show only once the passes have run."""
    imported, options = lowering.imported, lowering.options
    if any(use_tvm_definition.name in run.rules for run in lowering.trace.runs):
        raise Uncached("it takes an operator's definition from TVM, where yours may be registered")
    if not isinstance(options.target, CpuTarget):
        raise Uncached("it is for a GPU")
    if options.extra_passes:
        raise Uncached("passes of your own take part")
    if options.calibration and options.calibration.key is None:
        raise Uncached(UNKEYED)
    if imported.edits:
        raise Uncached("its kernels were edited")
    if len(Graph(imported.module["main"]).values) < _MIN_OPERATORS:
        raise Uncached(f"it has fewer than {_MIN_OPERATORS} operators")
    signature = imported.signature
    digests = parallel_map(lambda x: array_digest(x.array()), imported.weights.values())
    plain = [item for item in vars(options).items() if item[0] not in ("disabled", "tuned")]
    return {
        "the options": (plain, sorted(options.disabled)),
        "the graph": (
            tvm.ir.save_json(imported.module),  # includes the source locations that errors show
            (imported.sizes_checked, imported.hints, imported.random_op_location),
            (signature.inputs, signature.outputs, signature.symbols),
            (signature.state, signature.updates),
        ),
        "the weights": list(zip(imported.weights, digests, strict=True)),
    }
