"""The commands that tune a model and manage the tuning records."""

from argparse import Namespace

from tessera_tvm import autotune
from tessera_tvm.base import config
from tessera_tvm.base.errors import OptionError
from tessera_tvm.cli import models
from tessera_tvm.cli.output import Result
from tessera_tvm.runtime.model import CompiledModel
from tessera_tvm.verify.inputs import as_arguments, as_example, make_inputs


def _parse_sizes(text: str) -> dict[str, int]:
    pairs = [part.partition("=") for part in text.split(",")]
    if not all(name and value.isdecimal() for name, _, value in pairs):
        raise OptionError(f"cannot read the sizes {text!r}", hints="write batch=1,length=128")
    return {name.strip(): int(value) for name, _, value in pairs}


def tune(args: Namespace) -> Result:
    """Search for faster plans, which later compiles use."""
    from tessera_tvm.compiler.program import import_model
    from tessera_tvm.tuning.api import make_tuner, run_tuner

    sizes, source = list(map(_parse_sizes, args.sizes)), models.open_model(args)
    if source.is_compiled:
        raise OptionError(f"{args.model} is compiled already", hints="give the model's source")
    models.check_destinations(args, args.output, args.kit)
    examples = source.example_inputs
    program = import_model(source.model, examples, dynamic_shapes=source.dynamic_shapes)
    if source.inputs:
        inputs = make_inputs(program.signature, source.inputs, as_example(examples), args.seed)
        positional, named = as_arguments(program.signature, inputs)
        names = (parameter.name for parameter in program.signature.parameters)
        examples = dict(zip(names, positional, strict=False)) | named
    options = models.compile_options(args) | {"threads": args.threads}
    tuner = make_tuner(program, examples, None, sizes, args.reorder, args.database, **options)
    if not args.dry_run:
        run_tuner(tuner, args.budget, args.rpc, args.kit, args.verbose)
        if args.output:
            CompiledModel(tuner.artifact).save(args.output)
    return tuner.report.as_dict() | {"text": tuner.report.table(args.verbose)}


def cache(args: Namespace) -> Result:
    """List, export, merge or clear the tuning records."""
    if (args.file is None) == (args.action in ("export", "merge")):
        raise OptionError("export and merge take a file, and list and clear take none")
    if args.action != "list":
        count = getattr(autotune, args.action)(*filter(None, [args.file]))
        done = {"export": "exported", "merge": "merged", "clear": "removed"}[args.action]
        return {"count": count, "text": f"{done} {count} records"}
    records, lines = autotune.records(), []
    for record in records:
        kept, trials = record["kept"], record["trials"]
        measured = sum(trial["measured"] for trial in trials)
        state = f"{1 / kept['ratio']:.2f}x the default" if kept else "the default is best"
        counts = f"{measured} measured, {len(trials) - measured} not measured"
        lines.append(f"{' '.join(filter(None, record['key'].values()))}: {state} ({counts})")
    lines.append(f"{len(records)} records in {config.cache_folder()}")
    return {"records": records, "text": "\n".join(lines)}
