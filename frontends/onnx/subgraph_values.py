"""Takes values apart into tensors, to carry them out of a branch or round a loop."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from tessera_tvm.frontends.onnx import dynamic_sequences, schemas, sizes
from tessera_tvm.frontends.onnx.dynamic_sequences import Ragged
from tessera_tvm.frontends.ops import narrow
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir.types import Value


@dataclass(frozen=True)
class Form:
    """What is known about a value at compile time, besides the types of its tensors."""

    kind: Literal["tensor", "absent", "list", "ragged"]
    narrow_type: str = ""
    length: int = 0  # of a list
    template: dynamic_sequences.Template = None


class Changed(Exception):
    """The forms that were assumed turned out too narrow, so the body must be traced again."""

    def __init__(self, forms: list[Form]) -> None:
        self.forms = forms


def form_of(value: Any) -> Form:
    if value is None:
        return Form("absent")
    if isinstance(value, list):
        return Form("list", length=len(value))
    if schemas.is_tensor(value):
        return Form("tensor", value.dtype if isinstance(value, narrow.Narrow) else "")
    return Form("ragged", template=value.template if isinstance(value, Ragged) else None)


def _widened(form: Form, value: Any) -> Form:
    found = form_of(value)
    if form.kind == "ragged" and found.kind in ("list", "ragged"):
        return replace(
            form,
            template=dynamic_sequences.merged(form.template, dynamic_sequences.of(value).template),
        )
    if form.kind == "list" and found.kind in ("list", "ragged") and found != form:
        return Form("ragged")
    if found != form:
        raise Unsupported(
            "when only the running model knows a value's type, or whether it is present"
        )
    return form


def flatten(values: Sequence[Any], forms: Sequence[Form]) -> list[Value]:
    """The tensors of values in the given forms. Raises `Changed` if they do not fit."""
    if len(values) != len(forms):
        raise sizes.mismatch(f"a subgraph gives {len(values)} values, and {len(forms)} are needed")
    needed = list(map(_widened, forms, values))
    if needed != list(forms):
        raise Changed(needed)
    tensors = []
    for value, form in zip(values, forms, strict=True):
        if form.kind == "ragged":
            sequence = dynamic_sequences.of(value)
            tensors += [sequence.data, sequence.dims]
        elif form.kind != "absent":
            tensors += value if form.kind == "list" else [narrow.stored(value)]
    return tensors


def restore(tensors: Sequence[Value], forms: Sequence[Form]) -> list[Any]:
    remaining = iter(tensors)

    def value(form: Form) -> Any:
        if form.kind == "ragged":
            return Ragged(next(remaining), next(remaining), form.template)
        if form.kind == "list":
            return list(itertools.islice(remaining, form.length))
        if form.narrow_type:
            return narrow.Narrow(next(remaining), form.narrow_type)
        return None if form.kind == "absent" else next(remaining)

    return list(map(value, forms))
