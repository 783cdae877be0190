"""The steps that most commands share: opening, compiling, calling and timing the model."""

import dataclasses
import inspect
import os
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tessera_tvm
from tessera_tvm.base import progress
from tessera_tvm.base.errors import OptionError, TesseraError
from tessera_tvm.cli import conflicts
from tessera_tvm.cli.arrays import parse_inputs, split_name
from tessera_tvm.cli.output import Result, describe_array
from tessera_tvm.debug import plugins
from tessera_tvm.debug.model_files import open_source
from tessera_tvm.runtime.model import CompiledModel, load
from tessera_tvm.runtime.structure import leaves
from tessera_tvm.verify.compare import Outputs, named_outputs
from tessera_tvm.verify.inputs import Arguments, GivenInput, as_arguments, torch_example
from tessera_tvm.verify.model_under_test import ModelUnderTest, Source
from tessera_tvm.verify.samples import GivenCall, Sample, SampleSpec, Sampling

_VERIFIED_KEYS = ("reference", "error", "loss", "samples", "refused")
_FEWEST_CALLS = 5


def compile_options(args: Namespace) -> dict[str, Any]:
    """Returns only the options that were given, so that the defaults stay the compiler's own."""
    options = {name: getattr(args, name, None) for name in conflicts.COMPILE_FLAGS}
    if args.target and len(args.target) == 1:
        options["target"] = args.target[0]
    options["extra_passes"] = plugins.passes_of(plugins.open_all(args.plugin)) or None
    return {name: value for name, value in options.items() if value is not None}


def sampling_options(args: Namespace) -> dict[str, Any]:
    """Returns the sampling options that were given, in the form that `triage` takes."""
    samples = [GivenCall(inputs=parse_inputs([file], [])) for file in args.sample]
    options = {"samples": samples, "seed": args.seed}
    return {k: v for k, v in options.items() if v} | ({"vary": False} if args.no_vary else {})


def open_model(args: Namespace) -> Source:
    """Opens the model. A Python model without example inputs gets them from the command line."""
    inputs = parse_inputs(args.input, args.shape)
    plugins.activate(plugins.open_all(args.plugin))
    source = open_source(args.model)
    if source.is_compiled:
        conflicts.refuse_for_artifact(args)
    elif not source.is_file and source.example_inputs is None:
        inputs = inputs or parse_inputs(getattr(args, "sample", [])[:1], [])
        if not inputs:
            hint = "give --shape or --input for each, or define example_inputs in the file"
            raise OptionError(f"{args.model} needs example inputs", hints=hint)
        example = torch_example(_name_the_rest(inputs, source.model), args.seed)
        tensors = example.values() if isinstance(example, dict) else example
        made_up = tuple(x for x, given in zip(tensors, inputs, strict=True) if given.array is None)
        return dataclasses.replace(source, example_inputs=example, placeholders=made_up)
    else:
        conflicts.refuse_unused_inputs(args)
    return dataclasses.replace(source, inputs=inputs)


def _name_the_rest(inputs: list[GivenInput], model: Callable[..., object]) -> list[GivenInput]:
    """If only some inputs have names, names the others after the model's remaining parameters."""
    taken = [x.name for x in inputs if x.name]
    if twice := [name for name in taken if taken.count(name) > 1]:
        raise OptionError(f"input '{twice[0]}' was given twice", where="--input", hints="drop one")
    if len(taken) in (0, len(inputs)):
        return inputs
    parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    free = [x.name for x in parameters if x.kind in kinds and x.name not in taken]
    if len(free) < len(inputs) - len(taken):
        message = "cannot tell which parameters the inputs without names are for"
        raise OptionError(message, where="--input", hints="name all of them, or none")
    return [x if x.name else dataclasses.replace(x, name=free.pop(0)) for x in inputs]


