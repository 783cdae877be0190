"""Makes test inputs, runs a reference on them, and compares a compiled model's results with it.

`values`, `sizes`, `inputs`, `samples` and `compare` need only NumPy and the runtime, so they work
on a machine without TVM. `verification.Verifier` drives the rest.
"""
