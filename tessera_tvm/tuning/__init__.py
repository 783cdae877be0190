"""Searches for faster kernel plans. docs/tuning.md says which parts are MetaSchedule's.

A `Tuner` splits a model into tasks, one for each distinct kernel. A `TaskScheduler` shares the time
between them, a strategy proposes each task's candidates, and an `Evaluator` builds, checks and
times those. `Verdicts` keeps and withdraws plans, in the cache and in a MetaSchedule database.
`operators/` tunes a model of one operator in the same way.
"""
