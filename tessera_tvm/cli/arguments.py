"""Defines and parses the options of every command."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any, NoReturn

from tessera_tvm.base.errors import OptionError
from tessera_tvm.cli import commands, conflicts, diagnosis, tuning
from tessera_tvm.cli.output import Result
from tessera_tvm.debug.model_files import EXAMPLES
from tessera_tvm.debug.report import PHASES
from tessera_tvm.runtime.artifact import LEVELS

_MODEL_HELP = f"a .onnx, .pt2 or .tessera file, model.py[:name], or {' or '.join(EXAMPLES)}"


class _Parser(ArgumentParser):
    """Raises `OptionError`, and refuses abbreviations: `--trace` would match `--traceback`."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise OptionError(message, hints=f"see `{self.prog} --help`")


def parse(words: Sequence[str]) -> Namespace:
    """Parses and checks a command line. `given` names the options not left at their defaults."""
    args = (parser := _build_parser()).parse_args(words)
    defaults = vars(parser.parse_args([args.name, "model"]) if "model" in args else args)
    args.given = {name for name, value in vars(args).items() if value != defaults[name]}
    conflicts.check(args)
    return args


def _build_parser() -> ArgumentParser:
    parser = _Parser(
        prog="tessera",
        description="Compile PyTorch and ONNX models, then run, check and time them.",
        epilog=f"Try: tessera bench {next(iter(EXAMPLES))} --verify",
    )
    parser.add_argument("--version", action="version", version=metadata.version("tessera-tvm"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", dest="name")

    def plain_command(name: str, run: Callable[[Namespace], Result]) -> ArgumentParser:
        sub = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__)
        sub.set_defaults(command=run)
        sub.add_argument("--json", action="store_true", help="print one JSON object")
        return sub

    def command(name: str, run: Callable[[Namespace], Result]) -> ArgumentParser:
        """Adds a command that takes a model."""
        sub = plain_command(name, run)
        sub.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
        sub.add_argument("--traceback", action="store_true", help="show where an error was raised")
        _add_input_options(sub)
        _add_compile_options(sub)
        if name not in ("ir", "tune"):
            _add_run_options(sub, is_diagnosis=run.__module__ == diagnosis.__name__)
        return sub

    add = command("compile", commands.compile_).add_argument
    add("-o", "--output", metavar="FILE", help="default: the model's name, with .tessera")
    add = command("run", commands.run).add_argument
    add("-o", "--output", metavar="FILE", help="save the outputs as .npy (if only one) or .npz")
    add = command("bench", commands.bench).add_argument
    add("--seconds", type=_NUMBER, default=2.0, help="how long to time (default: 2)")
    add("--profile", action="store_true", help="also list the slowest kernels")
    add = command("ir", commands.ir).add_argument
    add("--level", "--emit", type=_level, choices=LEVELS, default="graph", help="default: graph")
    add("--debug", action="store_true", help="also log each pass, with its time")
    add("--risks", action="store_true", help="list bool arithmetic, mixed dtypes and the like")
    add("--html", metavar="FILE", help="write the explorer there, even if compiling fails")
    add = command("prof", commands.prof).add_argument
    add("--seconds", type=_NUMBER, default=1.0, help="how long to time (default: 1)")
    add("--metrics", metavar="NAME,...", help="flops, bandwidth or occupancy (default: all)")
    add("--trace", metavar="FILE", help="write a Chrome trace, which Perfetto opens")
    add("--roofline", metavar="FILE", help="write a roofline plot, as SVG")
    add("-o", "--output", metavar="FILE", help="save the profile, as JSON")
    add("--compare", metavar="FILE", help="also show what has changed since a saved profile")
    add("--crash-dump", metavar="FOLDER", help="triage the model first, and dump it if it fails")
    add = command("triage", diagnosis.triage).add_argument
    add("-o", "--output", **_repeated("FILE"), help="save the report as .json, .md or JUnit .xml")
    add("--dump", metavar="FOLDER", help="write a crash dump there if the model fails")
    add("--components", nargs="?", const=1, type=_COUNT, metavar="DEPTH", help="list submodules")
    add(
        "--git-bisect",
        nargs="?",
        const="any",
        choices=["any", *PHASES],
        help="exit as `git bisect run` expects, for a failure in this phase",
    )
    command("bisect", diagnosis.bisect)
    add = command("reduce", diagnosis.reduce).add_argument
    add("-o", "--output", default="repro", metavar="FOLDER", help="default: repro")
    add("--budget", type=_NUMBER, default=600.0, help="seconds to search (default: 600)")
    _add_tuning_options(command("tune", tuning.tune))
    add = plain_command("cache", tuning.cache).add_argument
    add("action", choices=("list", "export", "merge", "clear"))
    add("file", nargs="?", metavar="FILE", help="the file to export to, or to merge")
    plain_command("doctor", diagnosis.doctor)
    plain_command("include", commands.include)
    return parser


def _add_tuning_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("tuning").add_argument
    add("--budget", type=_NUMBER, default=60.0, help="seconds to search (default: 60)")
    add("--dry-run", action="store_true", help="list every kernel, and tune nothing")
    add("--database", metavar="FOLDER", help="use and fill the MetaSchedule JSON database there")
    add("--verbose", action="store_true", help="print each candidate")
    add("--sizes", **_repeated("NAME=N,..."), help="the symbolic sizes to tune at")
    add("--reorder", action="store_true", help="also try plans that sum in another order")
    add("--rpc", metavar="HOST:PORT[/KEY]", help="measure through a TVM RPC server or tracker")
    add("--kit", metavar="FILE", help="write the candidates there, to be measured elsewhere")
    add("--threads", type=int, metavar="N", help="default: every core that the process may use")
    add("-o", "--output", metavar="FILE", help="also save the tuned model")


def _add_input_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("inputs (those not given are made at random)").add_argument
    add("-i", "--input", **_repeated("[NAME=]FILE"), help="a .npy, .npz or .pt file of inputs")
    add(
        "--shape",
        **_repeated("[NAME=]SHAPE[:DTYPE]"),
        help="the shape of a random input, such as ids=1x128:int64",
    )
    add("--seed", type=_COUNT, default=0, help="the seed of the random inputs (default: 0)")


def _add_compile_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("compiling").add_argument
    add(
        "--target",
        action="append",
        help="such as cpu (the default), cpu:x86-64-v3, cuda, cuda:sm_90 or rocm:gfx942;"
        " repeat it for one artifact with code for several CPUs",
    )
    add("--precision", help="tf32, fp16, bf16, int8, int8-weights or int4-weights")
    add("--keep-float32", action="append", metavar="LAYER", help="exempt a layer from --precision")
    add("--emulate", action="store_true", default=None, help="run a GPU's kernels on the CPU")
    add("-O", "--opt-level", type=int, metavar="N", help="default: 2")
    add(
        "--disable-pass",
        action="append",
        dest="disabled_passes",
        metavar="NAME",
        help="turn off a pass or a rule",
    )
    add("--plugin", **_repeated("MODULE"), help="a file or module of converters and extra_passes")
    add(
        "--no-guards",
        action="store_false",
        dest="guards",
        default=None,
        help="do not check indices and divisors at run time",
    )


def _add_run_options(parser: ArgumentParser, is_diagnosis: bool) -> None:
    add = parser.add_argument_group("running").add_argument
    add("--threads", type=int, metavar="N", help="default: every core that the process may use")
    if is_diagnosis:
        add("--timeout", type=float, metavar="S", help="seconds for each attempt (default: 600)")
        add("--memory-limit", type=_NUMBER, metavar="MB", help="megabytes for each attempt")
    else:
        add("--timeout", type=float, metavar="S", help="stop a call that runs longer")
        add("--verify", action="store_true", help="compare the outputs with the source's")
    add("--tolerance", type=_NUMBER, help="the allowed error, over an output's largest value")
    add("--sample", **_repeated("FILE"), help="also verify on a .npy, .npz or .pt file; repeatable")
    add("--no-vary", action="store_true", help="do not verify on other values and sizes")


def _level(text: str) -> str:
    """Accepts "tile-ir" for "tile", and so on."""
    return text.removesuffix("-ir")


def _repeated(metavar: str) -> dict[str, Any]:
    """Returns the settings of an option that may be given any number of times."""
    return {"action": "append", "default": [], "metavar": metavar}


def _non_negative(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 <= kind(text) < math.inf:
            raise ArgumentTypeError(f"must be finite and not negative, but is {text}")
        return kind(text)

    return number


_NUMBER, _COUNT = _non_negative(float), _non_negative(int)
