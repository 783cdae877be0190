"""Finds out whether a model that cannot be exported or imported fails in eager PyTorch too.

Tracing uses fake tensors, which word their errors differently from real ones and skip some checks.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch.fx import Node, map_arg

from tessera_tvm.base.errors import ExportError, Location
from tessera_tvm.frontends.torch.capture.snapshots import Snapshot
from tessera_tvm.frontends.torch.fx.programs import example_of
from tessera_tvm.frontends.torch.internals import OpOverload, is_fake, pytree
from tessera_tvm.frontends.torch.tracing import locations

_ABOUT_DTYPES = re.compile(
    r"dtype|scalar type|input type|not implemented for '|bool", re.IGNORECASE
)


def eager_error(error: Exception, where: Location, inputs: object = ()) -> ExportError:
    """Returns the error for a model that raised `error` in eager PyTorch."""
    text = "\n".join(str(error).strip().partition("\n\n")[0].splitlines()[:6])
    tensors = [x for x in pytree.tree_leaves(inputs) if isinstance(x, torch.Tensor)]
    given = ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in tensors[:8])
    failure = ExportError(
        f"the model fails in eager PyTorch on these inputs: {type(error).__name__}: {text}",
        where=where,
        hints="correct the inputs or the model, until model(*example_inputs) runs"
        + (f"; the inputs are {given}" if given else ""),
    )
    failure.blame = "inputs"
    return failure


def check_call(model: torch.nn.Module, args: Sequence[object], named: Mapping[str, object]) -> None:
    """Calls a model on copies of its inputs, and raises an `ExportError` if it raises."""
    tensors = filter(
        torch.is_tensor, (*pytree.tree_leaves((args, dict(named))), *model.parameters())
    )
    has_other_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    if has_other_ranks or any(x.is_meta or is_fake(x) for x in tensors):
        return  # the call could wait for a rank, or fail for want of values
    copies = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), (args, dict(named)))
    with _state_restored(model), torch.random.fork_rng(devices=[]), torch.no_grad():
        try:
            model(*copies[0], **copies[1])
        except Exception as error:
            raise eager_error(error, locations.of_exception(error, model), copies) from error


@contextmanager
def _state_restored(model: torch.nn.Module) -> Iterator[None]:
    """Undoes a call's changes to Python objects, and to the tensors that are not parameters."""
    objects = Snapshot(model)
    held = {
        id(x): x for x in (*objects.entries.values(), *objects.fixed.values(), *model.buffers())
    }
    tensors = (x for x in held.values() if type(x) is torch.Tensor and not x.is_meta)
    saved = [(x, x.detach().clone()) for x in tensors if x.layout == torch.strided]
    try:
        yield
    finally:
        objects.restore()
        with torch.inference_mode():
            for tensor, before in saved:
                if tensor.shape == before.shape and not _has_same_values(tensor, before):
                    tensor.copy_(before)


def _has_same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(((a == b) | ((a != a) & (b != b))).all())


def has_unchecked_dtypes(node: Node) -> bool:
    """Tests for dtypes that only a real kernel may refuse: mixed in a norm, or bools as numbers."""
    is_norm = "_norm" in node.name
    if not is_norm and torch.Tag.pointwise not in getattr(node.target, "tags", ()):
        return False
    examples = map(example_of, node.all_input_nodes)
    dtypes = {x.dtype for x in examples if isinstance(x, torch.Tensor)}
    return len(dtypes) > 1 if is_norm else dtypes == {torch.bool}


def check_dtypes(node: Node, where: Location) -> None:
    """Runs one ATen operator on zeros, and raises an `ExportError` if it refuses their dtypes."""
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return
    examples = map_arg((node.args, node.kwargs), example_of)
    if not all(x.is_cpu for x in pytree.tree_leaves(examples) if isinstance(x, torch.Tensor)):
        return
    try:
        args, named = pytree.tree_map(_stand_in, examples)
        with torch.random.fork_rng(devices=[]):
            node.target(*args, **named)
    except Exception as error:  # zeros may be refused for their values, which says nothing
        if isinstance(error, RuntimeError) and _ABOUT_DTYPES.search(str(error)):
            raise eager_error(error, where) from error


def _stand_in(example: object) -> object:
    """Returns a real value for a fake one, with the example's sizes for symbolic ones."""
    if isinstance(example, torch.Tensor):
        return torch.zeros([_example_size(n) for n in example.shape], dtype=example.dtype)
    return _example_size(example) if isinstance(example, torch.SymInt) else example


def _example_size(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else size.node.hint or 1
