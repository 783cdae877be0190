"""The tensor language. Tensors record operators, and compile them when a value is needed."""
