"""Makes test inputs, runs a reference on them, and compares a compiled model's results with it."""
