"""Finds out why a model fails, by triage, bisection and test case reduction.

Everything here is built on a trial (`trial.py`): one attempt to compile and verify a `DebugCase`
(`cases.py`) in a child process, whose result is always a `Report`.
"""
