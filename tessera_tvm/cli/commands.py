"""The commands. Each takes the parsed arguments and returns what it found."""

from __future__ import annotations

import dataclasses
import inspect
import os
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tessera_tvm
from tessera_tvm.base.errors import OptionError, TesseraError
from tessera_tvm.cli import conflicts
from tessera_tvm.cli.arrays import check_output_path, parse_feeds, split, write_arrays
from tessera_tvm.cli.display import showing_progress
from tessera_tvm.cli.report import Facts, describe_arrays
from tessera_tvm.debug import plugins
from tessera_tvm.debug.sources import Source, open_source
from tessera_tvm.debug.subject import Subject
from tessera_tvm.runtime.model import CompiledModel, load
from tessera_tvm.runtime.structure import leaves
from tessera_tvm.verify.compare import Outputs, named_outputs
from tessera_tvm.verify.inputs import GivenInput, as_arguments, example_from
from tessera_tvm.verify.samples import Given, Recipe, Sample, Sampling

_VERIFIED = ("reference", "error", "loss", "samples", "refused")
_FEWEST_CALLS = 5
_PROFILE_ROWS = 15


def compile_(args: Namespace) -> Facts:
    """Compile a model, and save it as a .tessera file."""
    source, feeds = open_model(args)
    if source.is_compiled:
        raise OptionError(f"{args.model} is compiled already", hints="use `tessera run` or `bench`")
    path = args.output or f"{source.name}.tessera"
    check_destination(path, args)
    model, facts = build_model(source, args)
    if args.verify:
        first_call(model, source, feeds, args, facts)
    model.save(path)
    return facts | {"targets": model.targets} | _saved(path)


def run(args: Namespace) -> Facts:
    """Call a model once, and describe or save its outputs."""
    source, feeds = open_model(args)
    if args.output:
        check_output_path(args.output, 1)
        check_destination(args.output, args)
    model, facts = build_model(source, args)
    _, outputs = first_call(model, source, feeds, args, facts)
    if not args.output:
        return facts
    check_output_path(args.output, len(outputs))
    write_arrays(args.output, outputs)
    return facts | _saved(args.output)


def bench(args: Namespace) -> Facts:
    """Time a model's calls."""
    source, feeds = open_model(args)
    model, facts = build_model(source, args)
    inputs, _ = first_call(model, source, feeds, args, facts)
    positional, named = as_arguments(model.signature, inputs)
    time_calls(lambda: model(*positional, **named), args.seconds / 10)  # to warm up
    milliseconds = 1e3 * np.array(time_calls(lambda: model(*positional, **named), args.seconds))
    facts["latency"] = {
        "median_ms": float(np.median(milliseconds)),
        "min_ms": float(milliseconds.min()),
        "p90_ms": float(np.percentile(milliseconds, 90)),
        "calls": len(milliseconds),
        "threads": model.threads,
    }
    if args.profile:
        sites = model._profile(tuple(positional), len(milliseconds), named)
        total = sum(seconds for _, seconds in sites) or 1.0
        facts["profile"] = [
            {
                "kernel": site.kernel,
                "where": str(site.locations[0]) if site.locations else "",
                "ms": 1e3 * seconds,
                "share": seconds / total,
            }
            for site, seconds in sorted(sites, key=lambda row: -row[1])[:_PROFILE_ROWS]
        ]
    return facts


def ir(args: Namespace) -> Facts:
    """Print a model at one level of the compiler."""
    if args.debug:
        tessera_tvm.logging.set_level("DEBUG")
    source, feeds = open_model(args)
    if args.html:
        return _explore(source, feeds, args)
    if args.risks:
        given = source.model, source.example_inputs
        risks = tessera_tvm.find_risks(*given, dynamic_shapes=source.dynamic_shapes)
        found = [{"kind": r.kind, "message": r.message, "where": str(r.location)} for r in risks]
        return {"model": source.name, "risks": found, "text": "\n".join(map(str, risks)) or "none"}
    if source.is_compiled:
        listing = load(source.model).inspect(args.level)
    else:
        with showing_progress(source.name):
            program = tessera_tvm.import_model(
                source.model, source.example_inputs, dynamic_shapes=source.dynamic_shapes
            )
            listing = program.lower(args.level, **compile_options(args))
    return {"model": source.name, "level": args.level, "text": str(listing)}


def include(_: Namespace) -> Facts:
    """Print the folder of the C++ header and its CMake package."""
    folder = str(Path(tessera_tvm.__file__).with_name("include"))
    return {"path": folder, "text": folder}


def _explore(source: Source, feeds: list[GivenInput], args: Namespace) -> Facts:
    from tessera_tvm.explorer import builds, view

    check_destination(args.html, args)
    options = compile_options(args)
    options |= {"dynamic_shapes": source.dynamic_shapes} if source.dynamic_shapes else {}
    with showing_progress(source.name):
        build = builds.build(source.model, source.example_inputs, options)
    build.inputs, build.seed = feeds, args.seed
    view.view_of(build, measure=True).save(args.html)
    if build.error:
        build.error.hints.append(f"{args.html} shows the model up to there")
        raise build.error
    return {"model": source.name} | _saved(args.html)


def compile_options(args: Namespace) -> dict[str, Any]:
    """Those that were given, so that the defaults are the compiler's own."""
    options = {name: getattr(args, name, None) for name in conflicts.COMPILE_FLAGS}
    if args.target and len(args.target) == 1:
        options["target"] = args.target[0]
    options["extra_passes"] = plugins.passes_of(plugins.open_all(args.plugin)) or None
    return {name: value for name, value in options.items() if value is not None}


