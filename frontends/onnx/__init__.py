"""The ONNX front end. `importer.import_onnx` is its entry point."""
