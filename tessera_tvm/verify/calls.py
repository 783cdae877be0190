"""Calls a compiled model or its reference on a sample, and collects all that the call gives."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tessera_tvm.base.tensors import is_torch, to_numpy, to_torch
from tessera_tvm.runtime.signature import Signature, Tree
from tessera_tvm.runtime.structure import flatten_arguments, parts, rebuilder
from tessera_tvm.verify.compare import Outputs, mismatch, named_outputs
from tessera_tvm.verify.inputs import Example, as_arguments
from tessera_tvm.verify.samples import Sample

Arguments = tuple[list[Any], dict[str, Any]]
Model = Callable[..., object]

_MODIFIED, _AFTER, _SECOND = " as modified", " after the call", " of the second call"
_LEAVES = ("tensor", "number", "complex", "constant")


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
            given = flatten_arguments(signature.parameters, args, named, flat)
            found = named_outputs(signature, model(*args, **named))
            for n, before in sample.arrays.items():
                after = to_numpy(flat[n]) if is_torch(flat[n]) else flat[n]
                if isinstance(after, np.ndarray) and after.tobytes() != before.tobytes():
                    found[signature.inputs[n].name + _MODIFIED] = after
            found |= self._containers(given)
            outputs |= {name + suffix: np.array(x) for name, x in found.items()}
        return outputs

    def _containers(self, arguments: dict[str, Any]) -> Outputs:
        """What the lists, dicts and caches among the arguments hold after a call."""
        if self._kind != "torch":
            return {}
        from tessera_tvm.verify.torch_arguments import contents

        names = (p.name for p in self.signature.parameters if p.tree.kind not in _LEAVES)
        found = (pair for name in names for pair in contents(arguments[name], name))
        return {path + _AFTER: to_numpy(value) for path, value in found}

    def completed(self, outputs: Outputs, other: Outputs, sample: Sample) -> Outputs:
        """`outputs`, with the unchanged value of each input that only `other` modified."""
        inputs = {self.signature.inputs[n].name + _MODIFIED: x for n, x in sample.arrays.items()}
        completed = dict(outputs)
        for name in (name for name in other if name not in outputs):
            if (unchanged := inputs.get(name.removesuffix(_SECOND))) is None:
                raise mismatch(f"only one of the model and its reference has {name}")
            completed[name] = unchanged
        return completed

    def arguments(self, sample: Sample, is_eager: bool) -> Arguments:
        """The user's own objects where possible, so that their strides and devices are tried."""
        example, copied, signature = sample.example, is_eager or self._writes_inputs, self.signature
        is_plain = not signature.layouts and not any(
            _has_classes(p.tree) for p in signature.parameters
        )
        if self._kind == "torch" and (example is not None or not is_plain):
            if example is None or copied:
                example = self._tensors(sample)
        elif copied or self._kind == "language":
            example = None
        if example is None:
            return as_arguments(signature, sample.arrays, to_torch if is_eager else np.asarray)
        return split(example)

    def _tensors(self, sample: Sample) -> Example | None:
        """A copy of the sample's objects, or of the example's with the sample's values."""
        from tessera_tvm.verify.torch_arguments import copy_tensors, laid_out, with_same_strides

        layouts = {layout.input: layout for layout in self.signature.layouts}
        if sample.example is not None and layouts:
            return copy_tensors(sample.example, with_same_strides)
        if sample.example is not None or self._example is None:
            return copy_tensors(sample.example)
        template, parameters, new = copy_tensors(self._example), self.signature.parameters, {}
        given = flatten_arguments(parameters, *split(template), [None] * len(self.signature.inputs))
        arrays: Any = {n: array.copy() for n, array in sample.arrays.items()}
        for leaf, old in (pair for p in parameters for pair in _tensors_in(p.tree, given[p.name])):
            x = rebuilder(leaf)(arrays, to_torch)
            is_laid_out = leaf.kind == "tensor" and leaf.value in layouts
            new[id(old)] = laid_out(x, layouts[leaf.value]) if is_laid_out else x
        return copy_tensors(template, lambda leaf: new.get(id(leaf), leaf))


def _tensors_in(tree: Tree, value: object) -> Iterator[tuple[Tree, object]]:
    if tree.kind in ("tensor", "complex"):
        yield tree, value
    elif tree.children:
        for child, part in zip(tree.children, parts(tree, value, ""), strict=True):
            yield from _tensors_in(child, part)


def writes_inputs(signature: Signature) -> bool:
    state = dict(signature.state)
    return bool(signature.assignments) or any(n not in state for _, n in signature.updates)


def split(example: Example) -> Arguments:
    return ([], dict(example)) if isinstance(example, dict) else (list(example), {})


def _has_classes(tree: Tree) -> bool:
    return tree.kind == "object" or any(map(_has_classes, tree.children))
