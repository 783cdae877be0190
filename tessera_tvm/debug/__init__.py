"""Finds out why a model fails: triage, bisection, shrinking, dumps and their reports."""
