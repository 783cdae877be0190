import re
from pathlib import Path

import pytest

import tessera_tvm as tessera
from tessera_tvm.debug.categories import ADVICE
from tessera_tvm.debug.report import PHASES
from tests.debug.faults import FAULTS
from tests.marks import with_slow

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", FAULTS)
def test_triage(name, monkeypatch, time_runs_out_at_a_hang):
    fault = FAULTS[name]
    source, inputs, options = fault.build(monkeypatch)
    report = tessera.triage(source, inputs, **options)
    found = report.phase, report.category, report.code, report.pass_name
    assert found == (fault.phase, fault.category, fault.code, fault.pass_name), report.to_markdown()
    assert report.hints and not report.ok


BISECTED = [name for name, fault in FAULTS.items() if fault.culprit or fault.workaround]
QUICK = {"wrong_rewrite", "pass_makes_nan", "kernel_crashes"}


@pytest.mark.parametrize("name", with_slow(BISECTED, extended=set(BISECTED) - QUICK))
def test_bisect(name, monkeypatch):
    fault = FAULTS[name]
    source, inputs, options = fault.build(monkeypatch)
    found = tessera.bisect(source, inputs, **options)
    assert (found.culprit, found.workaround) == (fault.culprit or fault.pass_name, fault.workaround)


def test_the_corpus_covers_every_phase_and_category():
    assert {fault.phase for fault in FAULTS.values()} == set(PHASES)
    assert {fault.category for fault in FAULTS.values()} == set(ADVICE)


def codes_in(*patterns):
    files = (
        file for pattern in patterns for file in ROOT.glob(pattern) if file.name != "errors.py"
    )
    return {code for file in files for code in re.findall(r"[\"`](E_[A-Z_]+)\b", file.read_text())}


def test_every_code_is_listed_explained_and_provoked():
    listed = tessera.errors.CODES - {tessera.errors.TESSERA_OK}
    raised = codes_in(*(f"{top}/**/*.py" for top in ("tessera_tvm", "frontends", "passes")))
    assert raised <= listed == codes_in("docs/errors.md")
    assert raised <= codes_in("tests/**/*.py")
