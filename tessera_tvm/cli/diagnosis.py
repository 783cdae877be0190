"""The commands that find out why a model fails. Each gives its text, and its exit status."""

from __future__ import annotations

import dataclasses
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tessera_tvm.base import dumps
from tessera_tvm.base.errors import OptionError, Severity
from tessera_tvm.cli import conflicts
from tessera_tvm.cli.arrays import parse_feeds
from tessera_tvm.cli.commands import (
    check_destination,
    compile_options,
    open_model,
    sampling_options,
)
from tessera_tvm.cli.report import Facts
from tessera_tvm.debug.sources import Source

if TYPE_CHECKING:
    from tessera_tvm.debug.report import Report
    from tessera_tvm.debug.settings import Settings
    from tessera_tvm.debug.subject import Subject

STATUS = {None: 0, "export": 10, "import": 11, "compile": 12, "run": 13, "verify": 14}
_GIT_BAD, _GIT_SKIP = 1, 125


def _options(args: Namespace) -> dict[str, Any]:
    given = {name: getattr(args, name) for name in ("threads", "timeout", "tolerance")}
    given["memory_limit"] = args.memory_limit and int(args.memory_limit * 1e6)
    options = compile_options(args) | {k: v for k, v in given.items() if v is not None}
    options.pop("extra_passes", None)  # the plugins bring them
    return options | sampling_options(args) | {"plugins": args.plugin}


def _open(args: Namespace) -> tuple[Subject, Settings]:
    """A Python file is run later, in the child."""
    from tessera_tvm.debug.replay import open_subject
    from tessera_tvm.debug.subject import Subject

    _check_inputs(args)
    if is_artifact := Source.of(args.model, None, None).is_compiled:
        conflicts.refuse_for_artifact(args)
    subject, settings = open_subject(args.model, None, _options(args))
    if not dumps.is_dump(args.model):
        subject = Subject(Path(args.model).name, lambda: open_model(args), subject.sampling)
        subject.is_artifact = is_artifact
    return subject, settings


def _check_inputs(args: Namespace) -> None:
    """A wrong option must not look like a failure of the model."""
    if parse_feeds(args.input, args.shape) and Path(args.model).is_dir():
        raise OptionError(
            "a crash dump or a folder of models takes no --input or --shape",
            hints="name the model's own file",
        )


def _facts(result: Any, status: int) -> Facts:
    return {**result.as_dict(), "ok": not status, "text": repr(result), "status": status}


def _git_status(report: Report, wanted: str) -> int:
    """A commit that cannot show whether it has the fault is skipped."""
    from tessera_tvm.debug.report import PHASES

    if report.phase is None:
        return 0
    if report.category == "environment":
        return _GIT_SKIP
    if wanted in ("any", report.phase):
        return _GIT_BAD
    return _GIT_SKIP if PHASES.index(report.phase) < PHASES.index(wanted) else 0


def triage(args: Namespace) -> Facts:
    """Say whether a model works, and if not, in which phase and why."""
    from tessera_tvm.debug import batch
    from tessera_tvm.debug.triage import examine

    result: Any
    _check_inputs(args)
    for path in args.output:
        check_destination(path, args)
    is_folder = Path(args.model).is_dir() and not dumps.is_dump(args.model)
    if not is_folder and args.components is None:
        result = examine(*_open(args), args.dump)
        reports = [result]
    elif args.dump:
        raise OptionError("--dump is for one model", hints="triage the one that fails by itself")
    else:
        if is_folder:
            result = batch.triage_folder(args.model, **_options(args))
        else:
            result = batch.components(*_open(args), args.components)
        reports = list(result.values())
    for path in args.output:
        is_junit = Path(path).suffix.lower() == ".xml" and not isinstance(result, batch.Table)
        (batch.Table({result.model: result}) if is_junit else result).save(path)
    statuses = (
        _git_status(r, args.git_bisect) if args.git_bisect else STATUS[r.phase] for r in reports
    )
    return _facts(result, min(filter(None, statuses), default=0))


def bisect(args: Namespace) -> Facts:
    """Find the pass and the rewrite behind a failure, and options that avoid it."""
    from tessera_tvm.debug.bisection import search

    result = search(*_open(args))
    return _facts(result, STATUS[result.report.phase])


def reduce(args: Namespace) -> Facts:
    """Shrink a failing model, and write a script that reproduces the failure."""
    from tessera_tvm.debug.minimize import shrink

    dumps.check_destination(args.output)
    result = shrink(*_open(args), args.budget)
    script, facts = result.save(args.output), _facts(result, STATUS[result.report.phase])
    return facts | {"script": str(script), "text": f"{facts['text']}\nRun: python {script}"}


def doctor(_: Namespace) -> Facts:
    """Check the installation and the tool chains."""
    from tessera_tvm.debug.doctor import examine

    checks, lines = examine(), []
    for check in checks:
        state = "ok" if check.severity == Severity.INFO else check.severity.lower()
        lines.append(f"{state:<8}{check.name:<16}{check.message}")
        lines += [f"{'':<24}{check.hint}"] if check.hint else []
    status = int(any(check.severity == Severity.ERROR for check in checks))
    found = [dataclasses.asdict(check) for check in checks]
    return {"ok": not status, "checks": found, "text": "\n".join(lines), "status": status}
