"""The PyTorch front end: `torch.export`, then our own converter for each ATen operator.

`export` is the first phase. It has `capture` trace the model, with the hooks in `tracing`, and has
`fx` make each graph functional. `importer` is the second phase, which converts the graphs to Relax
with the `converters` that `table` lists. The first phase and `cache_key` do not import TVM, so a
model that was compiled before is found without it.
"""
