"""Traces a Python model once for each branch and state that it has, and leaves it unchanged.

`torch.export` records one call, and freezes whatever Python decided or kept. `search` therefore has
`call_tracer` export several calls, `traces` turns each into a case, and `merging` reduces the
cases.
"""
