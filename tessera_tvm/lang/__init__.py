"""The tensor language. Tensors record operators, and compile them when a value is needed."""

from tessera_tvm.lang.ops import methods

methods.attach()
