"""The cache of tuning records."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from tessera_tvm.base import tuning_records as store


def records() -> list[dict[str, Any]]:
    """Every record, as the data that its file holds."""
    return [dataclasses.asdict(record) for record in store.all_records()]


def export(path: str | os.PathLike[str]) -> int:
    """Write every record to one file, and return their number."""
    store.export(path, found := store.all_records())
    return len(found)


def merge(path: str | os.PathLike[str]) -> int:
    """Add the records that `export` or a kit wrote, and return their number."""
    store.save(found := store.read_export(path))
    return len(found)


def clear() -> int:
    """Remove every record, and return their number."""
    return store.clear()
