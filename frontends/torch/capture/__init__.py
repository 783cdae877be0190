"""Traces Python code as often as its branches and its state need, and leaves it unchanged."""
