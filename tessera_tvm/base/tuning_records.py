"""Stores tuning results, as one JSON file for each workload. docs/tuning.md gives the format."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tessera_tvm.base import config, filetypes, privacy
from tessera_tvm.base.errors import AutotuneError
from tessera_tvm.base.files import path_name, write_text
from tessera_tvm.base.logging import LOG

FORMAT, VERSION = "tessera-tuning", 1
_FILES = privacy.RECORD_NAMES

Fields = dict[str, Any]  # the fields of a kernel's plan, without its reason


@dataclass(frozen=True)
class Key:
    """Identifies a workload: all the kernels that can share one tuned plan."""

    op: str
    shape: str
    dtype: str
    arch: str
    mesh: str = ""
    policy: str = "stable"  # or "fast", under which reductions may be reordered

    @property
    def file_name(self) -> str:
        return _digest(vars(self))[:32] + ".json"

    def __str__(self) -> str:
        return f"{self.op} {self.shape} {self.dtype}"


@dataclass(frozen=True)
class TrialResult:
    """One candidate plan, and how fast it was."""

    plan: Fields
    ratio: float | None = None  # its time divided by the default plan's; None if it failed
    measured: bool = True  # if false, the ratio is a cost model's estimate
    note: str = ""  # why it failed
    sizes: str = ""  # the values of the kernel's symbolic sizes at which it was timed

    def __post_init__(self) -> None:
        is_ratio = self.ratio is None or (isinstance(self.ratio, int | float) and self.ratio > 0)
        if not (isinstance(self.plan, dict) and is_ratio):
            raise ValueError("it is not a tuning record")

    @property
    def identity(self) -> str:
        return json.dumps(self.plan, sort_keys=True)


@dataclass(frozen=True)
class TuningRecord:
    key: Key
    kept: TrialResult | None = None  # the trial whose plan compiles use
    trials: tuple[TrialResult, ...] = ()
    quick_tuned: bool = False  # opt level 3 has run, whether or not its search reached this kernel
    # Times are seconds since 1970. A plan is void unless it was kept after it was last withdrawn,
    # so that merging an old copy of the record cannot bring it back.
    kept_at: float = field(default_factory=time.time, compare=False)
    withdrawn: Mapping[str, float] = field(default_factory=dict)  # by the digest of the plan

    @property
    def revised_at(self) -> float:
        return max((self.kept_at if self.kept else 0, *self.withdrawn.values()))

    def has_withdrawn(self, trial: TrialResult, since: float = 0) -> bool:
        return self.withdrawn.get(_digest(trial.plan), -1) >= since

    def without(self, trial: TrialResult) -> TuningRecord:
        """Returns the record with a plan withdrawn, whether or not that is the one it keeps."""
        return self.merged(TuningRecord(self.key, withdrawn={_digest(trial.plan): self._later()}))

    def keeping(self, trial: TrialResult) -> TuningRecord:
        """Returns the record with a new plan kept, and the one that it replaces withdrawn."""
        rest = self.without(self.kept) if self.kept else self
        return dataclasses.replace(rest, kept=trial, kept_at=rest._later())

    def _later(self) -> float:
        """Returns the time, unless the clock of the machine that last wrote the record is ahead."""
        return max(time.time(), self.revised_at + 1e-3)

    @property
    def was_tuned(self) -> bool:
        return self.quick_tuned or bool(self.kept) or any(trial.measured for trial in self.trials)

    def as_dict(self) -> dict[str, Any]:
        """Returns the record as it is stored, where `quick_tuned` is called "settled"."""
        body = dataclasses.asdict(self)
        body["settled"] = body.pop("quick_tuned")
        unused = {"kept_at": not self.kept, "withdrawn": not self.withdrawn}
        return {name: value for name, value in body.items() if not unused.get(name)}

    def merged(self, newer: TuningRecord) -> TuningRecord:
        """Joins two records. A measurement outranks an estimate, and the newer kept plan wins."""
        ordered = sorted((*self.trials, *newer.trials), key=lambda trial: trial.measured)
        trials = tuple({(trial.identity, trial.sizes): trial for trial in ordered}.values())
        quick_tuned = self.quick_tuned or newer.quick_tuned
        withdrawn = dict(sorted((*self.withdrawn.items(), *newer.withdrawn.items())))
        joined = TuningRecord(self.key, None, trials, quick_tuned, withdrawn=withdrawn)
        for record in (newer, self):
            if record.kept and not joined.has_withdrawn(record.kept, record.kept_at):
                return dataclasses.replace(joined, kept=record.kept, kept_at=record.kept_at)
        return joined


def at_sizes(sizes: str, trials: Iterable[TrialResult]) -> tuple[TrialResult, ...]:
    return tuple(dataclasses.replace(trial, sizes=sizes) for trial in trials)


# Gives the trial to compile a workload with, and the policy under which it was found.
Lookup = Callable[[Key], tuple[TrialResult, str] | None]


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def encode(record: TuningRecord) -> dict[str, object]:
    body = record.as_dict()
    return {"format": FORMAT, "version": VERSION, "record": body, "sha256": _digest(body)}


class _NewerVersion(ValueError):
    """A later release wrote the record."""


def decode(data: Any) -> TuningRecord:
    """Reads a record from parsed JSON, or raises a ValueError that says what is wrong with it."""
    try:
        if data["format"] == FORMAT and data["version"] > VERSION:
            raise _NewerVersion(
                f"it has version {data['version']}, and this release reads {VERSION}"
            )
        body = data["record"]
        if data["format"] != FORMAT or data["sha256"] != _digest(body):
            raise ValueError("its checksum does not match")
        best = body["kept"] and TrialResult(**body["kept"])
        if best and not best.ratio:
            raise ValueError("it keeps a plan that failed")
        trials = tuple(TrialResult(**trial) for trial in body["trials"])
        withdrawn = {plan: float(at) for plan, at in body.get("withdrawn", {}).items()}
        settled, kept_at = bool(body["settled"]), float(body.get("kept_at", 0))
        return TuningRecord(Key(**body["key"]), best, trials, settled, kept_at, withdrawn)
    except (TypeError, LookupError, AttributeError) as error:
        raise ValueError("it is not a tuning record") from error


def _read(path: Path) -> TuningRecord | None:
    try:
        record = decode(json.loads(path.read_bytes()))
        if record.key.file_name != path.name:
            raise ValueError("it belongs under another name")
        return record
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RecursionError) as error:
        found = filetypes.placeholder(path)
        reason = f"it is {found.description}" if found else error
        LOG.warning("skipping the tuning record %s: %s", path, reason)
        return None


def find(key: Key) -> TuningRecord | None:
    return _read(config.cache_folder() / key.file_name)


def kept_plan(key: Key) -> tuple[TrialResult, str] | None:
    """Returns the trial that compiles use, and the policy under which it was found."""
    record = find(key)
    return (record.kept, key.policy) if record and record.kept else None


def _all_records() -> list[TuningRecord]:
    with _as_cache_error(f"read {config.cache_folder()}"):
        found = map(_read, sorted(config.cache_folder().glob(_FILES)))
        return sorted(filter(None, found), key=lambda record: dataclasses.astuple(record.key))


@contextlib.contextmanager
def _as_cache_error(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = getattr(error.__cause__ or error, "strerror", None) or error
        raise AutotuneError(
            f"cannot {action}: {reason}",
            code="E_CACHE_IO",
            hints="check the path and the disk; TESSERA_CACHE_DIR moves the cache",
        ) from error


@contextlib.contextmanager
def _write_lock() -> Iterator[Path]:
    """Locks out other writers. Readers need no lock, since each file is replaced whole."""
    folder = config.cache_folder()
    with _as_cache_error(f"write the tuning cache in {folder}"):
        privacy.make_folder(folder)
        privacy.restrict_caches()
        with open(folder / "lock", "a", opener=partial(os.open, mode=0o600)) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield folder


def save(records: Iterable[TuningRecord]) -> None:
    """Merges records into the cache. With none, this only checks that the cache can be written."""
    with _write_lock() as folder:
        for record in records:
            path = folder / record.key.file_name
            if not _is_newer(path):
                older = _read(path)
                merged = older.merged(record) if older else record
                write_text(path, json.dumps(encode(merged)), private=True)


def _is_newer(path: Path) -> bool:
    try:
        decode(json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        return isinstance(error, _NewerVersion)
    return False


def records() -> list[dict[str, Any]]:
    """Returns every record, as the data that its file holds."""
    return [record.as_dict() for record in _all_records()]


def clear() -> int:
    """Removes every record, and returns their number."""
    with _write_lock() as folder:
        paths = list(folder.glob(_FILES))
        for path in (*paths, *folder.glob(privacy.TEMPORARY_NAMES)):  # left by killed writers
            path.unlink()
    return len(paths)


def export(path: str | os.PathLike[str]) -> int:
    """Writes every record to one file, and returns their number."""
    write_export(path, found := _all_records())
    return len(found)


def write_export(path: str | os.PathLike[str], records: Iterable[TuningRecord]) -> None:
    with _as_cache_error(f"write {path_name(path)}"):
        write_text(path, json.dumps([encode(record) for record in records]))


def merge(path: str | os.PathLike[str]) -> int:
    """Adds the records that `export` or a kit wrote, and returns their number."""
    with _as_cache_error(f"read {path_name(path)}"):
        filetypes.refuse_placeholder(path)
        try:
            items = json.loads(Path(path).read_bytes())
        except (ValueError, RecursionError):
            items = None
        if not isinstance(items, list):
            raise OSError("it is not a file of exported tuning records")
    found = []
    for number, item in enumerate(items):
        try:
            found.append(decode(item))
        except ValueError as error:
            LOG.warning("skipping tuning record %d of %s: %s", number, path, error)
    save(found)
    return len(found)
