"""The `assert_compiles` fixture, and a summary of its failures. pytest finds it by entry point."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import pytest

import tessera_tvm

_PROPERTY = "tessera_failure"


@pytest.fixture
def assert_compiles(request: pytest.FixtureRequest) -> Callable[..., Any]:
    """Triage a model, and fail the test unless it compiles, runs and matches its reference.

    It takes the arguments of `tessera_tvm.triage`, such as `samples`, and returns the report.
    `skip` maps categories to reasons: a failure of one of those skips the test.
    """

    def check(*arguments: Any, skip: dict[str, str] | None = None, **options: Any) -> Any:
        __tracebackhide__ = True
        _check_categories(skip or {})
        report = tessera_tvm.triage(*arguments, **options)
        if report.ok:
            return report
        if skip and report.category in skip:
            pytest.skip(f"{skip[report.category]}: {report.message}")
        request.node.user_properties.append((_PROPERTY, f"{report.phase}/{report.category}"))
        raise AssertionError(repr(report))

    return check


def _check_categories(skip: object) -> None:
    from tessera_tvm.base.errors import OptionError
    from tessera_tvm.debug.categories import ADVICE

    if not isinstance(skip, Mapping) or not set(skip) <= set(ADVICE):
        hint = f"give a dict of reasons, whose keys are among: {', '.join(ADVICE)}"
        raise OptionError(f"skip cannot be {skip!r}", where="skip", hints=hint)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    failures = defaultdict(list)
    for result in terminalreporter.stats.get("failed", ()):
        if kind := dict(getattr(result, "user_properties", ())).get(_PROPERTY):
            failures[kind].append(result.nodeid)
    if failures:
        terminalreporter.section("Tessera failures by phase and category")
    for kind, tests in sorted(failures.items()):
        terminalreporter.line(
            f"{len(tests):4} {kind}: {', '.join(tests[:3])}{', ...' * (len(tests) > 3)}"
        )
