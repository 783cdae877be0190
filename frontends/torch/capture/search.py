"""Decides which calls to trace: the example, the calls after it, and each branch's other side."""

from __future__ import annotations

import dataclasses
import enum
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import sympy
from torch.export import ExportedProgram

from tessera_tvm.base.errors import ExportError, Location, TesseraError
from tessera_tvm.base.logging import LOG
from tessera_tvm.frontends.torch.capture import branch_points, dynamic_inputs, first_call, traces
from tessera_tvm.frontends.torch.capture.call_tracer import Call, Shell
from tessera_tvm.frontends.torch.capture.dynamic_inputs import Point, Variables
from tessera_tvm.frontends.torch.capture.opaque_values import DRAW, Unread, WasRead
from tessera_tvm.frontends.torch.capture.state import (
    STATE_HINT,
    Stage,
    State,
    changed_paths,
    refusal,
)
from tessera_tvm.frontends.torch.capture.traces import Trace
from tessera_tvm.frontends.torch.exported_model import Region, Variable
from tessera_tvm.frontends.torch.fx.aliases import Memory
from tessera_tvm.frontends.torch.tracing.errors import failure
from tessera_tvm.frontends.torch.tracing.locations import of_exception
from tessera_tvm.frontends.torch.tracing.size_conditions import Purpose

MAX_TRACES = 24
_MAX_CONDITIONS = 8  # on the arguments' sizes on one line; a loop has as many as it has trips


class _Urgency(enum.IntEnum):
    NEEDED = enum.auto()  # the example, and the calls that follow it
    NEXT_CALL = enum.auto()
    BRANCH = enum.auto()
    SHAPE = enum.auto()


class _Outdated(Exception):
    """More is known about the model's state than when the search began."""


@dataclass(frozen=True)
class Found:
    first: ExportedProgram
    traces: list[Trace]
    start: Stage
    bounds: dict[sympy.Symbol, Variable]


def search(call: Call, variables: Variables) -> Found:
    state, programs = State(call.module), []  # type: ignore[var-annotated]
    while True:
        attempt = _Search(call, variables, state, programs)
        try:
            attempt.run()
        except _Outdated:
            continue
        return Found(programs[0], attempt.traces, attempt.stages[0], attempt.bounds)


