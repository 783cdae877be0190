"""Registers `relax_pipeline="tessera"` with TVM, which calls `register` as it is imported."""

from __future__ import annotations

from typing import Any


def register() -> None:
    from tvm.relax import pipeline

    if "tessera" not in pipeline.PIPELINE_MAP:
        pipeline.register_pipeline("tessera")(_pipeline)


def _pipeline(**options: Any) -> Any:
    from tessera_tvm.compiler.stock import relax_pipeline

    return relax_pipeline(**options)
