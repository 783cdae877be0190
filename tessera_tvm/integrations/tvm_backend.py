"""Registers `relax_pipeline="tessera"` with TVM, and the function that times jobs over RPC.

TVM calls `register` through an entry point whenever it is imported, so the imports here are lazy.
"""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from tessera_tvm.tuning.measurement import RPC_FUNCTION

if TYPE_CHECKING:
    import tvm

    from tessera_tvm.tuning.measurement.worker import Worker


def register() -> None:
    import tvm_ffi
    from tvm.relax import pipeline

    tvm_ffi.register_global_func(RPC_FUNCTION, _measure, override=True)
    if "tessera" not in pipeline.PIPELINE_MAP:
        pipeline.register_pipeline("tessera")(_pipeline)


def _pipeline(**options: object) -> tvm.transform.Pass:
    from tessera_tvm.integrations.tvm_pipeline import relax_pipeline

    return relax_pipeline(**options)


@cache
def _worker(folder: Path) -> Worker:
    from tessera_tvm.tuning.measurement.worker import Worker

    return Worker(folder)


def _measure(job: str) -> str:
    """Runs a job on the files that the RPC session has uploaded."""
    import tvm_ffi

    folder = Path(tvm_ffi.get_global_func("tvm.rpc.server.workpath")("job")).parent
    return _worker(folder).run(json.loads(job)).as_json()
