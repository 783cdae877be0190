"""Implements `tune` and the quick search of opt level 3, and checks their options."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tvm.s_tir.meta_schedule import Database

from tessera_tvm.base import tuning_records
from tessera_tvm.base.display import show
from tessera_tvm.base.errors import AutotuneError, LaunchError, OptionError
from tessera_tvm.base.logging import LOG
from tessera_tvm.base.options import check_flag, check_names, check_number
from tessera_tvm.base.target import GpuTarget
from tessera_tvm.base.tuning_records import TuningRecord
from tessera_tvm.compiler.assemble import check_toolchain
from tessera_tvm.compiler.options import OPTION_NAMES, check_options
from tessera_tvm.compiler.program import import_model
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.passes.context import Options
from tessera_tvm.passes.schedule import tuned
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.runtime.model import CompiledModel, check_timeout
from tessera_tvm.tuning.database import open_database
from tessera_tvm.tuning.inputs import TuningInputs
from tessera_tvm.tuning.report import is_interactive, trial_progress
from tessera_tvm.tuning.tuner import Tuner

QUICK_SECONDS = 15.0


def tune(
    source: object,
    example_inputs: object = None,
    *,
    target: object = "cpu",
    budget: float = 60.0,
    sizes: Mapping[str, int] | Sequence[Mapping[str, int]] | None = None,
    reorder: bool = False,
    database: Database | str | os.PathLike[str] | None = None,
    rpc: str | None = None,
    kit: str | os.PathLike[str] | None = None,
    verbose: bool = False,
    dynamic_shapes: object = None,
    timeout: float | None = None,
    **options: Any,
) -> CompiledModel:
    """Compiles a model, and searches for plans that make it faster. Later compiles use them.

    Ctrl-C keeps the results so far, and the next run resumes from them.

    Args:
        budget: The seconds to search for. Compiling and timing the whole model come on top.
        sizes: The values of symbolic sizes to tune at, or several sets of them. By default, the
            example's.
        reorder: Also try plans that sum in another order, and so round differently.
        database: A MetaSchedule database, or the folder of a JSON one, whose records are applied
            and to which the results are added. By default, that of an enclosing `with` block.
        rpc: Measure on "host:port" of a TVM RPC server, or "host:port/key" of a tracker.
        kit: Measure nothing, and write the candidates to this file, to be run on another machine.
        verbose: Print each candidate, and the table of results.
        options: Further options of `compile`. The remaining arguments are also as in `compile`.
    """
    check_timeout(timeout)
    check_flag("verbose", verbose)
    tuner = make_tuner(
        source, example_inputs, dynamic_shapes, sizes, reorder, database, target=target, **options
    )
    run_tuner(tuner, budget, rpc, kit, verbose)
    if verbose or is_interactive():
        show(tuner.report.document(verbose), sys.stderr)
    return CompiledModel(tuner.artifact, options.get("threads"), timeout)


def make_tuner(
    source: object,
    examples: object = None,
    dynamic_shapes: object = None,
    sizes: object = None,
    reorder: bool = False,
    database: object = None,
    **options: Any,
) -> Tuner:
    policy = "fast" if check_flag("reorder", reorder) else "stable"
    check_names(options, OPTION_NAMES)
    checked = replace(check_options(**options), whole_model=True)
    _check_tunable(checked, options)
    check_toolchain(checked.target)
    writer = open_database(database, checked.database)
    checked = replace(checked, database=writer.view if writer else checked.database)
    imported = import_model(source, examples, dynamic_shapes=dynamic_shapes)._imported
    inputs = TuningInputs(imported.signature, examples, sizes)
    return Tuner(imported, checked, inputs, policy, writer)


def _check_tunable(options: Options, given: Mapping[str, object]) -> None:
    """Refuses options under which a compile would ignore tuned plans."""
    if options.opt_level < 2:
        message, hint = "tuning starts from opt level 2", "leave it out"
        if given.get("opt_level") is None:
            message += f", and the enclosing PassContext has level {options.opt_level}"
            hint = "give opt_level=2, or call tune outside that context"
        raise OptionError(message, where="opt_level", hints=hint)
    if options.numerics != "fast":
        message = f"the {options.numerics} numerics profile uses no tuned plans"
        raise OptionError(message, where="numerics", hints='tune under the "fast" profile')
    if tuned.CHOICE in options.disabled:
        message = f"with {tuned.CHOICE} disabled, no plan that is found would be used"
        hint = "leave that name out of disabled_passes, and of a PassContext's disabled_pass"
        raise OptionError(message, where="disabled_passes", hints=hint)


def run_tuner(
    tuner: Tuner, budget: float, rpc: str | None, kit: str | os.PathLike[str] | None, verbose: bool
) -> None:
    check_number("budget", budget, 0)
    if rpc is not None and kit is not None:
        raise OptionError("rpc and kit are two ways to measure elsewhere", hints="give one of them")
    if not isinstance(kit, str | os.PathLike | None):
        raise OptionError(f"{kit!r} is not a path", where="kit", hints="name a file")
    if kit is not None and not (budget and os.path.isdir(os.path.dirname(os.path.abspath(kit)))):
        hint = "give a budget, and a path in a folder that exists"
        raise OptionError(f"cannot write the kit {os.fspath(kit)}", hints=hint)
    if kit is not None and not tuner.tasks:
        message = f"{tuner.imported.name} has no kernel to tune, so there is no kit to write"
        raise OptionError(message, where="kit", hints="compile it as it is")
    if kit is not None and tuner.writer and tuner.writer.is_required:
        hint = "leave it out; once the kit's records are merged, tune with it on the device"
        message = "a kit is measured elsewhere, so the database would get no record"
        raise OptionError(message, where="database", hints=hint)
    target = tuner.options.target
    if rpc is not None and (not budget or (isinstance(target, GpuTarget) and target.emulated)):
        hint = "give a budget, and leave emulate out"
        raise OptionError(f"nothing would be measured on {rpc}", where="rpc", hints=hint)
    with trial_progress(budget, verbose) as notify:
        tuner.tune(float(budget), rpc, None if kit is None else os.fspath(kit), notify)
    if budget and (warning := tuner.report.warning()):
        LOG.warning("%s", warning)


def quick_tune(imported: ImportedModel, options: Options, examples: object) -> Artifact:
    """Briefly tunes the kernels that were never tuned. If that fails, the model still compiles."""
    try:
        inputs = TuningInputs(imported.signature, examples)
    except LaunchError:  # an ONNX model's examples need not cover every input
        inputs = TuningInputs(imported.signature)
    tuner = Tuner(imported, options, inputs, "stable")
    records = {x.key: tuning_records.find(x.key) or TuningRecord(x.key) for x in tuner.tasks}
    tuner.tasks = [x for x in tuner.tasks if not (records[x.key].was_tuned or tuner.kept(x.key))]
    try:
        tuner.tune(QUICK_SECONDS, is_quick=True)
        if tuner.report.measured:
            tuning_records.save(TuningRecord(x.key, quick_tuned=True) for x in tuner.tasks)
    except AutotuneError as error:
        LOG.warning("compiling without a search: %s", error)
    return tuner.artifact
