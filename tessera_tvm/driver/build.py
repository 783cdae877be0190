"""Builds an imported model for each target, tuning first if that was asked for."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial

import numpy as np

from tessera_tvm.caching.imported_key import imported_key
from tessera_tvm.caching.lookup import cached
from tessera_tvm.compiler.assemble import assemble
from tessera_tvm.compiler.calibration import calibrate
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.program import Program, Subgraph
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.passes.context import Options
from tessera_tvm.passes.schedule import tuned
from tessera_tvm.runtime import variants
from tessera_tvm.runtime.artifact import Artifact


def build(program: Program, wanted: list[Options], examples: object, is_keyed: bool) -> Artifact:
    """Returns one artifact for all targets. If it `is_keyed`, the caller sees to caching it."""
    artifacts: list[Artifact] = []
    moments = cache(partial(calibrate, program._imported, wanted[0]))  # only a miss needs them
    for options in wanted:
        options = replace(options, whole_model=not isinstance(program, Subgraph))
        artifact = _build_one(program._imported, options, moments, examples, is_keyed)
        artifacts.append(_share_weights(artifact, artifacts))
    return variants.choose(artifacts)


def _build_one(
    imported: ImportedModel,
    options: Options,
    moments: Callable[[], Mapping[int, np.ndarray]],
    examples: object,
    is_keyed: bool,
) -> Artifact:
    if options.opt_level == 3 and tuned.CHOICE not in options.disabled:
        from tessera_tvm.tuning.api import quick_tune

        return quick_tune(imported, replace(options, input_moments=moments()), examples)
    lowering = Lowering(imported, options)

    def make() -> Artifact:
        lowering.context.input_moments = moments()
        return assemble(lowering)

    if is_keyed:
        return make()
    subject = f"the imported graph of {imported.name}"
    found = cached(subject, partial(imported_key, lowering), lambda _: make())
    # The key leaves out how arguments and results nest, which does not affect the code.
    signature = replace(imported.signature, outputs=found.signature.outputs)
    return replace(found, name=imported.name, signature=signature)


def _share_weights(artifact: Artifact, earlier: list[Artifact]) -> Artifact:
    """Makes an artifact use an earlier target's array of weights, if the two are equal."""
    equal = (x.weights for x in earlier if variants.same_bytes(x.weights, artifact.weights))
    return replace(artifact, weights=next(equal, artifact.weights))
