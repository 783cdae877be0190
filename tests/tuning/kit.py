"""Small models to tune, and ways to interfere with their kernels."""

import dataclasses

from tvm.relax import const
from tvm.relax import op as R

from tessera_tvm.schedules.families import FAMILIES
from tessera_tvm.tuning.scheduler import TaskScheduler
from tests.family_kit import patch_family
from tests.relax_kit import module_of, noise

X, WEIGHT = noise(96, 256), noise(256, 384)


def layer(spec=X):
    return module_of(lambda x: R.nn.relu(R.matmul(x, const(WEIGHT))), spec)


def slow_down_default(monkeypatch):
    """Makes the default so slow that almost any other plan wins, however busy the machine is."""
    choose, emit = FAMILIES["matmul"].cpu.choose, FAMILIES["matmul"].cpu.emit

    def slow(call, target):
        return dataclasses.replace(choose(call, target), prefetches=8, parallel=False)

    def repeating(kernel, plan):
        with kernel.e.range(20 if plan.prefetches == 8 else 1):
            emit(kernel, plan)
            kernel.e.prefetch(kernel.results[0], 0)  # so that LLVM keeps every repetition

    patch_family(monkeypatch, "matmul", choose=slow, emit=repeating)


def after_trials(monkeypatch, count, action=None):
    """Ends the search after `count` trials, not by the clock. Returns a list that collects them."""
    tried, original = [], TaskScheduler._round

    def counted(self, state):
        before = len(state.trials)
        original(self, state)
        tried.extend(state.trials[before:])
        if sum(len(x.trials) for x in self.started.values()) >= count:
            action() if action else self.tasks.clear()

    monkeypatch.setattr(TaskScheduler, "_round", counted)
    return tried
