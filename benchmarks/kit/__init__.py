"""The GPU kit: tests and benchmarks that are compiled here, and run on a machine with a GPU."""
