"""Finds out why a model fails: triage, bisection, shrinking and their reports."""
