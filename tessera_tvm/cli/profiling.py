"""The `tessera prof` command."""

from __future__ import annotations

from argparse import Namespace

from tessera_tvm import profile
from tessera_tvm.cli import diagnosis, models
from tessera_tvm.cli.output import Result
from tessera_tvm.profiling.profiles import check_metrics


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
