"""Registers with TVM `relax_pipeline="tessera"`, its tuning tasks, and a job timer for RPC.

TVM calls `register` through an entry point whenever it is imported, so the imports here are lazy.
"""

from __future__ import annotations

import json
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from tessera_tvm.base import legalizations
from tessera_tvm.tuning.measurement import RPC_FUNCTION

if TYPE_CHECKING:
    from collections.abc import Sequence

    import tvm
    from tvm.s_tir.meta_schedule import ExtractedTask

    from tessera_tvm.integrations.tvm_tasks import Extractor
    from tessera_tvm.tuning.measurement.worker import Worker


def register() -> None:
    import tvm_ffi
    from tvm.relax import pipeline
    from tvm.s_tir.meta_schedule import relax_integration

    legalizations.remember_stock()
    tvm_ffi.register_global_func(RPC_FUNCTION, _measure, override=True)
    if "tessera" not in pipeline.PIPELINE_MAP:
        pipeline.register_pipeline("tessera")(_pipeline)
        # TVM has no hook for this: it keeps the global function from before any backend loads.
        stock = relax_integration._extract_task_func
        relax_integration._extract_task_func = partial(_extract_tasks, stock)


def _pipeline(**options: object) -> tvm.transform.Pass:
    from tessera_tvm.integrations.tvm_pipeline import relax_pipeline

    return relax_pipeline(**options)


def _extract_tasks(
    stock: Extractor, module: tvm.IRModule, target: tvm.target.Target, equality: str
) -> Sequence[ExtractedTask]:
    from tessera_tvm.integrations.tvm_tasks import extract_tasks

    return extract_tasks(stock, module, target, equality)


@cache
def _worker(folder: Path) -> Worker:
    from tessera_tvm.tuning.measurement.worker import Worker

    return Worker(folder)


def _measure(job: str) -> str:
    """Runs a job on the files that the RPC session has uploaded."""
    import tvm_ffi

    folder = Path(tvm_ffi.get_global_func("tvm.rpc.server.workpath")("job")).parent
    return _worker(folder).run(json.loads(job)).as_json()
