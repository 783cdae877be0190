"""Whole models that earlier compilations made for a CPU, by everything that went into them."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import metadata
from pathlib import Path

import tvm

from tessera_tvm.base import PACKAGE, affinity, config, privacy, tuning_records
from tessera_tvm.base.errors import ArtifactError
from tessera_tvm.base.files import atomic_write
from tessera_tvm.base.logging import LOG
from tessera_tvm.base.target import CpuTarget, Target
from tessera_tvm.codegen.link import find_compiler
from tessera_tvm.codegen.object_cache import prune
from tessera_tvm.compiler.assemble import assemble
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import Options
from tessera_tvm.compiler.pass_trace import PassTrace
from tessera_tvm.ir.graph import Graph
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.types import nbytes
from tessera_tvm.ir.weights import Weight
from tessera_tvm.runtime import container
from tessera_tvm.runtime.artifact import Artifact

_MOST_BYTES = 3 << 30
_LARGEST_MODEL = 1 << 30
_FEWEST_OPERATORS = 64  # the passes take no time on fewer
_WATCHING = ("TESSERA_DISABLE_CACHE", "TESSERA_DEBUG_IR", "TESSERA_KEEP_PTX")


def assemble_cached(imported: ImportedModel, options: Options) -> Artifact:
    privacy.restrict_caches()
    if not _is_worth_keeping(imported) or not _is_repeatable(options):
        return assemble(Lowering(imported, options))
    path, state = config.model_folder() / _digest(imported, options), tuning_records.fingerprint()
    if artifact := _find(path, imported, options.target):
        return artifact
    artifact = assemble(lowering := Lowering(imported, options))
    if state == tuning_records.fingerprint():  # or another process has been tuning meanwhile
        _store(path, artifact, lowering)
    return artifact


def _is_worth_keeping(imported: ImportedModel) -> bool:
    size = sum(nbytes(weight.shape, weight.dtype) for weight in imported.weights.values())
    return (
        size <= _LARGEST_MODEL and len(Graph(imported.module["main"]).values) >= _FEWEST_OPERATORS
    )


def _is_repeatable(options: Options) -> bool:
    """Not if the user's own code takes part, or someone wants to see the passes run."""
    outer = tvm.transform.PassContext.current()
    theirs = options.extra_passes, outer.instruments, outer.disabled_pass, outer.config
    watched = any(map(config.is_set, _WATCHING)) or LOG.isEnabledFor(logging.DEBUG)
    return isinstance(options.target, CpuTarget) and not watched and not any(map(len, theirs))


@cache
def _compiler_version() -> str:
    digest, package = hashlib.sha256(), PACKAGE
    for folder, children, names in os.walk(package, followlinks=True):
        children.sort()
        for name in sorted(name for name in names if name.endswith((".py", ".c", ".h", ".def"))):
            digest.update(Path(folder, name).read_bytes())
    return " ".join([digest.hexdigest(), *map(metadata.version, ("apache-tvm", "numpy"))])


def _digest(imported: ImportedModel, options: Options) -> str:
    signature = imported.signature
    with ThreadPoolExecutor(config.usable_cores()) as pool:
        weights = pool.map(affinity.unpinned(Weight.digest), imported.weights.values())
        parts = (
            _compiler_version(),
            find_compiler(options.target.triple),
            sorted(config.tessera_variables().items()),
            tuning_records.fingerprint(),
            sorted(options.disabled),
            [item for item in vars(options).items() if item[0] not in ("disabled", "tuned")],
            (imported.name, imported.sizes_checked, imported.hints),
            (
                signature.inputs,
                signature.outputs,
                signature.symbols,
                signature.state,
                signature.updates,
            ),
            tvm.ir.save_json(imported.module),  # with its places, which errors name
            list(zip(imported.weights, weights, strict=True)),
        )
    return hashlib.sha256("\n".join(map(str, parts)).encode()).hexdigest()


def _store(path: Path, artifact: Artifact, lowering: Lowering) -> None:
    """An entry is an artifact that holds its IR serialized, since printing it takes long."""
    try:
        texts = {"graph": lowering.trace.serialized(lowering.code().sources)}
        privacy.make_folder(path.parent)
        entry = dataclasses.replace(artifact, ir=lambda level: texts.get(level, ""))
        with atomic_write(path, durable=False, private=True) as file:
            container.write_contents(entry, file)
        prune(path.parent, _MOST_BYTES)
    except (OSError, ArtifactError) as error:
        LOG.debug("cannot keep the model in %s: %s", path.parent, error)


def _find(path: Path, imported: ImportedModel, target: Target) -> Artifact | None:
    if not os.path.exists(path):
        return None
    try:
        entry = container.read(path)
    except ArtifactError as error:
        LOG.warning("compiling again, since %s", error.message)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return dataclasses.replace(
        entry,
        signature=dataclasses.replace(imported.signature, outputs=entry.signature.outputs),
        ir=PassTrace(target, stored=entry.ir("graph")),
    )
