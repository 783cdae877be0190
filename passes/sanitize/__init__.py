"""The required Graph IR passes: they canonicalize operators, repair TVM's gaps and add guards."""