def check_destinations(args: Namespace, *paths: str | None) -> None:
    """Refuses, before compiling, a path that has no folder or would replace another file in use."""
    in_use: dict[str, Sequence[str | None]] = {
        "the model": [args.model, args.model.rpartition(":")[0]],
        "an input": [split_name(text)[0] for text in (*args.input, *getattr(args, "sample", ()))],
        "a plugin": args.plugin,
    }
    for n, path in enumerate(written := [path for path in paths if path]):
        if not Path(path).parent.is_dir():
            message = f"cannot write {path}: there is no folder {Path(path).parent}"
            raise OptionError(message, where=path, hints="create it, or choose another place")
        for what, files in in_use.items():
            if os.path.realpath(path) in map(os.path.realpath, filter(None, files)):
                message = f"writing {path} would replace {what}"
                raise OptionError(message, where=path, hints="choose another name")
        if os.path.realpath(path) in map(os.path.realpath, written[:n]):
            message = f"two options name one file, {path}"
            raise OptionError(message, where="--output", hints="give each its own")


def build_model(source: Source, args: Namespace) -> tuple[CompiledModel, Result]:
    """Compiles or loads the model. The result says how long that took."""
    start = time.perf_counter()
    if source.is_compiled:
        model = load(source.model, args.threads, timeout=args.timeout)
        return model, {"model": source.name, "load_seconds": time.perf_counter() - start}
    with progress.shown(source.name):
        model = tessera_tvm.compile(
            source.model,
            source.example_inputs,
            dynamic_shapes=source.dynamic_shapes,
            threads=args.threads,
            timeout=args.timeout,
            **compile_options(args),
        )
    return model, {"model": source.name, "compile_seconds": time.perf_counter() - start}


def first_call(
    model: CompiledModel, source: Source, args: Namespace, result: Result
) -> tuple[Sample, Outputs]:
    """Calls the model, verifies it if asked to, and describes the call in `result`."""
    signature, verified = model.signature, {}
    tested = ModelUnderTest(lambda: source, Sampling.checked(**sampling_options(args)))
    tested.signature = signature  # so that the model is exported again only to verify it
    if args.verify:
        sample, outputs, verified["verified"] = _verify(tested, model, args)
        outputs = dict(list(outputs.items())[: len(list(leaves(signature.result)))])
    else:
        sample = tested.sampler.sample(SampleSpec())
        positional, named = as_arguments(signature, sample.arrays)
        outputs = named_outputs(signature, model(*positional, **named))
    inputs = (describe_array(*pair) for pair in sample.named_arrays(signature).items())
    result["inputs"] = [x | {"made_up": x["name"] in sample.made_up} for x in inputs]
    result |= {"outputs": [describe_array(*pair) for pair in outputs.items()], **verified}
    return sample, outputs


def _verify(
    tested: ModelUnderTest, model: CompiledModel, args: Namespace
) -> tuple[Sample, Outputs, Result]:
    """Returns the first sample, the model's outputs on it, and a summary of the verification."""
    from tessera_tvm.verify.verification import Verifier

    if tested.draws_random_numbers:
        message = "a model that draws random numbers cannot be verified against its source"
        hints = ["leave out --verify", "`tessera triage` compares it with opt level 0"]
        raise OptionError(message, where="--verify", hints=hints, phase="verify")
    options = compile_options(args) | {"threads": args.threads}
    if isinstance(options.get("target"), list):
        options["target"] = model.targets[0]
    verifier = Verifier(tested, model, options, args.tolerance)
    try:
        result = verifier.run()
    except TesseraError as error:
        if verifier.sample and not verifier.sample.is_given:
            error.message += f"; the inputs were {verifier.sample}"
        raise
    assert result.first is not None
    return *result.first, {key: getattr(result, key) for key in _VERIFIED_KEYS}


def warm_up(source: Source, args: Namespace) -> tuple[CompiledModel, Arguments, Result]:
    """Builds the model and calls it for a tenth of --seconds, so that it is ready to be timed."""
    model, result = build_model(source, args)
    sample, _ = first_call(model, source, args, result)
    arguments = as_arguments(model.signature, sample.arrays)
    time_calls(model, arguments, args.seconds / 10)
    return model, arguments, result


def time_calls(model: CompiledModel, arguments: Arguments, seconds: float) -> list[float]:
    positional, named = arguments
    times: list[float] = []
    stop = time.perf_counter() + seconds
    while (start := time.perf_counter()) < stop or len(times) < _FEWEST_CALLS:
        model(*positional, **named)
        times.append(time.perf_counter() - start)
    return times
