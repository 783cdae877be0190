"""Calls a compiled model or its reference on a sample, and collects every effect of the call."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tessera_tvm.base.tensors import is_torch, to_numpy, to_torch
from tessera_tvm.runtime.signature import Signature, Tree
from tessera_tvm.runtime.structure import flatten_arguments, parts, rebuilder
from tessera_tvm.verify.compare import Outputs, mismatch, named_outputs
from tessera_tvm.verify.inputs import Arguments, Example, as_arguments, split_example
from tessera_tvm.verify.samples import Sample

Model = Callable[..., object]

# Suffixes for the names of outputs that are not results of the first call.
_MODIFIED, _AFTER, _SECOND = " as modified", " after the call", " of the second call"
_LEAF_KINDS = ("tensor", "number", "complex", "constant")


@dataclass(frozen=True)
class Caller:
    """Gives each call its own arguments, since the model may modify them."""

    signature: Signature
    kind: str  # the front end's name
    example: Example | None  # a PyTorch model's arguments must have the same classes as these

    def __call__(self, model: Model, sample: Sample, is_eager: bool = False) -> Outputs:
        """Returns the results, then the modified inputs. A model with state is called twice."""
        signature = self.signature
        outputs: dict[str, np.ndarray] = {}
        for suffix in ("", _SECOND) if signature.state else ("",):
            args, named = self.arguments(sample, is_eager)
            flat: list[object] = [None] * len(signature.inputs)
            by_name = flatten_arguments(signature.parameters, args, named, flat)
            found = named_outputs(signature, model(*args, **named))
            for n, before in sample.arrays.items():
                after = to_numpy(flat[n]) if is_torch(flat[n]) else flat[n]
                if isinstance(after, np.ndarray) and after.tobytes() != before.tobytes():
                    found[signature.inputs[n].name + _MODIFIED] = after
            if self.kind == "torch":
                found |= self._container_contents(by_name)
            outputs |= {name + suffix: np.array(x) for name, x in found.items()}
        return outputs

    def _container_contents(self, arguments: Mapping[str, object]) -> Outputs:
        """Returns the values in the lists, dicts and caches among the arguments."""
        from tessera_tvm.verify.torch_arguments import contents

        names = (p.name for p in self.signature.parameters if p.tree.kind not in _LEAF_KINDS)
        found = (pair for name in names for pair in contents(arguments[name], name))
        return {path + _AFTER: to_numpy(value) for path, value in found}

    def align(self, outputs: Outputs, other: Outputs, sample: Sample) -> Outputs:
        """Adds to `outputs` the original value of each input that only the other call modified."""
        inputs = {name + _MODIFIED: x for name, x in sample.named_arrays(self.signature).items()}
        aligned = dict(outputs)
        for name in (name for name in other if name not in outputs):
            if (unchanged := inputs.get(name.removesuffix(_SECOND))) is None:
                raise mismatch(f"only one of the model and its reference has {name}")
            aligned[name] = unchanged
        return aligned

    def arguments(self, sample: Sample, is_eager: bool) -> Arguments:
        """Uses the user's own objects where possible, to test their strides and devices too."""
        example, signature = sample.example, self.signature
        needs_copy = is_eager or writes_inputs(signature)
        needs_torch = signature.layouts or any(_has_objects(p.tree) for p in signature.parameters)
        if self.kind == "torch" and (example is not None or needs_torch):
            if example is None or needs_copy:
                example = self._torch_arguments(sample)
        elif needs_copy or self.kind == "language":
            example = None
        if example is None:
            return as_arguments(signature, sample.arrays, to_torch if is_eager else np.asarray)
        return split_example(example)

    def _torch_arguments(self, sample: Sample) -> Example | None:
        """Copies the sample's objects, or else the example's objects with the sample's values."""
        from tessera_tvm.verify.torch_arguments import copy_tensors, with_layout, with_same_strides

        layouts = {layout.input: layout for layout in self.signature.layouts}
        if sample.example is not None and layouts:
            return copy_tensors(sample.example, with_same_strides)
        if sample.example is not None or self.example is None:
            return copy_tensors(sample.example)
        template, parameters, new = copy_tensors(self.example), self.signature.parameters, {}
        flat = [None] * len(self.signature.inputs)
        given = flatten_arguments(parameters, *split_example(template), flat)
        arrays: Any = {n: array.copy() for n, array in sample.arrays.items()}
        for leaf, old in (pair for p in parameters for pair in _tensors_in(p.tree, given[p.name])):
            x = rebuilder(leaf)(arrays, to_torch)
            has_layout = leaf.kind == "tensor" and leaf.value in layouts
            new[id(old)] = with_layout(x, layouts[leaf.value]) if has_layout else x
        return copy_tensors(template, lambda leaf: new.get(id(leaf), leaf))


def writes_inputs(signature: Signature) -> bool:
    """Tells whether a call modifies its arguments. Updates of the model's state do not count."""
    state = dict(signature.state)
    return bool(signature.assignments) or any(n not in state for _, n in signature.updates)


def _tensors_in(tree: Tree, value: object) -> Iterator[tuple[Tree, object]]:
    if tree.kind in ("tensor", "complex"):
        yield tree, value
    elif tree.children:
        for child, part in zip(tree.children, parts(tree, value, ""), strict=True):
            yield from _tensors_in(child, part)


def _has_objects(tree: Tree) -> bool:
    return tree.kind == "object" or any(map(_has_objects, tree.children))
