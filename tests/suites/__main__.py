"""Runs an outside suite, prints the cases that do not pass, and counts the verdicts.

    python -m tests.suites opinfo [REGEX]

Groups run in forked children, so a crash or a hang is one more verdict.
"""

import argparse
import gc
import importlib
import re
import time
from collections import Counter
from functools import partial

import torch

import tessera_tvm as tessera
from tessera_tvm.base.isolation import Limits, isolated, send
from tests.suites.kit import Verdict, expected_failures, verdict_of

SUITES = "onnx_nodes", "opinfo", "opinfo_symbolic", "architectures", "architectures_dynamic"
_LIMITS = Limits(seconds=300, memory=6 << 30)
_CHILD_SECONDS = 15  # after which a child takes no new group


def _run_some(suite, groups):
    started = time.monotonic()
    for group in groups:
        if time.monotonic() - started > _CHILD_SECONDS:
            break
        send(group)
        for name, check in suite.cases(group):
            send((name, verdict_of(check)))


def verdicts(suite, groups):
    while groups:
        outcome = isolated(partial(_run_some, suite, groups), _LIMITS)
        begun = [x for x in outcome.events if isinstance(x, str)]
        yield from (x for x in outcome.events if not isinstance(x, str))
        if outcome.death:
            yield begun[-1], Verdict("error", f"{outcome.death}: {outcome.output[-400:]!r}")
        groups = groups[len(begun) :]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("pattern", nargs="?", default="", help="of the groups to run")
    parser.add_argument("--all", action="store_true", help="also print passing and unfit cases")
    args = parser.parse_args()
    suite, counts = importlib.import_module(f"tests.suites.{args.suite}"), Counter()
    groups = [x for x in suite.groups() if re.search(args.pattern, x)]
    torch.set_num_threads(1)
    tessera.compile(torch.nn.Linear(8, 8).eval(), (torch.ones(2, 8),), threads=1)  # imports once
    gc.freeze()
    surprises = 0
    for name, (kind, detail) in verdicts(suite, groups):
        counts[kind] += 1
        is_new = kind != "unfit" and kind != expected_failures(args.suite).get(name, "pass")
        surprises += is_new
        if args.all or is_new or kind not in ("pass", "unfit"):
            print(name, kind, "(unexpected)" * is_new, detail, flush=True)
    print(f"{counts['pass']} of {counts.total() - counts['unfit']} pass: {dict(counts)}")
    return int(surprises > 0)


if __name__ == "__main__":
    raise SystemExit(main())
