"""Turns the arguments of `triage` and its relatives into a checked `DebugCase`."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import tvm

from tessera_tvm.base import dumps
from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.isolation import Limits
from tessera_tvm.base.options import as_tuple, check_names, check_number
from tessera_tvm.compiler.options import OPTION_NAMES, check_options
from tessera_tvm.compiler.pass_context import Selection
from tessera_tvm.compiler.program import Program
from tessera_tvm.debug import converter_tables, plugins, saved_database
from tessera_tvm.debug.host_copies import on_host
from tessera_tvm.debug.model_files import open_source
from tessera_tvm.debug.operators import OperatorGraph
from tessera_tvm.debug.saved_code import SavedCode
from tessera_tvm.frontends.user_converters import UserConverter
from tessera_tvm.runtime.model import check_timeout
from tessera_tvm.verify.inputs import GivenInput
from tessera_tvm.verify.model_under_test import ModelUnderTest, Source
from tessera_tvm.verify.samples import SampleSpec, Sampling

DEFAULT_TIMEOUT = 600.0
# The options of `compile` that change the generated code, and so cannot apply to an artifact.
CODE_OPTIONS = [name for name in OPTION_NAMES if name != "threads"]
_OWN_OPTIONS = "dynamic_shapes samples vary seed timeout memory_limit tolerance plugins"


@dataclass(frozen=True)
class DebugCase:
    """A model, the options to compile and verify it with, and the limits on each trial."""

    name: str
    model: ModelUnderTest
    options: Mapping[str, Any]  # arguments for `compile`
    limits: Limits
    tolerance: float | None
    plugins: tuple[ModuleType, ...]
    is_artifact: bool  # this is known without opening the model, which may run a user's code
    may_be_torch: bool  # if so, it pays to import PyTorch's tracer before forking
    is_fragment: bool = False  # it was cut from a model, so an option may find nothing to act on
    dropped_converters: tuple[UserConverter, ...] = ()  # a trial imports the model without these

    def with_options(self, **options: object) -> DebugCase:
        return replace(self, options={**self.options, **options})

    def without(self, *names: str) -> DebugCase:
        return replace(self, options={k: v for k, v in self.options.items() if k not in names})

    def require_source(self, option: str) -> None:
        if self.is_artifact:
            message = f"{option} needs the model's source, but {self.name} is compiled already"
            raise OptionError(message, where=option, hints="give the model it was compiled from")

    def graph(self, spec: SampleSpec, has_imported: bool = True) -> OperatorGraph | None:
        """Returns the operators of a PyTorch or ONNX model, with their values on a sample."""
        model, exported = self.model, self.model.exported
        if exported is None or exported.kind not in ("torch", "onnx"):
            return None
        if exported.kind == "onnx":
            from tessera_tvm.debug.onnx_graph import OnnxGraph, identity_model

            if not has_imported:  # a sample needs a signature, which a simpler model can supply
                stand_in = replace(model.source, model=identity_model(exported.model))
                model = ModelUnderTest(lambda: stand_in, model.sampling)
            inputs = model.sampler.sample(spec).named_arrays(model.signature)
            return OnnxGraph(exported.model, inputs)
        from tessera_tvm.debug.torch_graph import TorchGraph

        if has_imported:
            sample = model.sampler.sample(spec)
            return TorchGraph(model.traced_at(sample, dynamic=True), sample.arrays)
        if exported.model.example_inputs is None:
            raise OptionError("the program has no example inputs", hints="export it again")
        return TorchGraph(exported.model, None)


def describe_options(options: Mapping[str, Any]) -> dict[str, object]:
    """Returns the arguments for `compile` as data that JSON can hold."""
    checked = check_options(**options)
    plain = {
        "target": str(options.get("target")),
        "keep_float32": list(checked.keep_float32),
        "disabled_passes": sorted(checked.disabled),
        "extra_passes": [str(extra.info.name) for extra in checked.extra_passes],
    }
    return {name: plain.get(name, value) for name, value in options.items()}


def open_case(source: object, example_inputs: object, arguments: Mapping[str, Any]) -> DebugCase:
    """Checks every argument before any work starts. The model itself is not opened yet."""
    options = dict(arguments)
    dynamic_shapes = options.pop("dynamic_shapes", None)
    sampling = {name: options.pop(name) for name in options.keys() & {"samples", "vary", "seed"}}
    source, example_inputs, sampling = on_host(source), on_host(example_inputs), on_host(sampling)
    modules = plugins.open_all(options.pop("plugins", ()))
    if added := plugins.passes_of(modules):
        options["extra_passes"] = [*as_tuple(options.get("extra_passes", ())), *added]
    asked = options | sampling | {"dynamic_shapes": dynamic_shapes, "plugins": modules or None}
    described = Source.of(source, example_inputs, dynamic_shapes)
    if is_dump := described.is_file and dumps.is_dump(described.model):
        for name in ("example_inputs", "dynamic_shapes"):
            if getattr(described, name) is not None:
                message = f"a crash dump has its own {name}"
                raise OptionError(message, where=name, hints="give other calls as samples")
        dump, name = dumps.read(described.model), described.model.resolve().name
        code = SavedCode(described.model) if SavedCode.is_in(described.model) else None
        with code.modules.active() if code else contextlib.nullcontext():
            copied = plugins.open_all(dump.plugins)
        converters = code.converters(copied, is_replaced=bool(modules)) if code else []
        given_plugins, modules = modules, [*copied, *modules]
        find = partial(plugins.find_pass, modules=[*given_plugins, *copied])
        stored = {name: value for name, value in dump.options.items() if value is not None}
        if "extra_passes" in stored.keys() - options.keys():
            names = stored["extra_passes"]
            passes = code.passes(copied, find) if code else [*map(find, names)]
            is_changed = options.keys() & {"opt_level", "disabled_passes"}
            stored["extra_passes"] = passes if is_changed else Selection(passes)
        options, sampling = stored | options, {"vary": False} | sampling
        opened = partial(_dumped_source, dump, name, code, converters, copied, given_plugins)
        model = ModelUnderTest(opened, Sampling.checked(**sampling))
        is_artifact = dump.model.suffix == ".tessera"
    else:
        model = ModelUnderTest(lambda: _run_if_python(described), Sampling.checked(**sampling))
        name, is_artifact = described.name, described.is_compiled

    tolerance, memory = options.pop("tolerance", None), options.pop("memory_limit", None)
    tolerance = None if tolerance is None else check_number("tolerance", tolerance, 0)
    memory = None if memory is None else int(check_number("memory_limit", memory, 1))
    limits = Limits(check_timeout(options.pop("timeout", DEFAULT_TIMEOUT)), memory)
    is_torch = callable(source) or not (described.is_file or hasattr(source, "opset_import"))
    checked = _check_compile_options(options)
    case = DebugCase(name, model, checked, limits, tolerance, (*modules,), is_artifact, is_torch)
    _refuse_unused(case, source, example_inputs is not None or is_dump, asked)
    return case


def _check_compile_options(options: Mapping[str, object]) -> dict[str, Any]:
    check_names(options, [*_OWN_OPTIONS.split(), *OPTION_NAMES])
    # Each trial reads the options again, which an iterator would not allow.
    kept: dict[str, Any] = {k: [*v] if isinstance(v, Iterator) else v for k, v in options.items()}
    check_options(**kept)
    return kept


def _refuse_unused(
    case: DebugCase, source: object, has_inputs: bool, options: Mapping[str, object]
) -> None:
    given = {name for name, value in options.items() if value is not None}
    for name in (*CODE_OPTIONS, "dynamic_shapes", "tolerance", "plugins"):
        if name in given:
            case.require_source(name)
    if options.get("vary"):
        case.require_source("vary")
    if "dynamic_shapes" in given and isinstance(source, Program):
        message = "dynamic_shapes has no effect on a Program, whose sizes are decided"
        raise OptionError(message, where="dynamic_shapes", hints="give it to import_model")
    varies = case.model.sampling.vary and not case.is_artifact
    if "seed" in given and not varies and (has_inputs or case.model.sampling.samples):
        message = "seed has no effect where the inputs are given and not varied"
        raise OptionError(message, where="seed", hints="leave it out")


def _run_if_python(source: Source) -> Source:
    """Replaces a Python file by the model in it. The caller's example and shapes come first."""
    if not (source.is_file and re.search(r"\.py(:\w+)?$", source.name)):
        return source
    given = {name: getattr(source, name) for name in ("example_inputs", "dynamic_shapes")}
    given = {name: value for name, value in given.items() if value is not None}
    return replace(open_source(os.fspath(source.model)), **given)


def _dumped_source(
    dump: dumps.Dump,
    name: str,
    code: SavedCode | None,
    converters: Sequence[UserConverter],
    copied_plugins: Sequence[ModuleType],
    given_plugins: Sequence[ModuleType],
) -> Source:
    """Opens a dump's model, and activates its code and records for the rest of this process."""
    if code:
        code.define_operators(copied_plugins)
        code.modules.activate()
    saved_database.activate(dump.model.parent)
    if dump.operators:
        from tessera_tvm.debug.torch_graph import declare_operators

        declare_operators(dump.operators)
    for converter in converters:
        converter_tables.register(converter)
    plugins.activate(given_plugins)  # their converters replace the dump's
    if dump.model.suffix == ".onnx":
        return Source(name, dump.model, tuple(dump.inputs) or None)
    is_relax = dump.model.suffix == ".json"
    model = tvm.ir.load_json(dump.model.read_text()) if is_relax else dump.model
    return Source(name, model, inputs=[GivenInput(None, x.shape, array=x) for x in dump.inputs])
