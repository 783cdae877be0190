"""Helpers for the tests of kernel families."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
import tvm
from torch.utils import _pytree as pytree

import tessera_tvm as tessera
from tessera_tvm.base.target import resolve
from tessera_tvm.schedules.families import FAMILIES
from tessera_tvm.schedules.plan import fields_of


def patch_family(monkeypatch, name, device="cpu", **changes):
    """Replaces fields of a family's "cpu" or "gpu" implementation."""
    target = resolve("cpu" if device == "cpu" else "cuda:sm_80", 1)
    implementation = dataclasses.replace(FAMILIES[name].on(target), **changes)
    family = dataclasses.replace(FAMILIES[name], **{device: implementation})
    monkeypatch.setitem(FAMILIES, name, family)


def _sample(space):
    """Returns the default plan, the plain one, and those with one knob at an end of its range."""
    default = fields_of(space.default)
    ends = ({name: values[n]} for name, values in space.knobs.items() for n in (0, -1))
    plans = [space.default, space.default.plain(), *(space.plan(default | x, str(x)) for x in ends)]
    return list({str(fields_of(plan)): plan for plan in plans if plan}.values())


def assert_plans_match_reference(name, source, *inputs, target="cpu", tolerance=1e-5):
    """Runs a model that has one kernel of a family with each of a sample of that kernel's plans.

    The results are compared with those of opt level 0, which uses the family's reference.
    """
    program = tessera.import_model(source, None if isinstance(source, tvm.IRModule) else inputs)
    device, options = "cpu", {"target": target}
    if not target.startswith("cpu"):
        device, options["emulate"] = "gpu", True
    expected = pytree.tree_leaves(tessera.compile(program, opt_level=0, **options)(*inputs))
    own, plans = getattr(FAMILIES[name], device), []

    def choose(call, target):
        plans[:] = plans or _sample(own.space(own.choose(call, target), call, target))
        return plans[done]

    with pytest.MonkeyPatch.context() as patch:
        patch_family(patch, name, device, choose=choose)
        for done in itertools.count():
            model = tessera.compile(program, **options)
            assert f"# reason: {plans[done].reason}\n" in model.inspect("schedule")
            for pair in zip(pytree.tree_leaves(model(*inputs)), expected, strict=True):
                wide = [x.double() if isinstance(x, torch.Tensor) else x.astype("f8") for x in pair]
                np.testing.assert_allclose(*wide, tolerance, tolerance, err_msg=str(plans[done]))
            if done + 1 == len(plans):
                break
