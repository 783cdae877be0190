"""The parts of ONNX Runtime's Python interface that surround `InferenceSession`."""
