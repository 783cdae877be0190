"""The walk-through of a kernel family in CONTRIBUTING.md must work as it is written."""

import dataclasses
import re
import sys
import types
from pathlib import Path

import pytest

from tessera_tvm.schedules.families import FAMILIES
from tests.family_kit import assert_plans_match_reference

PAGE = Path(__file__).resolve().parents[1] / "CONTRIBUTING.md"


@pytest.fixture(scope="module")
def example():
    """The names that the page's code defines. The family is registered until the module ends."""
    section = PAGE.read_text().partition("## Add a kernel family")[2]
    family, line, test, gpu = re.findall(r"(?s)```python\n(.*?)```", section)
    module = types.ModuleType(line.split()[1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        for block in (family, line, gpu, test):
            exec(block, vars(module))
        patch.setitem(FAMILIES, "min_max", module.MIN_MAX)
        yield module


def test_the_cpu_kernel(example):
    example.test_it_matches_pytorch({})
    example.test_every_plan_matches_the_reference()


@pytest.mark.slow
def test_the_reference_on_a_gpu_and_then_the_gpu_kernel(example, monkeypatch):
    example.test_it_matches_pytorch({"target": "cuda", "emulate": True})
    gpu = example.with_thread_plan(example._emit_gpu)
    monkeypatch.setitem(FAMILIES, "min_max", dataclasses.replace(example.MIN_MAX, gpu=gpu))
    assert_plans_match_reference("min_max", example.model, example.X, target="cuda")