def open_model(args: Namespace) -> tuple[Source, list[GivenInput]]:
    feeds = parse_feeds(args.input, args.shape)
    plugins.activate(plugins.open_all(args.plugin))
    source = open_source(args.model)
    if source.is_compiled:
        conflicts.refuse_for_artifact(args)
    elif not source.is_file and source.example_inputs is None:
        feeds = feeds or parse_feeds(getattr(args, "sample", [])[:1], [])
        if not feeds:
            raise OptionError(
                f"{args.model} needs example inputs",
                hints="give --shape or --input for each, or define example_inputs in the file",
            )
        example = example_from(_all_named(feeds, source.model), args.seed)
        tensors = example.values() if isinstance(example, dict) else example
        made_up = tuple(x for x, feed in zip(tensors, feeds, strict=True) if feed.array is None)
        return dataclasses.replace(source, example_inputs=example, placeholders=made_up), []
    else:
        conflicts.refuse_unused_inputs(args)
    return source, feeds


def _all_named(feeds: list[GivenInput], model: Callable[..., object]) -> list[GivenInput]:
    """If some inputs have names, give the others those of the remaining parameters."""
    taken = [feed.name for feed in feeds if feed.name]
    if twice := [name for name in taken if taken.count(name) > 1]:
        raise OptionError(f"input '{twice[0]}' was given twice", where="--input", hints="drop one")
    if len(taken) in (0, len(feeds)):
        return feeds
    parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    free = [x.name for x in parameters if x.kind in kinds and x.name not in taken]
    if len(free) < len(feeds) - len(taken):
        message = "cannot tell which parameters the inputs without names are for"
        raise OptionError(message, where="--input", hints="name all of them, or none")
    return [feed if feed.name else dataclasses.replace(feed, name=free.pop(0)) for feed in feeds]


def check_destination(path: str, args: Namespace) -> None:
    """Find out before compiling that the result has nowhere to go, or would replace a source."""
    if not Path(path).parent.is_dir():
        message = f"cannot write {path}: there is no folder {Path(path).parent}"
        raise OptionError(message, where=path, hints="create it, or choose another place")
    sources = {
        "the model": [args.model, args.model.rpartition(":")[0]],
        "an input": [split(text)[0] for text in (*args.input, *getattr(args, "sample", ()))],
        "a plugin": args.plugin,
    }
    for what, files in sources.items():
        if os.path.realpath(path) in map(os.path.realpath, filter(None, files)):
            message = f"writing {path} would replace {what}"
            raise OptionError(message, where=path, hints="choose another name")


def build_model(source: Source, args: Namespace) -> tuple[CompiledModel, Facts]:
    start = time.perf_counter()
    if source.is_compiled:
        model = load(source.model, args.threads, timeout=args.timeout)
        return model, {"model": source.name, "load_seconds": time.perf_counter() - start}
    with showing_progress(source.name):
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
    model: CompiledModel, source: Source, feeds: list[GivenInput], args: Namespace, facts: Facts
) -> tuple[dict[int, np.ndarray], dict[str, np.ndarray]]:
    """Make the first call, check it if asked to, and add both to the facts."""
    signature = model.signature
    sampling = Sampling.of(**sampling_options(args))
    subject = Subject(source.name, lambda: (source, feeds), sampling)
    subject.signature = signature
    if args.verify:
        sample, checked, verified = _verify(subject, model, args)
        outputs = dict(list(checked.items())[: len(list(leaves(signature.result)))])
    else:
        sample = subject.sampler.sample(Recipe())
        positional, named = as_arguments(signature, sample.arrays)
        outputs = named_outputs(signature, model(*positional, **named))
    inputs = describe_arrays({signature.inputs[i].name: x for i, x in sample.arrays.items()})
    facts["inputs"] = [x | {"made_up": x["name"] in sample.made_up} for x in inputs]
    facts["outputs"] = describe_arrays(outputs)
    if args.verify:
        facts["verified"] = verified
    return sample.arrays, outputs


def sampling_options(args: Namespace) -> dict[str, Any]:
    """Those that were given, as `triage` takes them."""
    samples = [Given(feeds=parse_feeds([file], [])) for file in args.sample]
    options = {"samples": samples, "seed": args.seed}
    return {k: v for k, v in options.items() if v} | ({"vary": False} if args.no_vary else {})


def _verify(
    subject: Subject, model: CompiledModel, args: Namespace
) -> tuple[Sample, Outputs, Facts]:
    """The first sample with its outputs, and the verdict."""
    from tessera_tvm.debug.settings import Settings
    from tessera_tvm.verify.verification import Verification

    if subject.draws_random_numbers:
        message = "a model that draws random numbers cannot be verified against its source"
        hints = ["leave out --verify", "`tessera triage` compares it with opt level 0"]
        raise OptionError(message, where="--verify", hints=hints, phase="verify")
    options = compile_options(args) | {"threads": args.threads}
    if isinstance(options.get("target"), list):
        options["target"] = model.targets[0]
    verification = Verification(subject, model, Settings.of(None, None, args.tolerance, **options))
    try:
        findings = verification.run()
    except TesseraError as error:
        if verification.sample and not verification.sample.is_given:
            error.message += f"; the inputs were {verification.sample}"
        raise
    assert findings.first is not None
    verified = {name: getattr(findings, name) for name in _VERIFIED}
    return *findings.first, verified


def time_calls(call: Callable[[], Any], seconds: float) -> list[float]:
    times: list[float] = []
    stop = time.perf_counter() + seconds
    while (start := time.perf_counter()) < stop or len(times) < _FEWEST_CALLS:
        call()
        times.append(time.perf_counter() - start)
    return times


def _saved(path: str) -> Facts:
    return {"saved": {"path": path, "bytes": os.path.getsize(path)}}
