"""The commands that find out why a model fails. Each result has its text and its exit status."""

from __future__ import annotations

import dataclasses
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from tessera_tvm.base import dumps
from tessera_tvm.base.errors import OptionError, Severity
from tessera_tvm.cli import conflicts, models
from tessera_tvm.cli.arrays import parse_inputs
from tessera_tvm.cli.output import Result
from tessera_tvm.debug.report import PHASES, Report
from tessera_tvm.verify.model_under_test import ModelUnderTest, Source

if TYPE_CHECKING:
    from tessera_tvm.debug.batch import Table
    from tessera_tvm.debug.bisection import Bisection
    from tessera_tvm.debug.cases import DebugCase
    from tessera_tvm.debug.minimize import Reduction

GIT_BAD, GIT_SKIP, GIT_ABORT = 1, 125, 255  # the exit statuses that `git bisect run` knows
_STATUS = {None: 0, "export": 10, "import": 11, "compile": 12, "run": 13, "verify": 14}


def _options(args: Namespace) -> dict[str, object]:
    """Returns the options for `triage`. Bad inputs raise here, and not as a failed model."""
    if parse_inputs(args.input, args.shape) and Path(args.model).is_dir():
        message = "a crash dump or a folder of models takes no --input or --shape"
        raise OptionError(message, hints="name the model's own file")
    given = {name: getattr(args, name) for name in ("threads", "timeout", "tolerance")}
    given["memory_limit"] = args.memory_limit and int(args.memory_limit * 1e6)
    options = models.compile_options(args) | {k: v for k, v in given.items() if v is not None}
    options.pop("extra_passes", None)  # the plugins bring them
    return options | models.sampling_options(args) | {"plugins": args.plugin}


def _open_case(args: Namespace) -> DebugCase:
    """Checks the options. A Python file is run only later, in the child process."""
    from tessera_tvm.debug.cases import open_case

    if Source.of(args.model).is_compiled:
        conflicts.refuse_for_artifact(args)
    case = open_case(args.model, None, _options(args))
    if dumps.is_dump(args.model):
        return case
    model = ModelUnderTest(lambda: models.open_model(args), case.model.sampling)
    return dataclasses.replace(case, model=model)


def _result(found: Report | Table | Bisection | Reduction, status: int) -> Result:
    return {**found.as_dict(), "ok": not status, "text": repr(found), "status": status}


def _git_status(report: Report, wanted: str) -> int:
    """Returns the exit status for `git bisect`, which skips a commit that cannot be judged."""
    if report.phase is None:
        return 0
    if report.category == "environment":
        return GIT_SKIP
    if wanted in ("any", report.phase):
        return GIT_BAD
    return GIT_SKIP if PHASES.index(report.phase) < PHASES.index(wanted) else 0


def triage(args: Namespace) -> Result:
    """Say whether a model works, and if not, in which phase and why."""
    from tessera_tvm.debug.batch import Table, triage_folder, triage_submodules
    from tessera_tvm.debug.triage import triage_case

    found: Report | Table
    models.check_destinations(args, *args.output)
    is_folder = Path(args.model).is_dir() and not dumps.is_dump(args.model)
    if not is_folder and args.components is None:
        found = triage_case(_open_case(args), args.dump)
    elif args.dump:
        raise OptionError("--dump is for one model", hints="triage the one that fails by itself")
    elif is_folder:
        found = triage_folder(args.model, **_options(args))
    else:
        found = triage_submodules(_open_case(args), args.components)
    table = found if isinstance(found, Table) else Table({found.model: found})
    for path in args.output:
        (table if Path(path).suffix.lower() == ".xml" else found).save(path)
    wanted = args.git_bisect
    statuses = (_git_status(x, wanted) if wanted else _STATUS[x.phase] for x in table.values())
    return _result(found, min(filter(None, statuses), default=0))


def bisect(args: Namespace) -> Result:
    """Find the pass and the rewrite behind a failure, and options that avoid it."""
    from tessera_tvm.debug.bisection import bisect_case

    found = bisect_case(_open_case(args))
    return _result(found, _STATUS[found.report.phase])


def reduce(args: Namespace) -> Result:
    """Shrink a failing model, and write a script that reproduces the failure."""
    from tessera_tvm.debug.minimize import minimize_case

    dumps.check_destination(args.output)
    found = minimize_case(_open_case(args), args.budget)
    script, result = found.save(args.output), _result(found, _STATUS[found.report.phase])
    return result | {"script": str(script), "text": f"{result['text']}\nRun: python {script}"}


def doctor(_: Namespace) -> Result:
    """Check the installation, the toolchains and the GPU."""
    from tessera_tvm.debug.doctor import run_checks

    checks, lines = run_checks(), []
    for check in checks:
        state = "ok" if check.severity == Severity.INFO else check.severity.lower()
        first, *rest = check.message.split("\n")
        lines.append(f"{state:<8}{check.name:<16}{first}")
        lines += [f"{'':<24}{line}" for line in (*rest, check.hint) if line]
    status = int(any(check.severity == Severity.ERROR for check in checks))
    found = [dataclasses.asdict(check) for check in checks]
    return {"ok": not status, "checks": found, "text": "\n".join(lines), "status": status}
