"""The commands that compile, run, time, profile and print a model.

Each takes the parsed arguments and returns its result. Its docstring is its line in --help.
"""

import os
from argparse import Namespace
from pathlib import Path

import numpy as np

import tessera_tvm
from tessera_tvm import profile
from tessera_tvm.base import progress
from tessera_tvm.base.errors import OptionError
from tessera_tvm.cli import diagnosis, models
from tessera_tvm.cli.arrays import check_output_path, write_arrays
from tessera_tvm.cli.output import Result
from tessera_tvm.profiling.profiles import check_metrics
from tessera_tvm.verify.model_under_test import Source

_PROFILE_ROWS = 15


def compile_(args: Namespace) -> Result:
    """Compile a model, and save it as a .tessera file."""
    source = models.open_model(args)
    if source.is_compiled:
        raise OptionError(f"{args.model} is compiled already", hints="use `tessera run` or `bench`")
    path = args.output or f"{source.name}.tessera"
    models.check_destinations(args, path)
    model, result = models.build_model(source, args)
    if args.verify:
        models.first_call(model, source, args, result)
    model.save(path)
    return result | {"targets": model.targets} | _saved(path)


def run(args: Namespace) -> Result:
    """Call a model once, and describe or save its outputs."""
    source = models.open_model(args)
    if args.output:
        check_output_path(args.output, 1)
        models.check_destinations(args, args.output)
    model, result = models.build_model(source, args)
    _, outputs = models.first_call(model, source, args, result)
    if not args.output:
        return result
    check_output_path(args.output, len(outputs))
    write_arrays(args.output, outputs)
    return result | _saved(args.output)


def bench(args: Namespace) -> Result:
    """Time a model's calls."""
    model, (positional, named), result = models.warm_up(models.open_model(args), args)
    milliseconds = 1e3 * np.array(models.time_calls(model, (positional, named), args.seconds))
    result["latency"] = {
        "median_ms": float(np.median(milliseconds)),
        "min_ms": float(milliseconds.min()),
        "p90_ms": float(np.percentile(milliseconds, 90)),
        "calls": len(milliseconds),
        "threads": model.threads,
    }
    if args.profile:
        sites = model._profile(tuple(positional), len(milliseconds), named)
        total = sum(seconds for _, seconds in sites) or 1.0
        result["profile"] = [
            {
                "kernel": site.kernel,
                "where": str(site.locations[0]) if site.locations else "",
                "ms": 1e3 * seconds,
                "share": seconds / total,
            }
            for site, seconds in sorted(sites, key=lambda row: -row[1])[:_PROFILE_ROWS]
        ]
    return result


def prof(args: Namespace) -> Result:
    """Profile a model by kernel and by module."""
    metrics = check_metrics(args.metrics)
    models.check_destinations(args, args.trace, args.roofline, args.output)
    earlier = profile.load(args.compare) if args.compare else None
    if args.crash_dump:
        unused = {"components": None, "git_bisect": None, "memory_limit": None, "output": ()}
        outcome = diagnosis.triage(Namespace(**vars(args) | unused, dump=args.crash_dump))
        if outcome["status"]:
            return outcome

    source = models.open_model(args)
    model, arguments, result = models.warm_up(source, args)
    with profile.session(source.name) as session:
        models.time_calls(model, arguments, args.seconds)
    reports = [session.report(metrics, show=False)]
    reports += [session.compare(earlier)] if earlier else []
    if args.trace:
        session.save_trace(args.trace)
    if args.roofline:
        session.roofline().save(args.roofline)
    if args.output:
        session.save(args.output)
    return result | {"profile": session.as_dict(), "text": "\n\n".join(map(str, reports))}


def ir(args: Namespace) -> Result:
    """Print a model at one level of the compiler."""
    if args.debug:
        tessera_tvm.logging.set_level("DEBUG")
    source = models.open_model(args)
    if args.html:
        return _explore(source, args)
    if args.risks:
        given = source.model, source.example_inputs
        risks = tessera_tvm.find_risks(*given, dynamic_shapes=source.dynamic_shapes)
        found = [{"kind": r.kind, "message": r.message, "where": str(r.location)} for r in risks]
        return {"model": source.name, "risks": found, "text": "\n".join(map(str, risks)) or "none"}
    if source.is_compiled:
        listing = source.load().inspect(args.level)
    else:
        with progress.shown(source.name):
            program = tessera_tvm.import_model(
                source.model, source.example_inputs, dynamic_shapes=source.dynamic_shapes
            )
            listing = program.lower(args.level, **models.compile_options(args))
    return {"model": source.name, "level": args.level, "text": str(listing)}


def include(_: Namespace) -> Result:
    """Print the folder of the C++ header and its CMake package."""
    folder = str(Path(tessera_tvm.__file__).with_name("include"))
    return {"path": folder, "text": folder}


def _explore(source: Source, args: Namespace) -> Result:
    from tessera_tvm.explorer import builds, view

    models.check_destinations(args, args.html)
    options = models.compile_options(args)
    options |= {"dynamic_shapes": source.dynamic_shapes} if source.dynamic_shapes else {}
    with progress.shown(source.name):
        build = builds.build(source.model, source.example_inputs, options)
    build.inputs, build.seed = source.inputs, args.seed
    view.view_of(build, measure=True).save(args.html)
    if build.error:
        build.error.hints.append(f"{args.html} shows the model up to that point")
        raise build.error
    return {"model": source.name} | _saved(args.html)


def _saved(path: str) -> Result:
    return {"saved": {"path": path, "bytes": os.path.getsize(path)}}
