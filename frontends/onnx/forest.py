"""Evaluates an ensemble of decision trees. Each of ONNX's forms of one becomes a `Forest`."""

from dataclasses import dataclass

import numpy as np
from tvm import ir, tirx

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.ir.builder import constant, dtype, shape
from tessera_tvm.ir.loops import Loops, Variable, custom_kernel, load
from tessera_tvm.ir.types import Dim, Value

MODES = "LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"  # numbered as `TreeEnsemble` numbers them

# By mode, one bit for each outcome that takes the true branch: less, equal, greater and NaN.
_OUTCOMES = np.array([0b0011, 0b0001, 0b0110, 0b0100, 0b0010, 0b1101])
_LANES = 8  # samples that walk one tree side by side, so that their loads overlap
_BLOCK = 64  # samples that take each tree while it is in the cache


@dataclass(frozen=True)
class Forest:
    """Branches are numbered from 0. A negative root or child is the leaf `-1 - number`."""

    roots: np.ndarray
    features: np.ndarray  # for each branch, like the next four
    thresholds: np.ndarray
    modes: np.ndarray  # any but MEMBER
    nan_is_true: np.ndarray
    children: np.ndarray  # the false one, and the true one
    targets: np.ndarray  # (leaf, entry), padded with the number of targets
    weights: np.ndarray  # the same
    count: int  # of targets

    def depths(self) -> np.ndarray:
        """Returns each tree's depth, after checking that every walk ends in a leaf."""
        links = np.append(self.roots, self.children)
        if not (-len(self.targets) <= links.min() <= links.max() < len(self.features)):
            raise sizes.mismatch("a tree refers to a node that does not exist")
        depths, level = (
            np.zeros(len(self.roots), np.int64),
            np.stack([np.arange(len(self.roots)), self.roots]),
        )
        for depth in range(1, len(self.features) + 2):
            trees, nodes = np.unique(level[:, level[1] >= 0], axis=1)
            if not nodes.size:
                return depths
            depths[trees], level = depth, np.stack([trees.repeat(2), self.children[nodes].ravel()])
        raise sizes.mismatch("a tree has a cycle")


def _tables(forest: Forest) -> list[np.ndarray]:
    """Returns the kernel's tables. Leaves come first among its nodes, and lead to themselves."""
    leaves = len(forest.targets)

    def renumbered(links: np.ndarray) -> np.ndarray:
        return np.where(links < 0, -1 - links, links + leaves)

    outcomes = _OUTCOMES[forest.modes] | (forest.nan_is_true != 0) << 3
    branches = np.column_stack([renumbered(forest.children), forest.features, outcomes])
    nodes = np.concatenate([np.arange(leaves)[:, None] * [1, 1, 0, 0], branches])
    trees = np.column_stack([renumbered(forest.roots), forest.depths()])
    return [trees, nodes.astype(np.int32), np.append(np.zeros(leaves), forest.thresholds)]


def scores(forest: Forest, x: Value, combine: str) -> Value:
    """Returns (sample, target) in float64. `combine` is "SUM", "MIN" or "MAX".

    A target that no leaf adds to keeps 0 for a sum, and an infinity otherwise.
    """
    targets = forest.targets
    if forest.features.min(initial=0) < 0 or targets.min() < 0 or targets.max() > forest.count:
        raise sizes.mismatch("a tree has a feature or a target that is out of range")
    needed = int(forest.features.max(initial=0)) + 1
    sizes.require_at_most(needed, shape(x)[1], f"the trees read {needed} features")
    samples, (trees, nodes, thresholds) = shape(x)[0], _tables(forest)
    blocks = (samples + _BLOCK - 1) // _BLOCK
    neutral, join = {"SUM": (0.0, tirx.Add), "MIN": (np.inf, tirx.min), "MAX": (-np.inf, tirx.max)}[
        combine
    ]

    def write(loops: Loops, *arrays: tirx.Buffer) -> None:
        rows, trees, nodes, thresholds, targets, weights, totals = arrays

        def child(node: ir.Expr, row: Dim) -> ir.Expr:
            value, limit = (
                load(rows, row, load(nodes, node, 2).astype("int64")),
                load(thresholds, node),
            )
            outcome = (value >= limit).astype("int32") + (value > limit).astype("int32")
            if str(value.ty).startswith("float"):
                outcome += tirx.isnan(value).astype("int32") * 3
            return load(nodes, node, (load(nodes, node, 3) >> outcome & 1).astype("int64"))

        def walk(tree: Dim, first: Dim) -> None:
            at = [Variable(loops, "node", load(trees, tree, 0)) for _ in range(_LANES)]
            with loops.range(load(trees, tree, 1), "level"):
                for lane, node in enumerate(at):
                    node.set(child(node.get(), tirx.min(first + lane, samples - 1)).astype("int64"))
            for lane, node in enumerate(at):
                with loops.range(forest.targets.shape[1], "entry") as entry:
                    place = first + lane, load(targets, node.get(), entry)
                    total = join(load(totals, *place), load(weights, node.get(), entry))
                    loops.store(totals, total, *place)

        with loops.range(blocks, "block", parallel=True) as block:
            top = tirx.const(_BLOCK, "int64") * block
            with loops.range(_BLOCK) as row, loops.range(forest.count + 1) as target:
                loops.store(totals, tirx.const(neutral, "float64"), top + row, target)
            groups = (tirx.min(samples - top, _BLOCK) + _LANES - 1) // _LANES
            with loops.range(len(forest.roots), "tree") as tree, loops.range(groups) as group:
                walk(tree, top + group * _LANES)

    tables = trees, nodes, thresholds.astype(dtype(x)), targets, forest.weights.astype(np.float64)
    result = (blocks * _BLOCK, forest.count + 1), "float64"
    (totals,) = custom_kernel("tree_ensemble", [x, *map(constant, tables)], [result], write)
    return P.cast(
        shapes.narrow(shapes.narrow(totals, 0, 0, samples), 1, 0, forest.count), "float64"
    )
