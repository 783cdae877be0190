"""Adds the inputs of a model's layers to its results, so that calibration can measure them."""

from collections import defaultdict

from tvm import ir, relax

from tessera_tvm.frontends.ops.promotion import cast
from tessera_tvm.ir.builder import emit
from tessera_tvm.ir.graph import with_main
from tessera_tvm.ir.types import Value
from tessera_tvm.passes.quantization.survey import survey
from tessera_tvm.passes.rewrite import Rewriter


def with_probes(module: ir.IRModule, probes: list[list[int]]) -> ir.IRModule:
    """Appends to `probes`, for each new result, the numbers of the layers that read it.

    Layers in branches and loops get none.
    """
    readers: dict[Value, list[int]] = defaultdict(list)
    with Rewriter(relax.BlockBuilder(module), module["main"], ()) as driver:
        results = driver.run()
        for call in list(driver.producers.values()):
            if (matrix := survey().matrix_of(call)) and not matrix.is_exempt:
                readers[call.args[0]].append(survey().layers.index(matrix))
        probes += readers.values()
        inputs = [emit(cast(x, "float32")) for x in readers]
        return with_main(module, driver.rebuilt([*results, *inputs]))
