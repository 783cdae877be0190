"""Checks the outside suites against `expected_failures.toml`: a seeded slice, and each in full."""

import importlib
import random
from collections import Counter

import pytest
import torch

from tessera_tvm.frontends.torch import converters, decompose, internals
from tests.suites.__main__ import SUITES
from tests.suites.kit import expected_failures, verdict_of

_QUICK = {"onnx_nodes": 4, "opinfo": 10, "opinfo_symbolic": 4, "architectures": 1}  # groups
_PARTS = 16


def run(name, choose):
    suite = importlib.import_module(f"tests.suites.{name}")
    groups = suite.groups()
    random.Random(0).shuffle(groups)
    found = {x: verdict_of(check) for group in choose(groups) for x, check in suite.cases(group)}
    fit = {x: verdict for x, verdict in found.items() if verdict.kind != "unfit"}
    listed = expected_failures(name)
    assert {x: verdict for x, verdict in fit.items() if verdict.kind != listed.get(x, "pass")} == {}
    assert Counter(x.kind for x in fit.values())["pass"] > 0


@pytest.mark.parametrize("name", _QUICK)
def test_a_slice(name):
    run(name, lambda groups: groups[: _QUICK[name]])


@pytest.mark.slow
@pytest.mark.parametrize("part", range(_PARTS))
@pytest.mark.parametrize("name", SUITES)
def test_in_full(name, part):
    run(name, lambda groups: groups[part::_PARTS])


def test_no_wrong_answer_is_expected():
    assert {x for name in SUITES for x in expected_failures(name).values()} <= {
        "refused",
        "inexact",
    }


def test_every_core_aten_operator_converts():
    packets = (getattr(torch.ops.aten, name) for name in dir(torch.ops.aten))
    operators = [
        getattr(x, name) for x in packets if hasattr(x, "overloads") for name in x.overloads()
    ]
    core = {x for x in operators if torch.Tag.core in x.tags}
    known = {*converters.BUILT_IN, *decompose.DECOMPOSITIONS, *internals.decomposition_table}
    core ^= {
        torch.ops.aten.resize_.default,
        torch.ops.aten.resize.default,
    }  # as it is functionalized
    assert len(core) > 150
    assert {x for x in core - known if not internals.is_composite(x)} == set()
