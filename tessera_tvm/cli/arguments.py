"""The commands' options."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any, NoReturn

from tessera_tvm.base.errors import OptionError
from tessera_tvm.cli import commands, conflicts, diagnosis, profiling, tuning
from tessera_tvm.cli.report import Facts
from tessera_tvm.debug.sources import EXAMPLES
from tessera_tvm.runtime.listing import LEVELS

_MODEL_HELP = f"a .onnx, .pt2 or .tessera file, model.py[:name], or {' or '.join(EXAMPLES)}"


class _Parser(argparse.ArgumentParser):
    """It takes no abbreviations, by which `--trace` would pass for `--traceback`."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise OptionError(message, hints=f"see `{self.prog} --help`")


def parse(words: Sequence[str]) -> argparse.Namespace:
    """The arguments. `given` names those that differ from their defaults."""
    args = (parser := build_parser()).parse_args(words)
    defaults = vars(parser.parse_args([args.name, "model"]) if "model" in args else args)
    args.given = {name for name, value in vars(args).items() if value != defaults[name]}
    conflicts.check(args)
    return args


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="tessera",
        description="Compile PyTorch and ONNX models, then run, check and time them.",
        epilog=f"Try: tessera bench {next(iter(EXAMPLES))} --verify",
    )
    parser.add_argument("--version", action="version", version=metadata.version("tessera-tvm"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", dest="name")

    def command(name: str, run: Callable[[argparse.Namespace], Facts]) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__)
        sub.set_defaults(command=run)
        sub.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
        sub.add_argument("--json", action="store_true", help="print one JSON object")
        sub.add_argument("--traceback", action="store_true", help="show where an error was raised")
        _add_input_options(sub)
        _add_compile_options(sub)
        if name not in ("ir", "tune"):
            _add_run_options(sub, diagnoses=run.__module__ == diagnosis.__name__)
        return sub

    add = command("compile", commands.compile_).add_argument
    add("-o", "--output", metavar="FILE", help="default: the model's name, with .tessera")
    add = command("run", commands.run).add_argument
    add("-o", "--output", metavar="FILE", help="save the outputs as .npy (if only one) or .npz")
    add = command("bench", commands.bench).add_argument
    add("--seconds", type=_non_negative(float), default=2.0, help="how long to time (default: 2)")
    add("--profile", action="store_true", help="also list the slowest kernels")
    add = command("ir", commands.ir).add_argument
    add("--level", "--emit", type=_level, choices=LEVELS, default="graph", help="default: graph")
    add("--debug", action="store_true", help="also log each pass, with its time")
    add("--risks", action="store_true", help="list bool arithmetic, mixed dtypes and the like")
    add("--html", metavar="FILE", help="write the explorer there, even if compiling fails")
    add = command("prof", profiling.prof).add_argument
    add("--seconds", type=_non_negative(float), default=1.0, help="how long to time (default: 1)")
    add("--metrics", metavar="NAME,...", help="flops, bandwidth or occupancy (default: all)")
    add("--trace", metavar="FILE", help="write a Chrome trace, which Perfetto opens")
    add("--roofline", metavar="FILE", help="write a roofline plot, as SVG")
    add("-o", "--output", metavar="FILE", help="save the profile, as JSON")
    add("--compare", metavar="FILE", help="also show what has changed since a saved profile")
    add("--crash-dump", metavar="FOLDER", help="try the model apart first, and dump it if it fails")
    add = command("triage", diagnosis.triage).add_argument
    add(
        "-o",
        "--output",
        action="append",
        default=[],
        metavar="FILE",
        help="save the report as .json, .md or JUnit .xml",
    )
    add("--dump", metavar="FOLDER", help="write a crash dump there if the model fails")
    add(
        "--components",
        nargs="?",
        const=1,
        type=_non_negative(int),
        metavar="DEPTH",
        help="a row for each submodule",
    )
    add(
        "--git-bisect",
        nargs="?",
        const="any",
        choices=["any", *filter(None, diagnosis.STATUS)],
        help="exit as `git bisect run` wants, for a failure in this phase",
    )
    command("bisect", diagnosis.bisect)
    add = command("reduce", diagnosis.reduce).add_argument
    add("-o", "--output", default="repro", metavar="FOLDER", help="default: repro")
    add(
        "--budget",
        type=_non_negative(float),
        default=600.0,
        help="seconds to search (default: 600)",
    )
    _add_tuning_options(command("tune", tuning.tune))
    cache = subparsers.add_parser("cache", help=tuning.cache.__doc__)
    cache.set_defaults(command=tuning.cache)
    cache.add_argument("action", choices=("list", "export", "merge", "clear"))
    cache.add_argument("file", nargs="?", metavar="FILE", help="to export to, or to merge")
    cache.add_argument("--json", action="store_true", help="print one JSON object")
    doctor = subparsers.add_parser("doctor", help=diagnosis.doctor.__doc__)
    doctor.set_defaults(command=diagnosis.doctor)
    doctor.add_argument("--json", action="store_true", help="print one JSON object")
    include = subparsers.add_parser("include", help=commands.include.__doc__)
    include.set_defaults(command=commands.include)
    include.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _add_tuning_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("tuning").add_argument
    add("--budget", type=_non_negative(float), default=60.0, help="seconds to search (default: 60)")
    add("--dry-run", action="store_true", help="list the kernels and their plans, and tune nothing")
    add("--verbose", action="store_true", help="print each candidate")
    add("--sizes", action="append", default=[], metavar="NAME=N,...", help="of symbolic dimensions")
    add("--reorder", action="store_true", help="also try plans that add in another order")
    add(
        "--rpc", metavar="HOST:PORT[/KEY]", help="measure on a TVM RPC server, or through a tracker"
    )
    add("--kit", metavar="FILE", help="write the candidates there, to be measured elsewhere")
    add("--threads", type=int, metavar="N", help="default: every core that the process may use")
    add("-o", "--output", metavar="FILE", help="also save the tuned model")


def _add_input_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("inputs (those not given are made at random)").add_argument
    add(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="a .npy, .npz or .pt file, with one input or several",
    )
    add(
        "--shape",
        action="append",
        default=[],
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="the shape of a random input, such as ids=1x128:int64",
    )
    add("--seed", type=_non_negative(int), default=0, help="of the random inputs (default: 0)")


def _add_compile_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("compiling").add_argument
    add(
        "--target",
        action="append",
        help="such as cpu (the default), cpu:x86-64-v3, cuda, cuda:sm_90 or rocm:gfx942;"
        " repeat it for one artifact with code for several CPUs",
    )
    add("--precision", help="tf32, fp16, bf16, int8, int8-weights or int4-weights")
    add("--keep-float32", action="append", metavar="LAYER", help="leave it out of --precision")
    add("--emulate", action="store_true", default=None, help="run a GPU's kernels on the CPU")
    add("-O", "--opt-level", type=int, metavar="N", help="default: 2")
    add(
        "--disable-pass",
        action="append",
        dest="disabled_passes",
        metavar="NAME",
        help="turn off a pass or a rule",
    )
    add(
        "--plugin",
        action="append",
        default=[],
        metavar="MODULE",
        help="a .py file or a module with your own converters and extra_passes",
    )
    add(
        "--no-guards",
        action="store_false",
        dest="guards",
        default=None,
        help="do not check indices and divisors at run time",
    )


def _add_run_options(parser: argparse.ArgumentParser, diagnoses: bool) -> None:
    add = parser.add_argument_group("running").add_argument
    add("--threads", type=int, metavar="N", help="default: every core that the process may use")
    if diagnoses:
        add("--timeout", type=float, metavar="S", help="for each attempt (default: 600)")
        add("--memory-limit", type=_non_negative(float), metavar="MB", help="for each attempt")
    else:
        add("--timeout", type=float, metavar="S", help="stop a call that runs longer")
        add("--verify", action="store_true", help="compare the outputs with the source's")
    add(
        "--tolerance",
        type=_non_negative(float),
        help="the error that is allowed, relative to an output's largest value",
    )
    add(
        "--sample",
        action="append",
        default=[],
        metavar="FILE",
        help="also verify on the inputs in this .npz, .npy or .pt file; repeat it for each call",
    )
    add("--no-vary", action="store_true", help="verify on no other values or sizes")


def _level(text: str) -> str:
    """Such as "tile" or "tile-ir"."""
    return text.removesuffix("-ir")


def _non_negative(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be finite and not negative, but is {text}")
        return kind(text)

    return number
