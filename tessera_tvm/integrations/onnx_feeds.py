"""Checks the feed of an ONNX model, and turns it into the arrays that compiled code takes."""

import sys
from collections.abc import Mapping, Sequence

import numpy as np

from tessera_tvm.base.errors import LaunchError
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.frontends.onnx.forms import MAX_ELEMENT_RANK, Form, Template
from tessera_tvm.integrations.onnx_interface import Input

Value = np.ndarray | list[np.ndarray] | None  # a tensor, a sequence or an absent optional


def invalid_argument(problem: str, where: str, hint: str) -> LaunchError:
    return LaunchError(problem, code="E_LAUNCH_INVALID_ARGUMENT", where=where, hints=hint)


class Feed:
    """The values of one call. As in ONNX Runtime, None under any name stands for no value.

    `arrays` are the arguments of the compiled model, and `forms` describes the inputs that are
    sequences or absent. With `packs`, a sequence is packed if its elements have one rank.
    """

    def __init__(
        self, inputs: Mapping[str, Input], given: Mapping[str, object], packs: bool = True
    ) -> None:
        self._inputs = inputs
        self.arrays: dict[str, np.ndarray] = {}
        self.forms: dict[str, Form] = {}
        if not isinstance(given, Mapping):
            raise self._wrong(f"the feed must be a dict, but it is a {type(given).__name__}")
        for name, value in given.items():
            if name not in inputs and value is not None:
                raise self._wrong(f"the model has no input named {name!r}")
        for name, declared in inputs.items():
            if (value := given.get(name)) is None:
                if declared.role != "required":
                    continue
                if name not in given and not declared.is_optional:
                    raise self._wrong(f"the feed lacks the input {name!r}")
                if declared.is_read and not declared.is_optional:
                    raise self._wrong(f"the feed has None for {name!r}, which the model needs")
                self.forms[name] = Form("absent")
            elif declared.is_sequence:
                elements = self._elements(declared, value)
                self.forms[name] = form = _form_of(declared, elements, packs)
                self.arrays |= form.arrays(name, elements)
            else:
                self.arrays[name] = self._array(declared, value)

    def names_disagree(self) -> bool:
        """Tests whether the feed gives different sizes to dimensions that share a name.

        Exporters often give one name to sizes that differ, and other runtimes accept that.
        """
        tensors = ((self._inputs[n], x) for n, x in self.arrays.items() if n in self._inputs)
        pairs = (p for declared, x in tensors for p in zip(declared.shape, x.shape, strict=False))
        sizes = {(dim, size) for dim, size in pairs if isinstance(dim, str)}
        return len(sizes) > len(dict(sizes))

    def _array(self, declared: Input, value: object) -> np.ndarray:
        """Converts a fed value. Python numbers and lists take the input's dtype; arrays do not."""
        if isinstance(value, getattr(sys.modules.get("onnx"), "TensorProto", ())):
            return sys.modules["onnx"].numpy_helper.to_array(value)
        is_untyped = type(value) in (list, tuple, bool, int, float)
        dtype = numpy_dtype(declared.dtype) if declared.dtype and is_untyped else None
        try:
            return np.asarray(value, dtype)
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise self._wrong(f"input {declared.name!r} is not an array: {error}") from None

    def _elements(self, declared: Input, value: object) -> list[np.ndarray]:
        name, hint = declared.name, f"give a list of {declared.dtype} arrays"
        if not isinstance(value, list | tuple):
            problem = f"input {name!r} is a sequence, but a {type(value).__name__} was given"
            raise invalid_argument(problem, "the feed", hint)
        elements = [self._array(declared, x) for x in value]
        if wrong := [x.dtype for x in elements if x.dtype.name != declared.dtype]:
            problem = f"input {name!r} must have dtype {declared.dtype}, but it holds {wrong[0]}"
            raise LaunchError(problem, code="E_LAUNCH_INVALID_DTYPE", where="the feed", hints=hint)
        return elements

    def _wrong(self, problem: str) -> LaunchError:
        required = (x.name for x in self._inputs.values() if x.role == "required")
        hint = f"give a NumPy array for each of: {', '.join(required)}"
        return invalid_argument(problem, "the feed", hint)


def _form_of(declared: Input, elements: Sequence[np.ndarray], packs: bool) -> Form:
    ranks = {x.ndim for x in elements} or {1 if declared.is_unranked else len(declared.shape)}
    dtype, rank = declared.dtype or "", max(ranks)
    if packs and len(ranks) == 1 and rank <= MAX_ELEMENT_RANK:
        return Form("packed", dtype, (_template(declared, rank, elements),))
    return Form("list", dtype, tuple(_template(declared, x.ndim, [x]) for x in elements))


def _template(declared: Input, rank: int, elements: Sequence[np.ndarray]) -> Template:
    """Keeps the declared sizes that all `elements` have. ONNX Runtime does not insist on any."""
    stated = declared.shape if len(declared.shape) == rank else [None] * rank
    return tuple(
        size if isinstance(size, int) and all(x.shape[axis] == size for x in elements) else None
        for axis, size in enumerate(stated)
    )
