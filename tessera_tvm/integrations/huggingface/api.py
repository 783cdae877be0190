"""`accelerate`, which checks what it is given and its options before it copies anything."""

from __future__ import annotations

import copy
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar, cast

from tessera_tvm.base.errors import ExportError
from tessera_tvm.base.options import check_names
from tessera_tvm.driver.request import OPTIONS, Request

if TYPE_CHECKING:
    from torch.nn import Module

T = TypeVar("T")

_LIBRARY_HOOKS = ("torch.nn.utils.", "transformers.")  # such as weight norm and hidden states


def accelerate(thing: T, /, **options: Any) -> T:
    """Returns a compiled copy of a Hugging Face model, which is used in the same way.

    Each kind of call is compiled when it is first made, for every batch size and length. The copy
    owns its weights, and refuses to be trained or loaded into.

    Args:
        thing: A `transformers` model or pipeline, a `SentenceTransformer` or a `CrossEncoder`.
        options: Those of `compile`, but for the example inputs and `dynamic_shapes`.
            `calibration` takes sequences of token ids, or "sample" for text that the model writes.
    """
    check_names(options, OPTIONS)
    if options.get("calibration") is not None:
        from tessera_tvm.integrations.huggingface.calibration import check_calibration

        options["calibration"] = check_calibration(options["calibration"], thing)
    request = Request(**options)
    request.validated()
    options = {name: getattr(request, name) for name in options}  # an iterator is now a tuple
    if not _is_instance(thing, "transformers.pipelines.base", "Pipeline"):
        return cast(T, _model(thing, options))
    pipeline = copy.copy(thing)
    models = {x: y for x, y in vars(thing).items() if x == "model" or _is_pretrained(y)}
    memo: dict[int, object] = {id(thing): pipeline}
    for name, model in models.items():
        memo[id(model)] = _model(model, options if name == "model" else _whole(options))
    for name, value in vars(thing).items():
        with suppress(TypeError):  # a native object that cannot be copied holds no weights
            vars(pipeline)[name] = copy.deepcopy(value, memo)
    return pipeline


def _whole(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options for a pipeline's other models, which have other layers."""
    return {
        name: value
        for name, value in options.items()
        if name not in ("keep_float32", "calibration")
    }


def _is_instance(thing: object, module: str, name: str) -> bool:
    """Tests for a library's class, without importing the library."""
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))


def _is_pretrained(thing: object) -> bool:
    return _is_instance(thing, "transformers.modeling_utils", "PreTrainedModel")


def _model(model: Any, options: dict[str, Any]) -> Module:
    kinds = ("SentenceTransformer", "CrossEncoder")
    is_sentence_model = any(_is_instance(model, "sentence_transformers", x) for x in kinds)
    if not (is_sentence_model or _is_pretrained(model)):
        raise _wrong_kind(model)
    if is_sentence_model and model.backend != "torch":
        hint = 'load it with backend="torch", or see tessera_tvm.session.install'
        raise _refusal(f"the model's backend is {model.backend}", "backend", hint)
    _check_modules(model, may_be_training=is_sentence_model)  # encode and predict call eval()
    _check_weights(model)
    from tessera_tvm.generation.steps import check_module_paths
    from tessera_tvm.integrations.huggingface.wrapping import accelerated

    check_module_paths(model, options.get("keep_float32", ()))
    return accelerated(model, options)


def _wrong_kind(thing: object) -> ExportError:
    if isinstance(thing, str):
        hint = "load the model first, with from_pretrained, pipeline or SentenceTransformer"
    elif hasattr(thing, "merge_and_unload"):
        hint = "merge the adapters first, with model.merge_and_unload()"
    else:
        hint = "for any other model, use tessera.compile(model, example_inputs)"
    given = (
        f"the class {thing.__name__}" if isinstance(thing, type) else f"a {type(thing).__name__}"
    )
    takes = "a transformers model or pipeline, a SentenceTransformer or a CrossEncoder"
    return _refusal(f"accelerate takes {takes}, and not {given}", "accelerate", hint)


def _refusal(message: str, where: str, hint: str) -> ExportError:
    return ExportError(message, where=where, hints=hint)


def _check_modules(model: Module, may_be_training: bool) -> None:
    from tessera_tvm.frontends.torch.internals import call_hooks

    for path, module in model.named_modules():
        where = path or type(model).__name__
        if module.training and not may_be_training:
            raise _refusal("the model is in training mode", where, "call model.eval() first")
        origins = (str(getattr(hook, "__module__", "")) for hook in call_hooks(module))
        if not all(x.startswith(_LIBRARY_HOOKS) for x in origins):
            message = "the model has a forward hook, which compiled code would not call"
            raise _refusal(message, where, "remove the hook, or use tessera.compile")
        if "forward" in vars(module):
            message = (
                "a module's forward has been replaced, and may refer to the original's weights"
            )
            raise _refusal(message, where, "load the model without a device_map, or use a subclass")


def _check_weights(model: Module) -> None:
    from tessera_tvm.frontends.torch.tensors import is_plain

    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        if not is_plain(getattr(weight, "plain", weight)) or weight.is_meta:
            hint = "load the model whole and unquantized, and quantize it with precision="
            raise _refusal("a weight is not a plain tensor that holds data", name, hint)
        if not weight.is_cpu:
            hint = 'move the model with .cpu(); target="cuda" then runs it on a GPU'
            raise _refusal(f"a weight is on {weight.device}", name, hint)
