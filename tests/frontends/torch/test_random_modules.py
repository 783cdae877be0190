"""Random modules give eager's results, change their inputs as eager does, and stay untouched.

`python -m tests.frontends.torch.test_random_modules FIRST LAST` runs a range of seeds.
"""

import collections
import copy
import sys
import traceback

import pytest
import torch
from torch.export import Dim

import tessera_tvm as tessera
from tessera_tvm.errors import ExportError, TesseraError
from tests.frontends.torch import random_modules
from tests.frontends.torch.kit import contents
from tests.marks import with_slow

# The only reasons for which one of these modules may be refused.
REFUSALS = ("share memory", "shares memory", "depend on the layout", "the model fixes")


def outcomes(seed):
    """What became of the module and of each call. A wrong answer raises."""
    sample = random_modules.draw(seed)
    net, eager, example = sample.module(), sample.module(), sample.calls[0]
    shapes = ({0: Dim("n")}, {0: Dim("m")}) if sample.is_dynamic else None
    inputs = sample.inputs(example)
    before = contents([net, *inputs])[1]
    try:
        model = tessera.compile(net, inputs, dynamic_shapes=shapes, threads=1)
    except ExportError as error:
        if not any(reason in error.message for reason in REFUSALS):
            raise
        return ["module refused"]
    finally:
        assert contents([net, *inputs])[1] == before
    found = ["module compiled"]
    for call in sample.calls:
        ours, theirs, advanced = sample.inputs(call), sample.inputs(call), copy.deepcopy(eager)
        try:
            expected = advanced(*theirs)
        except (RuntimeError, IndexError, ValueError):
            continue
        try:
            actual = model(*ours)
        except TesseraError as error:
            is_layout = error.code == "E_LAUNCH_BAD_LAYOUT" and call.layout != example.layout
            if not is_layout and call.rows == example.rows and call is example:
                raise
            torch.testing.assert_close(ours, sample.inputs(call))
            found.append("layout refused" if is_layout else "sizes refused")
            continue
        torch.testing.assert_close((actual, ours), (expected, theirs), msg=lambda x: f"{call}: {x}")  # noqa: B023
        eager = advanced
        found.append("call matched")
    assert contents([net, *inputs])[1] == before
    return found


@pytest.mark.parametrize("first", with_slow(range(0, 200, 8), *range(8, 200, 8)))
def test_random_modules_match_eager(first):
    counts = collections.Counter(x for seed in range(first, first + 8) for x in outcomes(seed))
    assert counts["call matched"] > 4 * (counts["sizes refused"] + 8 * counts["module refused"])


def main(first, last):
    counts = collections.Counter()
    for seed in range(first, last):
        try:
            counts.update(outcomes(seed))
        except Exception:
            counts["FAILED"] += 1
            print(f"seed {seed}\n{random_modules.draw(seed).source}{traceback.format_exc(0)}")
        if (seed + 1) % 100 == 0 or seed + 1 == last:
            print(f"seeds {first} to {seed}: {dict(counts)}", flush=True)
    return bool(counts["FAILED"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
