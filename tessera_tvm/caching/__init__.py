"""The cache of compiled models. Finding one imports neither TVM, ONNX nor PyTorch.

`lookup.cached` finds or builds a model under a key, whose parts come from `keys` and `files`.
`entries` splits an artifact into code, IR and weights, which `store` keeps as blobs on disk.
"""