class _Search:
    def __init__(
        self, call: Call, variables: Variables, state: State, first: list[ExportedProgram]
    ) -> None:
        self._call, self._state, self._first = call, state, first
        self._example, self._version = variables.example, state.version
        self.bounds = dict(variables.bounds)
        self.stages: list[Stage] = []
        self.traces: list[Trace] = []
        self._tried: dict[int, list[Region]] = defaultdict(list)  # by stage
        self._turned: dict[tuple[int, Location], set[sympy.Basic]] = defaultdict(set)
        self._goals: list[tuple[_Urgency, int, int, Callable[[], Point | None]]] = []
        self._serial = itertools.count()

    def run(self) -> None:
        start = self._state.first_stage()
        wide = dynamic_inputs.widened(self._call.leaves, self._example, self.bounds)
        stage = self._number(start)
        try:
            self._trace(_Urgency.NEEDED, stage, {**wide, **start.point()})
        except TesseraError:
            if wide == self._example:
                raise
            # The example's size of 1 may be broadcast, and other sizes may still agree.
            self._trace(_Urgency.NEEDED, stage, {**self._example, **start.point()})
            self._pursue()
            growing = [x for x in wide if wide[x] != self._example[x]]
            if all(trace.case.values.get(x) == 1 for trace in self.traces for x in growing):
                raise
        else:
            self._visit(_Urgency.NEXT_CALL, start, self._example)
            self._pursue()

    def _pursue(self) -> None:
        while self._goals:
            urgency, _, stage, find = heapq.heappop(self._goals)
            point = find()
            served = (x.case.regions[0] for x in self.traces if x.case.stage == stage)
            if point is None or any(branch_points.holds(region, point) for region in served):
                continue
            if sum(map(len, self._tried.values())) < MAX_TRACES:
                self._trace(urgency, stage, point)
            elif urgency is _Urgency.NEEDED:
                raise self._endless(stage)
            else:
                return

    def _number(self, stage: Stage) -> int:
        known = (n for n, x in enumerate(self.stages) if not changed_paths(x, stage))
        if (number := next(known, len(self.stages))) == len(self.stages):
            self.stages.append(stage)
            self.bounds |= {
                x: Variable(0 if dynamic_inputs.is_size(x) else None) for x in stage.point()
            }
        return number

    def _visit(self, urgency: _Urgency, stage: Stage, sizes: Point) -> int:
        """Plan a call with the arguments' variables at `sizes`, and return the stage's number."""
        number, point = (
            self._number(stage),
            {**{x: sizes[x] for x in self._example}, **stage.point()},
        )
        self._plan(urgency, number, lambda: point)
        return number

    def _plan(self, urgency: _Urgency, stage: int, find: Callable[[], Point | None]) -> None:
        heapq.heappush(self._goals, (urgency, next(self._serial), stage, find))

    def _is_new(self, stage: int, point: Point) -> bool:
        return not any(branch_points.holds(region, point) for region in self._tried[stage])

    def _trace(self, urgency: _Urgency, stage: int, point: Point) -> None:
        shell = Shell(self._call, self._state, self.stages[stage], point, self.bounds)
        try:
            trace = self._attempt(shell, urgency is _Urgency.NEEDED)
        except TesseraError as error:
            region = traces.region_of(shell)
            if urgency is _Urgency.NEEDED:
                self._branch_from(shell, stage, _ending_in_branch(region))
                raise
            self._branch_from(shell, stage, region)
            LOG.debug("calls such as %s will be refused: %s", point, error.message)
            return
        next_urgency = min(urgency, _Urgency.NEXT_CALL)
        after = self._visit(next_urgency, shell.after, point)
        case = dataclasses.replace(
            trace.case, stage=stage, next_stage=after, is_needed=urgency is _Urgency.NEEDED
        )
        self.traces.append(dataclasses.replace(trace, case=case))
        self._branch_from(shell, stage, case.regions[0])

    def _attempt(self, shell: Shell, is_needed: bool) -> Trace:
        try:
            memory = Memory(traces.exported(shell))
            self._first += [] if self._first else [first_call.first_call(shell, memory.original)]
            traces.learn_writes(memory, self._state)
            self._state.learn(shell.stage, shell.after)
            if self._state.version == self._version:
                trace = traces.finished(shell, memory)
                if self._state.version == self._version:
                    return trace
        except WasRead as read:
            if not self._state.keep_literal([read.path]):
                raise _unreadable(read) from None
        except TesseraError:
            raise
        except Exception as error:
            if not self._learn_from_failure(shell, is_needed):
                when = " on a later call" if self.traces else ""
                raise failure(f"torch.export could not trace the model{when}", error) from error
        raise _Outdated

    def _learn_from_failure(self, shell: Shell, is_needed: bool) -> bool:
        """Whether a trace may have failed for a reason of ours, which the next will not have."""
        for tensor in shell.methods.written:
            self._state.note_written(tensor)
        if self._state.version != self._version or not is_needed:
            return self._state.version != self._version
        is_len = shell.numbers.were_lengths and self._state.keep_len()
        return is_len or self._state.keep_literal(shell.stage.key)

    def _branch_from(self, shell: Shell, stage: int, region: Region) -> None:
        point = shell.point
        self._tried[stage].append(region)
        if shell.fixed.keys() - self._example.keys():
            wider = dynamic_inputs.widened(shell.stage.leaves(), point, self.bounds)
            self._plan(_Urgency.BRANCH, stage, lambda: wider)
        for index, condition in enumerate(region):
            if condition.purpose is not Purpose.REQUIREMENT:
                find = partial(self._other_side, stage, region, index, point)
                self._plan(_Urgency[condition.purpose.name], stage, find)

    def _other_side(self, stage: int, region: Region, index: int, point: Point) -> Point | None:
        condition = region[index]
        turned = self._turned[stage, condition.where]
        is_of_state = condition.expr.free_symbols.isdisjoint(self._example)
        if len(turned) >= _MAX_CONDITIONS and condition.expr not in turned and not is_of_state:
            return None
        usual = next((x.case.regions[0] for x in self.traces if x.case.stage == stage), ())
        is_new = partial(self._is_new, stage)
        found = branch_points.other_side(region, index, point, self.bounds, is_new, usual)
        turned |= {condition.expr} if found else set()
        return found

    def _endless(self, stage: int) -> ExportError:
        paths = changed_paths(self.stages[stage - 1], self.stages[stage])
        paths = paths or [slot.path for slot in self.stages[stage].slots]
        if "__bytes__" in paths[0] and paths[0][:-1] in self._state.origin.fixed:
            return _unreadable(WasRead(Unread((), DRAW)))
        problem = (
            "the model changes {name} at every call, in a way that compiled code cannot follow"
        )
        return refusal(problem, paths[0])


def _ending_in_branch(region: Region) -> Region:
    """The last question of a trace that failed is often the check that it failed."""
    is_check = region and isinstance(region[-1].expr, sympy.Ne)
    last = [dataclasses.replace(region[-1], purpose=Purpose.BRANCH)] if is_check else region[-1:]
    return (*region[:-1], *last)


def _unreadable(read: WasRead) -> ExportError:
    return ExportError(
        f"the model uses {read.what}, which would be the same at every call once it is compiled",
        where=of_exception(read),
        hints=["draw random numbers with torch" if "random" in read.what else STATE_HINT],
    )
