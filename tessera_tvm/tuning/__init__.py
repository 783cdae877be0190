"""Searches for faster kernel plans.

A `Tuner` splits a model into tasks, one for each distinct kernel, and a `TaskScheduler` shares the
time between them. `strategy` proposes the plans of a kernel family, and `metaschedule/` the traces
of a TIR kernel. An `Evaluator` builds, checks and times those. `operators/` tunes a model of one
operator in the same way.
"""
