"""Finds a compiled model in the cache, or builds and stores it, and logs why it was not found."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

from tessera_tvm.base import hashing, privacy
from tessera_tvm.base.cache import cache_key
from tessera_tvm.base.errors import ArtifactError
from tessera_tvm.base.logging import LOG
from tessera_tvm.caching import entries, keys, writer
from tessera_tvm.caching.keys import Parts, Uncached
from tessera_tvm.caching.store import Json, Store
from tessera_tvm.runtime.artifact import Artifact

if TYPE_CHECKING:
    from tessera_tvm.compiler.pass_trace import PassTrace

_Digests = dict[str, str]  # the digest of each part of a key

# A model within both limits is written at once, since that takes a few milliseconds.
_QUICK_BYTES, _QUICK_SITES = 4 << 20, 32


def cached(subject: str, parts: Callable[[], Parts], build: Callable[[bool], Artifact]) -> Artifact:
    """Returns the artifact that is stored under a key, or else builds it and stores it.

    `parts` gives the key, or raises `Uncached`. It is asked again after `build`, and nothing is
    stored if the answer has changed, as when a file was overwritten meanwhile. `build` is told
    whether there is a key. `subject` names the model in the log, and its last key explains a miss.
    """
    try:
        key = _digests(parts)
    except Uncached as reason:
        LOG.info("%s is not cached, since %s", subject, reason)
        key = None
    if key is None:
        return build(False)
    privacy.restrict_caches()
    writer.wait()
    store = Store()
    if artifact := _find(store, subject, key):
        return artifact
    artifact = build(True)
    try:
        if changed := _differences(key, _digests(parts)):
            raise Uncached(f"{changed} changed while it was compiled")
        _start_storing(store, subject, key, artifact, trace := cast("PassTrace", artifact.ir))
    except (Uncached, OSError) as reason:
        LOG.info("%s is not cached, since %s", subject, reason)
        return artifact
    return replace(artifact, ir=entries.StoredTrace(trace, partial(_remembered_text, key)))


def remembered(question: Parts, answer: Callable[[], Json]) -> Json:
    """Returns `answer()`, or its stored value. It must be plain JSON that `question` decides."""
    try:
        keys.check_enabled()
    except Uncached:
        return answer()
    store, key = Store(), cache_key(question)
    if (known := store.note(key)) is None:
        store.try_add_note(key, known := answer())
    return known


def _remembered_text(key: _Digests, level: str, text: Callable[[], str]) -> str:
    """Keeps the text of an IR level, so that saving the model again needs neither TVM nor LLVM."""
    import base64
    import zlib

    def packed() -> str:
        return base64.b64encode(zlib.compress(text().encode(), 1)).decode()

    question = {"the model": key, "the level": level, **keys.machine()}
    return zlib.decompress(base64.b64decode(remembered(question, packed))).decode()


def _digests(parts: Callable[[], Parts]) -> _Digests:
    keys.check_enabled()
    named = {**parts(), **keys.machine(), "the tuning records": keys.tuning_records()}
    return {name: hashing.digest(repr(value).encode()) for name, value in named.items()}


def _differences(first: _Digests, second: _Digests) -> str:
    return " and ".join(name for name in first | second if first.get(name) != second.get(name))


def _find(store: Store, subject: str, key: _Digests) -> Artifact | None:
    if note := store.note(cache_key(key)):
        store.is_reused = True
        try:
            artifact = entries.read(store, note, partial(_remembered_text, key))
        except ArtifactError as error:
            LOG.warning("compiling again, since %s", error.message)
        except OSError:
            LOG.info("cache miss for %s: a part of its entry has been evicted", subject)
        else:
            LOG.info("cache hit for %s", subject)
            return artifact
    elif LOG.isEnabledFor(logging.INFO):
        LOG.info("cache miss for %s: %s", subject, _why_missed(store, subject, key))
    return None


def _why_missed(store: Store, subject: str, key: _Digests) -> str:
    last = store.note(_history_key(subject))
    if last is None:
        return "it has not been compiled before"
    changed = _differences(last, key)
    return f"{changed} changed" if changed else "its entry has been evicted or was damaged"


def _history_key(subject: str) -> str:
    """Unlike a `cache_key`, this stays the same in another version of Tessera."""
    return hashing.digest(subject.encode(errors="surrogatepass")) * 2


def _start_storing(
    store: Store, subject: str, key: _Digests, artifact: Artifact, trace: PassTrace
) -> None:
    import shutil

    size = artifact.weights.nbytes + sum(x.nbytes for x in artifact.state)
    if 2 * size > store.max_bytes:
        raise Uncached("its weights would take over half of the cache (see TESSERA_CACHE_GB)")
    privacy.make_folder(store.folder)
    if 2 * size > shutil.disk_usage(store.folder).free:
        raise Uncached(f"the disk of {store.folder} is nearly full")

    def write() -> None:
        try:
            note = entries.write(store, artifact, trace)
            store.add_note(cache_key(key), note)
            store.add_note(_history_key(subject), key)
            store.make_room()
        except (OSError, MemoryError) as error:
            store.undo()
            LOG.info("%s is not cached: %s", subject, getattr(error, "message", error))

    if size <= _QUICK_BYTES and len(artifact.sites) <= _QUICK_SITES:
        write()
    else:
        writer.start(write)
