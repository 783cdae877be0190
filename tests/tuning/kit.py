"""Small models to tune, and ways to interfere with their kernels."""

import dataclasses

from tvm.relax import const
from tvm.relax import op as R

from tessera_tvm.schedules.families import FAMILIES
from tessera_tvm.tuning.search import Search
from tests.family_kit import patch_family
from tests.relax_kit import module_of, noise

X, WEIGHT = noise(96, 256), noise(256, 384)


def layer(spec=X):
    return module_of(lambda x: R.nn.relu(R.matmul(x, const(WEIGHT))), spec)


def start_badly(monkeypatch):
    """With a default so slow that almost any other plan wins, however busy the machine is."""
    choose, emit = FAMILIES["matmul"].cpu.choose, FAMILIES["matmul"].cpu.emit

    def slow(call, target):
        return dataclasses.replace(choose(call, target), prefetches=8, parallel=False)

    def repeating(kernel, plan):
        with kernel.e.range(20 if plan.prefetches == 8 else 1):
            emit(kernel, plan)
            kernel.e.prefetch(kernel.results[0], 0)  # so that LLVM keeps every repetition

    patch_family(monkeypatch, "matmul", choose=slow, emit=repeating)


def after_trials(monkeypatch, count, action=None):
    """End the search by its number of candidates, not by the clock. Returns those that it tried."""
    tried, original = [], Search._round

    def counted(self, progress):
        before = len(progress.trials)
        original(self, progress)
        tried.extend(progress.trials[before:])
        if sum(len(x.trials) for x in self.started.values()) >= count:
            action() if action else self.tasks.clear()

    monkeypatch.setattr(Search, "_round", counted)
    return tried
