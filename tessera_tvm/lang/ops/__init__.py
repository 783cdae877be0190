"""The operators that `tessera_tvm.op` offers, a family to a file."""
