"""Adds a user's converter to its front end, or removes it, for the rest of a child process."""

from tessera_tvm.frontends.user_converters import UserConverter


def register(converter: UserConverter) -> None:
    if converter.front_end == "torch":
        from tessera_tvm.frontends.torch import converters, table  # noqa: F401

        table.converts(*converter.operators)(converter.function)
    else:
        from tessera_tvm.frontends.onnx import registry

        registry.converts(*converter.operators, since=converter.since)(converter.function)


def unregister(converter: UserConverter) -> None:
    """Gives the converter's operators their built-in converters back."""
    if converter.front_end == "torch":
        from tessera_tvm.frontends.torch.converters import BUILT_IN
        from tessera_tvm.frontends.torch.table import CONVERTERS

        for op in [op for op in CONVERTERS if str(op) in converter.operators]:
            del CONVERTERS[op]
            CONVERTERS.update({op: BUILT_IN[op]} if op in BUILT_IN else {})
    else:
        from tessera_tvm.frontends.onnx import registry

        for entries in registry._CONVERTERS.values():
            entries[:] = [x for x in entries if x.function is not converter.function]
