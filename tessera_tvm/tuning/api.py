"""`tune`, and the short search of opt level 3."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from tessera_tvm.base import tuning_records
from tessera_tvm.base.display import show
from tessera_tvm.base.errors import AutotuneError, LaunchError, OptionError
from tessera_tvm.base.flags import check_flag
from tessera_tvm.base.logging import LOG
from tessera_tvm.base.target import GpuTarget
from tessera_tvm.compiler.assemble import check_toolchain
from tessera_tvm.compiler.options import check_options
from tessera_tvm.compiler.program import import_model
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.passes.context import Options
from tessera_tvm.passes.schedule import tuned
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.runtime.model import CompiledModel, check_timeout
from tessera_tvm.tuning.feeds import Feeds
from tessera_tvm.tuning.report import is_watched, showing_trials
from tessera_tvm.tuning.session import Session

QUICK_SECONDS = 15.0
_OPTIONS = (
    "opt_level",
    "precision",
    "keep_float32",
    "disabled_passes",
    "extra_passes",
    "threads",
    "guards",
    "emulate",
)


def tune(
    source: Any,
    example_inputs: Any = None,
    *,
    target: Any = "cpu",
    budget: float = 60.0,
    sizes: Mapping[str, int] | Sequence[Mapping[str, int]] | None = None,
    reorder: bool = False,
    rpc: str | None = None,
    kit: str | os.PathLike[str] | None = None,
    verbose: bool = False,
    dynamic_shapes: Any = None,
    timeout: float | None = None,
    **options: Any,
) -> CompiledModel:
    """Compile a model, and search for plans that make it faster. Later compiles use them.

    Ctrl-C keeps what was found, and the next run goes on from there.

    Args:
        budget: The seconds to search for. Compiling and timing the whole model come on top.
        sizes: The values of symbolic sizes to tune at, or several sets of them. By default, the
            example's.
        reorder: Also try plans that add in another order, and so round differently.
        rpc: Measure on "host:port" of a TVM RPC server, or "host:port/key" of a tracker.
        kit: Measure nothing, and write the candidates to this file, to be run on another machine.
        verbose: Print each candidate, and the table of results.
        options: Like the rest, as `compile` takes them.
    """
    check_timeout(timeout)
    check_flag("verbose", verbose)
    session = make_tuner(
        source, example_inputs, dynamic_shapes, sizes, reorder, target=target, **options
    )
    run_tuner(session, budget, rpc, kit, verbose)
    if verbose or is_watched():
        show(session.report.document(verbose), sys.stderr)
    return CompiledModel(session.artifact, options.get("threads"), timeout)


def make_tuner(
    source: Any, examples: Any, dynamic_shapes: Any, sizes: Any, reorder: bool, **options: Any
) -> Session:
    policy = "fast" if check_flag("reorder", reorder) else "stable"
    if unknown := set(options) - {"target", *_OPTIONS}:
        hint = f"from compile, tune takes {', '.join(_OPTIONS)}"
        raise OptionError(f"there is no option {min(unknown)!r}", hints=hint)
    checked = replace(check_options(**options), whole_model=True)
    _check_tunable(checked)
    check_toolchain(checked.target)
    imported = import_model(source, examples, dynamic_shapes=dynamic_shapes)._imported
    feeds = Feeds(imported.signature, examples, sizes)
    return Session(imported, checked, feeds, policy)


def _check_tunable(options: Options) -> None:
    """Refuse the options under which no plan that is found would be used."""
    if options.opt_level < 2:
        raise OptionError("tuning starts from opt level 2", where="opt_level", hints="leave it out")
    if options.numerics != "fast":
        message = f"the {options.numerics} numerics profile uses no tuned plans"
        raise OptionError(message, where="numerics", hints='tune under the "fast" profile')
    if tuned.CHOICE in options.disabled:
        message = f"with {tuned.CHOICE} disabled, no plan that is found would be used"
        raise OptionError(message, where="disabled_passes", hints="leave that name out")


def run_tuner(session: Session, budget: float, rpc: Any, kit: Any, verbose: bool) -> None:
    if isinstance(budget, bool) or not isinstance(budget, Real) or not 0 <= budget < math.inf:
        raise OptionError(
            f"the budget cannot be {budget!r}", where="budget", hints="give seconds, from 0 up"
        )
    if rpc is not None and kit is not None:
        raise OptionError("rpc and kit are two ways to measure elsewhere", hints="give one of them")
    if not isinstance(kit, str | os.PathLike | None):
        raise OptionError(f"{kit!r} is not a path", where="kit", hints="name a file")
    if kit is not None and not (budget and os.path.isdir(os.path.dirname(os.path.abspath(kit)))):
        raise OptionError(
            f"cannot write the kit {os.fspath(kit)}",
            hints="give it a budget, and a folder that exists",
        )
    if kit is not None and not session.tasks:
        message = f"{session.imported.name} has no kernel to tune, so there is no kit to write"
        raise OptionError(message, where="kit", hints="compile it as it is")
    target = session.options.target
    if rpc is not None and (not budget or (isinstance(target, GpuTarget) and target.emulated)):
        hint = "give a budget, and leave emulate out"
        raise OptionError(f"nothing would be measured on {rpc}", where="rpc", hints=hint)
    with showing_trials(budget, verbose) as notify:
        session.tune(float(budget), rpc, kit and os.fspath(kit), notify)


def quick_tune(imported: ImportedModel, options: Options, examples: Any) -> Artifact:
    """Search only for the kernels that have no record. Failing to is no reason not to compile."""
    try:
        feeds = Feeds(imported.signature, examples, None)
    except LaunchError:  # an ONNX model's examples need not be a whole call
        feeds = Feeds(imported.signature, None, None)
    session = Session(imported, options, feeds, "stable")
    session.tasks = [
        x for x in session.tasks if not (tuning_records.find(x.key) or x.record(())).was_tuned
    ]
    try:
        session.tune(QUICK_SECONDS, unmeasured=False)
        if session.report.measured:
            tuning_records.save(
                tuning_records.TuningRecord(task.key, quick_tuned=True) for task in session.tasks
            )
    except AutotuneError as error:
        LOG.warning("compiling without a search: %s", error)
    return session.artifact
