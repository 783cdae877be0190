"""Tessera behind other tools' interfaces: torch.compile, ONNX, ONNX Runtime, TVM and pytest."""
