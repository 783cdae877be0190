"""The operators that `tessera_tvm.op` and `tessera_tvm.tensor` export, one family to a file."""
