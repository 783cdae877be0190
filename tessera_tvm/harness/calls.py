"""Calls a compiled model or its reference on a sample, and collects all that the call gives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tessera_tvm.harness.compare import Outputs, named_outputs
from tessera_tvm.harness.feeds import Example, as_arguments
from tessera_tvm.harness.samples import Sample
from tessera_tvm.runtime.signature import Signature, Tree
from tessera_tvm.runtime.structure import flatten_arguments
from tessera_tvm.runtime.tensors import is_torch, to_numpy, to_torch

Arguments = tuple[list[Any], dict[str, Any]]
Model = Callable[..., object]

_MODIFIED, _SECOND = " as modified", " of the second call"


class Caller:
    """Gives each call arguments of its own, since the model may change them.

    `example` is a PyTorch model's, whose classes a sample's arguments must have too.
    """

    def __init__(self, signature: Signature, kind: str, example: Example | None) -> None:
        self.signature, self._kind, self._example = signature, kind, example
        self._writes_inputs = writes_inputs(signature)

    def __call__(self, model: Model, sample: Sample, is_eager: bool = False) -> Outputs:
        """The results, then the inputs that it modified. State shows in a second call's results."""
        signature = self.signature
        outputs: dict[str, np.ndarray] = {}
        for suffix in ("", _SECOND)[: 1 + bool(signature.state)]:
            args, named = self.arguments(sample, is_eager)
            flat: list[Any] = [None] * len(signature.inputs)
            flatten_arguments(signature.parameters, args, named, flat)
            found = named_outputs(signature, model(*args, **named))
            for n, before in sample.arrays.items():
                after = to_numpy(flat[n]) if is_torch(flat[n]) else flat[n]
                if isinstance(after, np.ndarray) and after.tobytes() != before.tobytes():
                    found[signature.inputs[n].name + _MODIFIED] = after
            outputs |= {name + suffix: np.array(x) for name, x in found.items()}
        return outputs

    def completed(self, outputs: Outputs, other: Outputs, sample: Sample) -> Outputs:
        """`outputs`, with the unchanged value of each input that only `other` modified."""
        inputs = {self.signature.inputs[n].name + _MODIFIED: x for n, x in sample.arrays.items()}
        missing = (name for name in other if name not in outputs)
        return {**outputs, **{name: inputs[name.removesuffix(_SECOND)] for name in missing}}

    def arguments(self, sample: Sample, is_eager: bool) -> Arguments:
        """The user's own objects where possible, so that their strides and devices are tried."""
        example, copied = sample.example, is_eager or self._writes_inputs
        has_classes = any(_has_classes(p.tree) for p in self.signature.parameters)
        if self._kind == "torch" and (example is not None or has_classes):
            if example is None or copied:
                example = self._tensors(sample)
        elif copied or self._kind == "language":
            example = None
        if example is None:
            return as_arguments(self.signature, sample.arrays, to_torch if is_eager else np.asarray)
        return split(example)

    def _tensors(self, sample: Sample) -> Example | None:
        from torch.utils import _pytree as pytree

        from tessera_tvm.harness.torch_graph import copy_tensors

        if sample.example is not None or self._example is None:
            return copy_tensors(sample.example)
        template, flat = copy_tensors(self._example), [None] * len(self.signature.inputs)
        flatten_arguments(self.signature.parameters, *split(template), flat)
        new = {
            id(flat[n]): to_torch(x.copy()) for n, x in sample.arrays.items() if is_torch(flat[n])
        }
        return pytree.tree_map(lambda leaf: new.get(id(leaf), leaf), template)


def writes_inputs(signature: Signature) -> bool:
    return any(n not in dict(signature.state) for _, n in signature.updates)


def split(example: Example) -> Arguments:
    return ([], dict(example)) if isinstance(example, dict) else (list(example), {})


def _has_classes(tree: Tree) -> bool:
    return tree.kind == "object" or any(map(_has_classes, tree.children))
