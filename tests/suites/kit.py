"""What the outside suites share: a case, its verdict, and the table of expected failures.

A suite has `groups()`, which names its operators or architectures without building anything, and
`cases(group)`, which yields each case's name with a function that checks it.
"""

import tomllib
import warnings
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tessera_tvm.base.tensors import to_numpy
from tessera_tvm.errors import TesseraError

_REFUSALS = "E_UNSUPPORTED_OP", "E_EXPORT_FAILED"
_ROUNDING = {"rtol": 1e-2, "atol": 1e-3}


class Verdict(NamedTuple):
    """`kind` is "pass", "refused", "inexact", "wrong" or "error". An "unfit" case is left out."""

    kind: str
    detail: str = ""


class Outcome(Exception):
    """Ends a check early. The arguments are those of its `Verdict`."""


def first_line(error):
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0][:300]


def verdict_of(check):
    try:
        with warnings.catch_warnings(action="ignore"):
            check()
    except Outcome as outcome:
        return Verdict(*outcome.args)
    except TesseraError as error:
        detail = f"{error.code} {' '.join(error.message.split())[:300]}"
        return Verdict("refused" if error.code in _REFUSALS else "error", detail)
    return Verdict("pass")


def _difference(found, expected, rtol, atol):
    found, expected = (pytree.tree_leaves(x) for x in (found, expected))
    if len(found) != len(expected):
        return f"{len(found)} results for {len(expected)}"
    for number, pair in enumerate(zip(found, expected, strict=True)):
        if any(x is None for x in pair):
            if pair[0] is not pair[1]:
                return f"result {number} is None on one side"
            continue
        a, b = (to_numpy(x.detach().resolve_conj() if torch.is_tensor(x) else x) for x in pair)
        if a.shape != b.shape or (a.dtype != b.dtype and hasattr(pair[1], "dtype")):
            return f"result {number} is {a.dtype}{a.shape}, and not {b.dtype}{b.shape}"
        if b.dtype.kind in "biu":
            differs = a != b
        else:
            relative = max(rtol, 2**-6) if b.dtype.name == "bfloat16" else rtol  # as ONNX allows
            a, b = (x.astype(complex if b.dtype.kind == "c" else float) for x in (a, b))
            differs = ~np.isclose(a, b, relative, atol, equal_nan=True)
        if differs.any():
            return f"result {number} has {a[differs][0]} for {b[differs][0]}"
    return None


def agree(found, expected, rtol, atol):
    return _difference(found, expected, rtol, atol) is None


def compare(found, expected, rtol, atol):
    """Ends the check if results differ. They are only "inexact" if rounding could explain it."""
    if problem := _difference(found, expected, rtol, atol):
        raise Outcome("inexact" if agree(found, expected, **_ROUNDING) else "wrong", problem)


@cache
def expected_failures(suite):
    """Returns the kind of verdict that each listed case of a suite must get."""
    tables = tomllib.loads(Path(__file__).with_name("expected_failures.toml").read_text())
    return {name: x["verdict"] for x in tables.get(suite, ()) for name in x["cases"].split()}
