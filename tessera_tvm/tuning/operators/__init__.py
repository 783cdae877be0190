"""Tunes a single operator, with candidates that the user gives."""
