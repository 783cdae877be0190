"""Converts an `If` whose branches give different ranks, as PyTorch writes for `squeeze(axis)`.

Ranks must be known at compile time, so the rest of the graph is converted once after each branch.
Usually it fits only one of them. The other is then left out, and a run-time check says why.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm.relax import op as R

from tessera_tvm.base.errors import ModelImportError
from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.subgraph_values import RanksDiffer, as_any_rank, branch_on
from tessera_tvm.frontends.onnx.values import OnnxValue

Rest = Callable[[], list[OnnxValue]]  # converts the `If` and the nodes after it


@dataclass
class _Unfit(Exception):
    side: bool
    error: ModelImportError


def both_ways(
    split: RanksDiffer,
    rest: Rest,
    declared: Sequence[int | None],
    allows_any_rank: bool,
    is_inlined: bool,
) -> list[OnnxValue]:
    """Returns the graph's outputs. `declared` holds their ranks in the file, where it has them.

    If they differ in a graph that `is_inlined`, the graph around it is split instead.
    """
    condition = split.condition

    def assuming(side: bool, any_rank: Sequence[int] = ()) -> list[OnnxValue]:
        try:
            with sizes.assuming(condition, side):
                return [as_any_rank(x) if n in any_rank else x for n, x in enumerate(rest())]
        except ModelImportError as error:
            raise _Unfit(side, error) from error

    def only(side: bool, reason: str) -> list[OnnxValue]:
        message = f"these inputs take a branch that was left out, since {reason}"
        sizes.require(condition if side else R.logical_not(condition), message)
        with sizes.assuming(condition, side):
            return rest()

    try:
        # The higher rank is the likelier to be unfit, and finding that first saves a conversion.
        first = split.higher
        chooses_first = condition if first else R.logical_not(condition)
        try:
            return branch_on(chooses_first, lambda: assuming(first), lambda: assuming(not first))
        except RanksDiffer as outputs:
            pairs = list(zip(*outputs.ranks, strict=True))
        varying = [n for n, (a, b) in enumerate(pairs) if a != b]
        if is_inlined:
            raise split
        if allows_any_rank:
            sides = lambda: assuming(first, varying), lambda: assuming(not first, varying)
            return branch_on(chooses_first, *sides)
        is_first = all(declared[n] == pairs[n][0] for n in varying)
        reason = "it gives a result another rank, which only an InferenceSession can return"
        return only(first == is_first, reason)
    except _Unfit as unfit:
        return only(not unfit.side, f"after it {unfit.error.message}")
