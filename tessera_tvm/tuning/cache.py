"""The public functions that list, export, merge and clear the cache of tuning records."""

from __future__ import annotations

import os
from typing import Any

from tessera_tvm.base import tuning_records as store


def records() -> list[dict[str, Any]]:
    """Returns every record, as the data that its file holds."""
    return [record.as_dict() for record in store.all_records()]


def export(path: str | os.PathLike[str]) -> int:
    """Writes every record to one file, and returns their number."""
    store.export(path, found := store.all_records())
    return len(found)


def merge(path: str | os.PathLike[str]) -> int:
    """Adds the records that `export` or a kit wrote, and returns their number."""
    store.save(found := store.read_export(path))
    return len(found)


def clear() -> int:
    """Removes every record, and returns their number."""
    return store.clear()
