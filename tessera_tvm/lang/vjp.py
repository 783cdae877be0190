"""Reverse-mode differentiation from a tape to a tape, which can be differentiated in turn."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

import torch

from tessera_tvm.lang import dtypes, primitives
from tessera_tvm.lang.operators import Definition, Op, Tape, VjpOrigin, specialize
from tessera_tvm.lang.tape import TapeBuilder, as_op


@lru_cache(maxsize=4096)
def vjp_of_op(op: Op, wrt: tuple[int, ...], seeded: tuple[int, ...]) -> Op:
    """Returns the operator that gives the gradients of the operands at the positions `wrt`.

    It takes all the operands of `op`, and then the gradients of the `seeded` results.
    """
    forward, count = op.definition, len(op.operands)

    def vjp(*values: torch.Tensor, **parameters: object) -> list[torch.Tensor]:
        operands, seeds = values[:count], values[count:]
        if forward.vjp:
            gradients = forward.vjp(*seeds, *operands, **parameters)
            return [gradients[n] for n in wrt]

        def of_varied(*varied: torch.Tensor) -> list[torch.Tensor]:
            replaced = dict(enumerate(operands)) | dict(zip(wrt, varied, strict=True))
            results = forward.function(*replaced.values(), **parameters)
            return [results[n] for n in seeded] if isinstance(results, tuple | list) else [results]

        return list(torch.func.vjp(of_varied, *(operands[n] for n in wrt))[1](list(seeds)))

    operands = op.operands + tuple(op.results[n].gradient for n in seeded)
    results = tuple(op.operands[n].gradient for n in wrt)
    definition = Definition(vjp, f"gradient of {forward.name}")
    return Op(definition, op.parameters, operands, results, vjp_of=VjpOrigin(op, wrt, seeded))


class _BackwardPass:
    """Appends the VJP of each step to the tape that holds the steps."""

    def __init__(self, builder: TapeBuilder, wrt: Iterable[int]) -> None:
        self.builder = builder
        self.varied = set(wrt)  # the values that depend differentiably on `wrt`
        self.gradients: dict[int, int] = {}

    def emit(self, step: int, definition: Definition, *operands: int, **parameters: object) -> int:
        """Appends an operator that has the hint and the call site of an existing step."""
        builder = self.builder
        op = specialize(definition, tuple(builder.specs[x] for x in operands), **parameters)
        return builder.add(op, operands, builder.steps[step][2], builder.sites[step])[0]

    def accumulate(self, step: int, values: Iterable[int], gradients: Iterable[int]) -> None:
        for value, gradient in zip(values, gradients, strict=True):
            if value in self.gradients:
                gradient = self.emit(step, primitives.add, self.gradients[value], gradient)
            self.gradients[value] = gradient

    def gradient_or_zeros(self, value: int) -> int:
        if value in self.gradients:
            return self.gradients[value]
        dtype, shape = self.builder.specs[value].gradient
        return self.emit(-1, primitives.full, shape=shape, value=0, dtype=dtype)

    def run(self, steps: range) -> None:
        builder = self.builder
        for step in steps:
            op, operands, _ = builder.steps[step]
            if not op.definition.stops_gradient and not self.varied.isdisjoint(operands):
                results = builder.results[step]
                self.varied.update(x for x in results if dtypes.is_inexact(builder.specs[x].dtype))
        for step in reversed(steps):
            self._differentiate(step)

    def _differentiate(self, step: int) -> None:
        builder = self.builder
        (op, operands, hint), results = builder.steps[step], builder.results[step]
        seeded = tuple(n for n, x in enumerate(results) if x in self.gradients)
        wrt = tuple(n for n, x in enumerate(operands) if x in self.varied)
        if not seeded or not wrt or op.definition.stops_gradient:
            return
        seeds = [self.gradients[results[n]] for n in seeded]
        if op.definition.passes_gradient:
            self.accumulate(step, operands[:1], seeds)
        elif op.definition.transpose:
            definition, parameters = op.definition.transpose(op)
            like = operands[:1] if definition.constraint else ()
            if 0 in wrt:
                gradient = self.emit(step, definition, *seeds, *like, **parameters)
                self.accumulate(step, operands[:1], [gradient])
        elif op.tape:  # a checkpoint, whose rerun reads copies so that no pass merges the two runs
            count = op.parameters["recomputed"]
            copies = [self.emit(step, primitives.stored, x) for x in operands[:count]]
            start = len(builder.steps) - count
            rerun = builder.inline(op.tape, [*copies, *operands[count:]], keep_checkpoints=True)
            steps = range(start, len(builder.steps))
            self.accumulate(step, (rerun[n] for n in seeded), seeds)
            self.run(steps)
        else:
            vjp = vjp_of_op(op, wrt, seeded)
            gradients = builder.add(vjp, (*operands, *seeds), hint, builder.sites[step])
            self.accumulate(step, (operands[n] for n in wrt), gradients)


@lru_cache(maxsize=256)
def vjp_of_tape(tape: Tape, count: int) -> Op:
    """Differentiates a tape's first `count` outputs with respect to its remaining outputs.

    The returned operator takes the tape's inputs, and then a gradient for each of those `count`.
    """
    builder = TapeBuilder(tape.inputs + tuple(spec.gradient for spec in tape.results[:count]))
    outputs = builder.inline(tape, range(len(tape.inputs)), keep_checkpoints=True)
    backward, steps = _BackwardPass(builder, outputs[count:]), range(len(builder.steps))
    backward.accumulate(-1, outputs[:count], range(len(tape.inputs), len(builder.inputs)))
    backward.run(steps)
    gradients = [backward.gradient_or_zeros(x) for x in outputs[count:]]
    return as_op(builder.finish(gradients), "backward")
