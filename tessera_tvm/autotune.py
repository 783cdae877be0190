"""Tuning one operator with candidates of your own, and the cache of tuning records.

`tessera.tune` tunes a whole model.
"""

from __future__ import annotations

from tessera_tvm.tuning.cache import clear, export, merge, records
from tessera_tvm.tuning.operators.requests import Plan, Signature, plan, signature
from tessera_tvm.tuning.operators.results import Candidate, Result, search

__all__ = [
    "Candidate",
    "Plan",
    "Result",
    "Signature",
    "clear",
    "export",
    "merge",
    "plan",
    "records",
    "search",
    "signature",
]
