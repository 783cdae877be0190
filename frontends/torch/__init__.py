"""The PyTorch front end: `torch.export`, then our own converter for each ATen operator."""

from tessera_tvm.frontends.torch import converters as _converters  # noqa: F401 (fills the table)
