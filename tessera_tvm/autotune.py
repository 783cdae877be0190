"""Tunes one operator with your own candidates, and manages the cache of tuning records.

`tessera.tune` tunes a whole model.
"""

from tessera_tvm.base.tuning_records import clear, export, merge, records
from tessera_tvm.tuning.operators.api import plan, search, signature
from tessera_tvm.tuning.operators.specs import Candidate, Plan, Result, Signature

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
