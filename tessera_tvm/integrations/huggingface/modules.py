"""The modules of an accelerated model, which have their originals' classes and attributes.

Calling one runs compiled code. A changed config or plain attribute is honoured by compiling again,
and a change to weights, submodules or hooks is refused.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch.nn import Module
from transformers import PreTrainedModel

from tessera_tvm.frontends.torch import internals
from tessera_tvm.integrations.huggingface.copying import ENGINE, TABLES, plain_copies
from tessera_tvm.integrations.huggingface.engine import Engine
from tessera_tvm.integrations.huggingface.programs import Method
from tessera_tvm.integrations.huggingface.read_only import refuse

_ABSENT = object()
_COMPILED_WHOLE = re.compile(r"get_\w+_features")  # other methods call compiled submodules
# These would be refused halfway through, or would hide the refusal in an error of their own.
_REFUSED = re.compile(
    r"load_state_dict|resize_\w+_embeddings|(add|load|set|delete)_adapter|(en|dis)able_adapters"
    r"|init_weights|initialize_weights|gradient_checkpointing_enable|fit|old_fit"
)


class Accelerated(Module):
    """Comes before the original class among the bases of every module of an accelerated model."""

    original_class: ClassVar[type[Module]]

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        """Makes an ordinary module, as slicing a `ModuleList` or `from_pretrained` expects."""
        return cls.original_class(*args, **kwargs)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self.forward(*args, **kwargs)

    def is_traced(self, attribute: str) -> bool:
        """Whether a trace may depend on an attribute."""
        return attribute != "generation_config"

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(getattr(type(self), name, None), property):
            return object.__setattr__(self, name, value)
        if (old := getattr(self, name, _ABSENT)) is value:
            return None
        is_code = any(isinstance(x, torch.Tensor) or callable(x) for x in (old, value))
        is_member = any(name in vars(self)[table] for table in internals.MODULE_TABLES)
        if is_member or name in (*TABLES, ENGINE, "training") or (is_code and self.is_traced(name)):
            _refuse(self, f"assign to {name}")
        is_same = type(old) is type(value) and isinstance(old, int | float | str) and old == value
        vars(self)[name] = value
        if self.is_traced(name) and not is_same:
            engine_of(self).forget()
        return None

    def __delattr__(self, name: str) -> None:
        if isinstance(vars(self).get(name), torch.Tensor):
            _refuse(self, f"delete {name}")
        super().__delattr__(name)
        engine_of(self).forget()

    def train(self, mode: bool = True) -> Self:
        return _refuse(self, "switch to training mode") if mode else self

    def _apply(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Lets `to`, `float` and their like pass if they change nothing."""
        for weight in (*self.parameters(recurse), *self.buffers(recurse)):
            if convert(weight.plain) is not weight.plain:  # type: ignore[attr-defined]
                _refuse(self, "change the dtype, device or layout of the weights")
        return self

    def compile(self, *_: object, **__: object) -> None:
        """Does nothing, since the module is compiled already."""


def engine_of(module: Module) -> Engine:
    return vars(module)[ENGINE]


def _refuse(module: Module, action: str) -> NoReturn:
    refuse(action, engine_of(module).paths[module] or type(module).__name__)


def _call(module: Module, /, *args: object, **kwargs: object) -> object:
    return internals.unpatched_call(module)(*args, **kwargs)


def _compiled(original: Callable[..., object], method: Method) -> Callable[..., object]:
    """Returns a replacement for a method, with the same signature, that runs `method` compiled."""
    formals = list(inspect.signature(original).parameters.values())[1:]
    defaults = {x.name: x.default for x in formals}
    takes_keywords = not any(x.kind in (x.POSITIONAL_ONLY, x.VAR_POSITIONAL) for x in formals)
    names = [x.name for x in formals if takes_keywords and x.kind is x.POSITIONAL_OR_KEYWORD]

    @functools.wraps(original)
    def run(self: Module, /, *args: object, **kwargs: object) -> object:
        # Calls that differ only in how they spell their arguments share their compiled code.
        if len(args) <= len(names) and kwargs.keys().isdisjoint(names[: len(args)]):
            args, kwargs = (), dict(zip(names, args, strict=False)) | kwargs
        given = (x for x in sorted(kwargs) if kwargs[x] is not defaults.get(x, _ABSENT))
        return engine_of(self).run(self, method, args, {name: kwargs[name] for name in given})

    return run


def _refused(name: str) -> Callable[..., NoReturn]:
    return lambda self, *_, **__: _refuse(self, f"call {name}")


def _on_plain_copy(method: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(method)
    def run(self: Module, /, *args: object, **kwargs: object) -> object:
        return method(plain_copies(engine_of(self).root)[self], *args, **kwargs)

    return run


def compiled_members(original: type[Module]) -> dict[str, object]:
    """Returns the methods that an accelerated class has in place of the original's."""
    members: dict[str, object] = {"forward": _compiled(original.forward, _call)}
    for name in dir(original):
        method = inspect.getattr_static(original, name)
        if _REFUSED.fullmatch(name):
            members[name] = _refused(name)
        elif _COMPILED_WHOLE.fullmatch(name) and inspect.isfunction(method):
            members[name] = _compiled(method, method)
    if issubclass(original, PreTrainedModel):  # saving writes to the config
        members["save_pretrained"] = _on_plain_copy(original.save_pretrained)
    return members
