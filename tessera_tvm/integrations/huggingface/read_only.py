"""Tensors and tables that refuse every change, since compiled code would never see one."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from tessera_tvm.base import errors
from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.internals import pytree

_WRITES = re.compile(
    r"_?[a-z]\w*_|__(set|setitem|i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|.shift))__"
)
_REQUIRES_GRAD = (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__)  # type: ignore[attr-defined]


def refuse(action: str, where: str = "") -> NoReturn:
    """Raises the error for a change that an accelerated model cannot take."""
    raise errors.RuntimeError(
        f"cannot {action}: an accelerated model is for inference, and its weights are fixed",
        code="E_UNSUPPORTED_OP",
        where=where or "the accelerated model",
        hints="do that to the original model, and then accelerate it again",
    )


class ReadOnlyTensor(torch.Tensor):
    """A weight of an accelerated model. Its views, `.data` among them, are read-only too."""

    plain: torch.Tensor  # an ordinary tensor with the same memory
    path: str  # the name of the weight

    @staticmethod
    def of(plain: torch.Tensor, path: str, is_parameter: bool = False) -> ReadOnlyTensor:
        made = plain.as_subclass(ReadOnlyTensor)
        made.plain, made.path = plain, path
        internals.set_is_parameter(made, is_parameter)
        return made

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "").partition(".")[0]
        if name == "__get__" and not isinstance(fact := function(args[0].plain), torch.Tensor):
            return fact  # a shape, a dtype or a device, which libraries ask for at every call
        first, *rest = itertools.chain(args, kwargs.values())
        if function in _REQUIRES_GRAD and isinstance(first, cls):
            return first if rest == [False] else refuse("train a weight", first.path)
        writes = _WRITES.fullmatch(name) or kwargs.get("inplace")
        for target in _weights_in((first if writes else None, kwargs.get("out"))):
            refuse("write to a weight", target.path)
        paths = {internals.storage_id(x.plain): x.path for x in _weights_in((args, kwargs))}
        args, kwargs = pytree.tree_map_only(cls, lambda x: x.plain, (args, kwargs))

        def guarded(value: object) -> object:
            if isinstance(value, np.ndarray) and not value.flags.owndata:
                value.flags.writeable = False
            if isinstance(value, torch.Tensor) and internals.has_storage(value):
                path = paths.get(internals.storage_id(value))
                return value if path is None else cls.of(value, path)
            return value

        result = function(*args, **kwargs)
        is_several = type(result) in (tuple, list) and name != "tolist"
        return pytree.tree_map(guarded, result) if is_several else guarded(result)

    def __dlpack__(self, **options: Any) -> object:
        return self.plain.clone().__dlpack__(**options)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self._as_ordinary(self.plain.clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_ordinary(self.plain).__reduce_ex__(protocol)

    def _as_ordinary(self, values: torch.Tensor) -> torch.Tensor:
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(values, requires_grad=False) if is_parameter else values


def _weights_in(values: object) -> list[ReadOnlyTensor]:
    return [x for x in pytree.tree_leaves(values) if isinstance(x, ReadOnlyTensor)]


class ReadOnlyTable(dict[Any, Any]):
    """One of the dicts in which a module keeps its submodules, its weights or its hooks."""

    def __init__(self, contents: Mapping[Any, Any], name: str, path: str) -> None:
        super().__init__(contents)
        self._name, self._path = name, path

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        kind = "hooks" if "hook" in self._name else self._name.strip("_")
        refuse(f"add, replace or remove {kind}", self._path)

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse
