"""ONNX's backend interface. The module itself is a backend too, for `onnx.backend.test`."""

from tessera_tvm.integrations.onnx_backend import (
    Backend,
    BackendRep,
    prepare,
    run_model,
    run_node,
    supports_device,
)

__all__ = ["Backend", "BackendRep", "prepare", "run_model", "run_node", "supports_device"]
