"""Searches for faster kernel plans, with MetaSchedule's cost model and generic rules.

A `Tuner` splits a model into tasks, one for each distinct kernel. A `TaskScheduler` shares the time
between them, an `EvolutionarySearch` proposes each task's candidates, and an `Evaluator` builds,
checks and times those. `operators/` tunes a model of one operator in the same way.
"""
