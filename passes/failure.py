"""Turns whatever a pass raised into an error that names the pass and the user's line."""

from __future__ import annotations

from typing import Any

from tessera_tvm.errors import CompileError
from tessera_tvm.ir.location import location


def internal_error(
    what: str,
    cause: BaseException,
    span: Any = None,
    optional: str | None = None,
    code: str = "E_GRAPH_INVALID",
) -> CompileError:
    """`optional` is the name under which the failing pass or rule can be disabled."""
    detail = next((line.strip() for line in str(cause).splitlines() if line.strip()), "")
    hint = f'try disabled_passes=["{optional}"]' if optional else "try a lower opt_level"
    message = f"{what} failed with {type(cause).__name__}: {detail[:400]}"
    return CompileError(message, code=code, where=location(span) if span else what, hints=[hint])
