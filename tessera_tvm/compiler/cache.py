"""Caches whole compiled models for CPUs, under a key that covers everything that affects them."""

import dataclasses
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import tvm

from tessera_tvm.base import affinity, config, privacy, tuning_records
from tessera_tvm.base.cache import DiskCache, cache_key
from tessera_tvm.base.logging import LOG
from tessera_tvm.base.target import CpuTarget
from tessera_tvm.codegen.link import find_compiler
from tessera_tvm.compiler.assemble import assemble
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.pass_trace import PassTrace
from tessera_tvm.ir.graph import Graph
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.weights import Weight
from tessera_tvm.passes.context import Options
from tessera_tvm.runtime import container
from tessera_tvm.runtime.artifact import Artifact

_MODELS = DiskCache(config.model_folder, 3 << 30)
_MAX_WEIGHT_BYTES = 1 << 30
_MIN_OPERATORS = 64  # with fewer, the passes take hardly any time
_BYPASS_VARIABLES = ("TESSERA_DISABLE_CACHE", "TESSERA_DEBUG_IR", "TESSERA_KEEP_PTX")


def assemble_cached(imported: ImportedModel, options: Options) -> Artifact:
    """Returns the model's artifact from the cache, or else compiles it and stores it there."""
    privacy.restrict_caches()
    if not _is_worth_caching(imported) or not _may_skip_passes(options):
        return assemble(Lowering(imported, options))
    key, records = _model_key(imported, options), tuning_records.fingerprint()
    if entry := _MODELS.find(key, container.read):
        signature = dataclasses.replace(imported.signature, outputs=entry.signature.outputs)
        trace = PassTrace(options.target, serialized=entry.ir("graph"))
        return dataclasses.replace(entry, signature=signature, ir=trace)
    artifact = assemble(lowering := Lowering(imported, options))
    if records == tuning_records.fingerprint():  # if not, another process has tuned meanwhile
        # Printing the IR is slow, so the entry holds the serialized trace as its "graph" text.
        texts = {"graph": lowering.trace.serialize(lowering.code().cpu_tir)}
        entry = dataclasses.replace(artifact, ir=lambda level: texts.get(level, ""))
        _MODELS.store(key, partial(container.write_contents, entry))
    return artifact


def _is_worth_caching(imported: ImportedModel) -> bool:
    operators = len(Graph(imported.module["main"]).values)
    return imported.weights.nbytes() <= _MAX_WEIGHT_BYTES and operators >= _MIN_OPERATORS


def _may_skip_passes(options: Options) -> bool:
    """The passes must run if the user's own code takes part in them, or someone observes them."""
    outer = tvm.transform.PassContext.current()
    custom = options.extra_passes, outer.instruments, outer.disabled_pass, outer.config
    observed = any(map(config.is_set, _BYPASS_VARIABLES)) or LOG.isEnabledFor(logging.DEBUG)
    return isinstance(options.target, CpuTarget) and not observed and not any(map(len, custom))


def _model_key(imported: ImportedModel, options: Options) -> str:
    signature = imported.signature
    with ThreadPoolExecutor(config.usable_cores()) as pool:
        digests = pool.map(affinity.unpinned(Weight.digest), imported.weights.values())
        return cache_key(
            find_compiler(options.target.triple),
            sorted(config.tessera_variables().items()),
            tuning_records.fingerprint(),
            sorted(options.disabled),
            [item for item in vars(options).items() if item[0] not in ("disabled", "tuned")],
            (imported.name, imported.sizes_checked, imported.hints),
            (signature.inputs, signature.outputs, signature.symbols),
            (signature.state, signature.updates),
            tvm.ir.save_json(imported.module),  # includes the source locations that errors show
            list(zip(imported.weights, digests, strict=True)),
        )
