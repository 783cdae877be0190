"""Refuses the options that would have no effect, given the command and its other options."""

import os
from argparse import Namespace

from tessera_tvm.base import dumps
from tessera_tvm.base.errors import OptionError

# The flag of each compile option, by its name in the parsed arguments and in `compile`.
COMPILE_FLAGS = {
    "target": "--target",
    "opt_level": "--opt-level",
    "precision": "--precision",
    "keep_float32": "--keep-float32",
    "emulate": "--emulate",
    "disabled_passes": "--disable-pass",
    "guards": "--no-guards",
}


def refuse(args: Namespace, names: str, when: str, hint: str = "leave it out") -> None:
    """Raises if any of the space-separated `names` was given, since it does nothing `when`."""
    for name in names.split():
        if name in args.given:
            flag = COMPILE_FLAGS.get(name, "--" + name.replace("_", "-"))
            raise OptionError(f"{flag} has no effect {when}", where=flag, hints=hint)


def refuse_for_artifact(args: Namespace) -> None:
    """Refuses the options for compiling and verifying, since an artifact has no source model."""
    when = f"here: it needs the model's source, but {args.model} is compiled already"
    hint = "give the .onnx, .pt2 or .py file that it was compiled from"
    names = " ".join([*COMPILE_FLAGS, "plugin verify tolerance no_vary debug risks"])
    refuse(args, names, when, hint)


def refuse_unused_inputs(args: Namespace) -> None:
    """Refuses inputs where the model is neither exported with them nor called."""
    hint = "the model has its own shapes: change them in its file, or where it is exported"
    if args.name == "compile" and not args.verify:
        refuse(args, "input shape seed", "on this model without --verify", hint)
    if args.name == "ir" and not args.html:
        refuse(args, "input shape seed", "on this model without --html", hint)
    if args.name == "tune" and not (args.input or args.shape):
        refuse(args, "seed", "on tuning without --input or --shape")


def check(args: Namespace) -> None:
    """Makes the checks that are possible before the model is opened."""
    if "verify" in args and not args.verify and not getattr(args, "crash_dump", None):
        refuse(args, "tolerance sample no_vary", "without --verify", "add --verify")
    if args.name == "compile" and not args.verify:
        refuse(args, "timeout", "on an artifact", "give it to `tessera run`, or to tessera.load")
    if args.name == "ir" and args.html:
        refuse(args, "level risks", "with --html, whose page shows every level")
    if args.name == "ir" and args.risks:
        refuse(args, " ".join(["level", *COMPILE_FLAGS]), "with --risks, which compiles nothing")
    if args.name == "tune" and args.dry_run:
        refuse(args, "output kit rpc budget", "with --dry-run, which tunes nothing")
    if args.name in ("triage", "bisect", "reduce"):
        if args.memory_limit == 0:
            refuse(args, "memory_limit", "at 0", "give megabytes, or leave it out for no limit")
        if dumps.is_dump(args.model):
            refuse(args, "seed no_vary", "on a crash dump, which has its own inputs")
        elif os.path.isdir(args.model):
            refuse(args, "sample components", "on a folder of models", "name one model's file")
