"""What Tessera adds to TVM, which calls `register` as it is imported.

That is `relax_pipeline="tessera"`, and the function through which an RPC server measures.
"""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Any

MEASURE = "tessera.measure.v1"


def register() -> None:
    import tvm_ffi
    from tvm.relax import pipeline

    tvm_ffi.register_global_func(MEASURE, _measure, override=True)
    if "tessera" not in pipeline.PIPELINE_MAP:
        pipeline.register_pipeline("tessera")(_pipeline)


def _pipeline(**options: Any) -> Any:
    from tessera_tvm.integrations.tvm_pipeline import relax_pipeline

    return relax_pipeline(**options)


@cache
def _worker(folder: Path) -> Any:
    from tessera_tvm.tuning.measurement.worker import Worker

    return Worker(folder)


def _measure(job: str) -> str:
    """Run a job on the files that the session has uploaded."""
    import tvm_ffi

    folder = Path(tvm_ffi.get_global_func("tvm.rpc.server.workpath")("job")).parent
    return json.dumps(_worker(folder).run(json.loads(job)))
