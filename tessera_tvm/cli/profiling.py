"""`tessera prof`."""

from __future__ import annotations

import os
from argparse import Namespace

from tessera_tvm import profile
from tessera_tvm.base.errors import OptionError
from tessera_tvm.cli import commands, diagnosis
from tessera_tvm.cli.report import Facts
from tessera_tvm.profiling.profiles import check_metrics
from tessera_tvm.verify.inputs import as_arguments


def prof(args: Namespace) -> Facts:
    """Profile a model by kernel and by module."""
    metrics = check_metrics(args.metrics)
    paths = list(filter(None, (args.trace, args.roofline, args.output)))
    for path in paths:
        commands.check_destination(path, args)
    if len(set(map(os.path.realpath, paths))) < len(paths):
        message = "two of --trace, --roofline and --output name one file"
        raise OptionError(message, where="--output", hints="give each its own")
    earlier = profile.load(args.compare) if args.compare else None
    if args.crash_dump:
        unused = dict.fromkeys(("components", "git_bisect", "memory_limit"))
        outcome = diagnosis.triage(
            Namespace(**vars(args) | unused | {"output": []}, dump=args.crash_dump)
        )
        if outcome["status"]:
            return outcome

    source, feeds = commands.open_model(args)
    model, facts = commands.build_model(source, args)
    inputs, _ = commands.first_call(model, source, feeds, args, facts)
    positional, named = as_arguments(model.signature, inputs)
    commands.time_calls(lambda: model(*positional, **named), args.seconds / 10)  # to warm up
    with profile.session(source.name) as session:
        commands.time_calls(lambda: model(*positional, **named), args.seconds)

    reports = [
        session.report(metrics, show=False),
        *([session.compare(earlier)] if earlier else []),
    ]
    if args.trace:
        session.save_trace(args.trace)
    if args.roofline:
        session.roofline().save(args.roofline)
    if args.output:
        session.save(args.output)
    return facts | {"profile": session.as_dict(), "text": "\n\n".join(map(str, reports))}
