"""Turns PyTorch's exceptions from tracing into errors with a source line and a hint."""

from collections.abc import Iterator
from contextlib import contextmanager

from tessera_tvm.base.errors import ExportError, TesseraError
from tessera_tvm.frontends.torch.tracing import locations

# Each key is text to look for in PyTorch's message, or in the name of its exception class.
_HINTS = {
    "data-dependent": "Python cannot branch or loop on a tensor's value in an exported model: "
    "use torch.where, torch.cond or torch.while_loop, or state what holds with torch._check",
    "dynamic_shapes": "dynamic_shapes needs one entry for each input, as in torch.export.export",
    "register it as buffer": "compile the module itself, or keep a tensor that the exported "
    "program changes in a registered buffer",
    "numpy": "NumPy cannot be traced: use torch operators inside the model",
    "not a known type": "return tensors, in tuples, lists, dicts or dataclasses; for a Hugging "
    "Face model, pass use_cache=False",
}
_DEFAULT_HINT = "check that torch.export.export accepts the model, and rewrite what it refuses"


def export_error(what: str, error: Exception) -> ExportError:
    """Wraps one of PyTorch's exceptions, cut down to its first paragraph."""
    text = f"{type(error).__name__}: {str(error).strip()}"
    hints = [hint for sign, hint in _HINTS.items() if sign in text][:1] or [_DEFAULT_HINT]
    summary = "\n".join(text.partition("\n\n")[0].splitlines()[:6])
    return ExportError(f"{what}: {summary}", where=locations.of_exception(error), hints=hints)


@contextmanager
def as_export_error(what: str) -> Iterator[None]:
    """Reports whatever the model's code or PyTorch raises as an `ExportError`, with its cause."""
    try:
        yield
    except TesseraError:
        raise
    except Exception as error:
        raise export_error(what, error) from error
