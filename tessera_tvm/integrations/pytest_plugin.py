"""A pytest plugin with the `assert_compiles` fixture, and a summary of that fixture's failures."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import pytest

from tessera_tvm.base.errors import OptionError
from tessera_tvm.debug.categories import ADVICE

if TYPE_CHECKING:
    from tessera_tvm.debug.report import Report

_PROPERTY = "tessera_failure"


@pytest.fixture
def assert_compiles(request: pytest.FixtureRequest) -> Callable[..., Report]:
    """Fails the test unless a model compiles, runs and matches its reference.

    The fixture takes the arguments of `tessera_tvm.triage`, and returns the report.
    `skip` maps categories to reasons: a failure in one of those categories skips the test.
    """
    from tessera_tvm.debug.triage import triage  # late: every pytest run loads this file

    def check(*arguments: object, skip: Mapping[str, str] | None = None, **options: Any) -> Report:
        __tracebackhide__ = True
        if skip and not (isinstance(skip, Mapping) and set(skip) <= set(ADVICE)):
            hint = f"give a dict of reasons, whose keys are among: {', '.join(ADVICE)}"
            raise OptionError(f"skip cannot be {skip!r}", where="skip", hints=hint)
        report = triage(*arguments, **options)
        if report.ok:
            return report
        if skip and report.category and report.category in skip:
            pytest.skip(f"{skip[report.category]}: {report.message}")
        request.node.user_properties.append((_PROPERTY, f"{report.phase}/{report.category}"))
        raise AssertionError(repr(report))

    return check


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    failures = defaultdict(list)
    for result in terminalreporter.stats.get("failed", ()):
        if kind := dict(getattr(result, "user_properties", ())).get(_PROPERTY):
            failures[kind].append(result.nodeid)
    if failures:
        terminalreporter.section("Tessera failures by phase and category")
    for kind, tests in sorted(failures.items()):
        named = ", ".join(tests[:3]) + ", ..." * (len(tests) > 3)
        terminalreporter.line(f"{len(tests):4} {kind}: {named}")
