"""Dividing a reduction between blocks, as split-K does. A second launch combines their results."""

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.ir.types import Dim
from tessera_tvm.schedules.common import ix

_LAUNCH = 4000  # the cycles that one more launch costs


def split_counts(most: int) -> list[int]:
    """Returns the numbers of splits that a plan may have. 1 is always among them."""
    return [1, *(n for n in (2, 4, 8, 16, 32) if n <= most)]


def split_length(total: Dim, splits: int, unit: int) -> Dim:
    """Returns how far apart the splits begin: a multiple of `unit`, if there are several."""
    return total if splits == 1 else ix.mul(ix.ceil_div(total, splits * unit), unit)


def own_length(total: Dim, begin: Dim, length: Dim) -> Dim:
    """Returns the length of the split at `begin`. The last ones may be short or empty."""
    return ix.max(ix.min(total - begin, length), 0)


def combining_cycles(target: GpuTarget, splits: int, results: int) -> float:
    """Estimates the second launch, and the writing and reading of float32 partial results."""
    return _LAUNCH + 2 * (4 * splits * results) / 40 / target.sms if splits > 1 else 0
