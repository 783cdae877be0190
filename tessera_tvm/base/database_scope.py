"""Finds the MetaSchedule database of an enclosing `with database:` block, without importing TVM."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tessera_tvm.base.tvm_import import is_tvm_imported

if TYPE_CHECKING:
    from tvm.s_tir.meta_schedule import Database


def current_database() -> Database | None:
    """Returns this thread's database. An empty one is false, so compare the result with None."""
    if not is_tvm_imported():
        return None
    from tvm.s_tir.meta_schedule import Database

    return Database.current()
