"""Random plans of every space build, and give the default's bits."""

from functools import partial

import pytest
from tvm.relax import const
from tvm.relax import op as R

from tessera_tvm.base.tuning_records import TrialResult
from tessera_tvm.schedules.families.attention import fused_attention
from tessera_tvm.tuning.api import make_tuner
from tessera_tvm.tuning.evaluator import Evaluator
from tessera_tvm.tuning.metaschedule.search import TraceSearch
from tessera_tvm.tuning.runners import open_runner
from tessera_tvm.tuning.strategy import EvolutionarySearch, new_cost_model
from tests.marks import with_slow
from tests.relax_kit import module_of, noise


def model(dtype):
    def run(x, image, q):
        filters = const(noise(3, 3, 8, 40, dtype=dtype), dtype)
        layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
        return (
            R.matmul(x, const(noise(72, 101, dtype=dtype), dtype)),
            R.nn.conv2d(image, filters, padding=1, **layouts),
            fused_attention(q, q, q, scale=0.2, causal=True),
            R.nn.softmax(x),
            R.sum(image, 1),
            R.einsum((x, x), "ik,jk->ij"),
        )

    shapes = (53, 72), (1, 9, 11, 8), (1, 75, 2, 24)
    return module_of(run, *((shape, dtype) for shape in shapes))


def sample(task, count):
    """A random walk, which strays further from the default than a short search does."""
    if task.space.takes_traces:
        return TraceSearch(task, (), count).propose()[-count:]
    strategy, plans = EvolutionarySearch(task, (), new_cost_model(), count), {}
    plan = task.default
    for step in range(400 * count):
        child = strategy._child([plan])
        plan = child if task.space.plan(child) else plan
        if step % 400 == 399:
            plans[TrialResult(plan).identity] = plan
    return list(plans.values())


def problems(module, count, measure, reorder=False, **options):
    tuner, found = make_tuner(module, reorder=reorder, **options), {}
    with open_runner() as runner:
        for task in tuner.tasks:
            calls, plans = partial(task.inputs, model_bytes=0), sample(task, count)
            assert plans, task.key
            evaluator = Evaluator(task, runner, task.build, calls, timeout=600)
            for trial, _ in evaluator.evaluate(plans, measure, seconds=0):
                plan, problem = trial.plan, trial.note
                found[f"{task.family.name} {plan}"] = problem
    assert {"matmul", "convolution", "attention", "rows", "fallback"} <= {
        x.split()[0] for x in found
    }
    return {name: problem for name, problem in found.items() if problem}


@pytest.mark.parametrize("reorder", with_slow([False, True], True))
@pytest.mark.extended
def test_cpu_plans(reorder):
    assert not problems(model("float32"), 2, True, reorder)


@pytest.mark.parametrize("target", with_slow(["cuda:sm_90", "rocm:gfx942"], "rocm:gfx942"))
@pytest.mark.parametrize("emulate", with_slow([False, True], False))
@pytest.mark.extended
def test_gpu_plans(target, emulate):
    assert not problems(model("float16"), 2, emulate, target=target, emulate=emulate)
