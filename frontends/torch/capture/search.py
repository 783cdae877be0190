"""Decides which calls to trace: the example, the calls after it, and each branch's other side.

This is concolic testing. Each trace records its conditions on sizes, and for each condition the
search looks for sizes that make it false.
"""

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
from tessera_tvm.frontends.torch.capture.accessors import RAW_KEY
from tessera_tvm.frontends.torch.capture.call_tracer import CallTracer, ModelCall
from tessera_tvm.frontends.torch.capture.dynamic_inputs import Point, Variables
from tessera_tvm.frontends.torch.capture.opaque_values import (
    RANDOM_DRAW,
    OpaqueValue,
    OpaqueValueRead,
)
from tessera_tvm.frontends.torch.capture.state import (
    STATE_HINT,
    Stage,
    State,
    changed_paths,
    refusal,
)
from tessera_tvm.frontends.torch.capture.traces import Trace
from tessera_tvm.frontends.torch.exported_model import Region, Variable
from tessera_tvm.frontends.torch.fx.aliases import AliasAnalysis
from tessera_tvm.frontends.torch.tracing.errors import export_error
from tessera_tvm.frontends.torch.tracing.locations import of_exception
from tessera_tvm.frontends.torch.tracing.size_conditions import Purpose

MAX_TRACES = 24
_MAX_CONDITIONS = 8  # that are negated on one source line; a loop has one for each iteration


class _Priority(enum.IntEnum):
    NEEDED = enum.auto()  # the example, and the calls that follow it
    NEXT_CALL = enum.auto()  # the call after any other trace
    BRANCH = enum.auto()  # the other side of a condition with this `Purpose`
    SHAPE = enum.auto()  # the same, for `Purpose.SHAPE`


class _Outdated(Exception):
    """Restarts the search, because a trace has revealed more about the model's state."""


@dataclass(frozen=True)
class SearchResult:
    first: ExportedProgram
    traces: list[Trace]
    start: Stage
    bounds: dict[sympy.Symbol, Variable]


def search(call: ModelCall, variables: Variables) -> SearchResult:
    state, programs = State(call.module), []  # type: ignore[var-annotated]
    while True:
        attempt = _Search(call, variables, state, programs)
        try:
            attempt.run()
        except _Outdated:
            continue
        return SearchResult(programs[0], attempt.traces, attempt.stages[0], attempt.bounds)


class _Search:
    def __init__(
        self, call: ModelCall, variables: Variables, state: State, first: list[ExportedProgram]
    ) -> None:
        self._call, self._state, self._first = call, state, first
        self._example, self._version = variables.example, state.version
        self.bounds = dict(variables.bounds)
        self.stages: list[Stage] = []
        self.traces: list[Trace] = []
        self._tried: dict[int, list[Region]] = defaultdict(list)  # by stage
        self._negated: dict[tuple[int, Location], set[sympy.Basic]] = defaultdict(set)
        # A heap of the traces to make: priority, serial number, stage, and how to find the sizes.
        self._worklist: list[tuple[_Priority, int, int, Callable[[], Point | None]]] = []
        self._serial = itertools.count()

    def run(self) -> None:
        start = self._state.first_stage()
        wide = dynamic_inputs.widened(self._call.leaves, self._example, self.bounds)
        stage = self._stage_number(start)
        try:
            self._trace(_Priority.NEEDED, stage, {**wide, **start.point()})
        except TesseraError:
            if wide == self._example:
                raise
            # The example's size of 1 may be broadcast, and other sizes may still agree.
            self._trace(_Priority.NEEDED, stage, {**self._example, **start.point()})
            self._run_worklist()
            growing = [x for x in wide if wide[x] != self._example[x]]
            if all(trace.case.values.get(x) == 1 for trace in self.traces for x in growing):
                raise
        else:
            self._visit(_Priority.NEXT_CALL, start, self._example)
            self._run_worklist()

    def _run_worklist(self) -> None:
        while self._worklist:
            priority, _, stage, find = heapq.heappop(self._worklist)
            point = find()
            served = (x.case.regions[0] for x in self.traces if x.case.stage == stage)
            if point is None or any(branch_points.holds(region, point) for region in served):
                continue
            if sum(map(len, self._tried.values())) < MAX_TRACES:
                self._trace(priority, stage, point)
            elif priority is _Priority.NEEDED:
                raise self._unbounded_state_error(stage)
            else:
                return

    def _stage_number(self, stage: Stage) -> int:
        known = (n for n, x in enumerate(self.stages) if not changed_paths(x, stage))
        if (number := next(known, len(self.stages))) == len(self.stages):
            self.stages.append(stage)
            for variable in stage.point():
                self.bounds[variable] = Variable(0 if dynamic_inputs.is_size(variable) else None)
        return number

    def _visit(self, priority: _Priority, stage: Stage, sizes: Point) -> int:
        """Plans a call with the arguments' variables at `sizes`, and returns the stage's number."""
        number = self._stage_number(stage)
        point = {**{x: sizes[x] for x in self._example}, **stage.point()}
        self._plan(priority, number, lambda: point)
        return number

    def _plan(self, priority: _Priority, stage: int, find: Callable[[], Point | None]) -> None:
        heapq.heappush(self._worklist, (priority, next(self._serial), stage, find))

    def _is_new(self, stage: int, point: Point) -> bool:
        return not any(branch_points.holds(region, point) for region in self._tried[stage])

    def _trace(self, priority: _Priority, stage: int, point: Point) -> None:
        tracer = CallTracer(self._call, self._state, self.stages[stage], point, self.bounds)
        try:
            trace = self._attempt(tracer, priority is _Priority.NEEDED)
        except TesseraError as error:
            region = traces.region_of(tracer)
            if priority is _Priority.NEEDED:
                self._branch_from(tracer, stage, _ending_in_branch(region))
                raise
            self._branch_from(tracer, stage, region)
            LOG.debug("calls such as %s will be refused: %s", point, error.message)
            return
        next_priority = min(priority, _Priority.NEXT_CALL)
        after = self._visit(next_priority, tracer.after, point)
        case = dataclasses.replace(
            trace.case, stage=stage, next_stage=after, is_needed=priority is _Priority.NEEDED
        )
        self.traces.append(dataclasses.replace(trace, case=case))
        self._branch_from(tracer, stage, case.regions[0])

    def _attempt(self, tracer: CallTracer, is_needed: bool) -> Trace:
        """Makes one trace, or raises `_Outdated` if it changes what is known of the state."""
        try:
            aliases = AliasAnalysis(traces.run_export(tracer))
            self._first += [] if self._first else [first_call.as_program(tracer, aliases.original)]
            traces.learn_writes(aliases, self._state)
            self._state.learn(tracer.stage, tracer.after)
            if self._state.version == self._version:
                trace = traces.to_trace(tracer, aliases)
                if self._state.version == self._version:
                    return trace
        except OpaqueValueRead as read:
            if not self._state.keep_literal([read.path]):
                raise _opaque_read_error(read) from None
        except TesseraError:
            raise
        except Exception as error:
            if not self._learn_from_failure(tracer, is_needed):
                when = " on a later call" if self.traces else ""
                message = f"torch.export could not trace the model{when}"
                raise export_error(message, error) from error
        raise _Outdated

    def _learn_from_failure(self, tracer: CallTracer, is_needed: bool) -> bool:
        """Whether our own substitutions may have made a trace fail, so that a retry could pass."""
        for tensor in tracer.methods.written:
            self._state.note_written(tensor)
        if self._state.version != self._version or not is_needed:
            return self._state.version != self._version
        is_len = tracer.numbers.gave_symbolic_len and self._state.keep_len()
        return is_len or self._state.keep_literal(tracer.stage.key)

    def _branch_from(self, tracer: CallTracer, stage: int, region: Region) -> None:
        """Plans a trace for the other side of each condition in a region."""
        point = tracer.point
        self._tried[stage].append(region)
        if tracer.fixed.keys() - self._example.keys():
            wider = dynamic_inputs.widened(tracer.stage.leaves(), point, self.bounds)
            self._plan(_Priority.BRANCH, stage, lambda: wider)
        for index, condition in enumerate(region):
            if condition.purpose is not Purpose.REQUIREMENT:
                find = partial(self._other_side, stage, region, index, point)
                self._plan(_Priority[condition.purpose.name], stage, find)

    def _other_side(self, stage: int, region: Region, index: int, point: Point) -> Point | None:
        condition = region[index]
        negated = self._negated[stage, condition.where]
        is_of_state = condition.expr.free_symbols.isdisjoint(self._example)
        if len(negated) >= _MAX_CONDITIONS and condition.expr not in negated and not is_of_state:
            return None
        usual = next((x.case.regions[0] for x in self.traces if x.case.stage == stage), ())
        is_new = partial(self._is_new, stage)
        found = branch_points.other_side(region, index, point, self.bounds, is_new, usual)
        negated |= {condition.expr} if found else set()
        return found

    def _unbounded_state_error(self, stage: int) -> ExportError:
        paths = changed_paths(self.stages[stage - 1], self.stages[stage])
        paths = paths or [slot.path for slot in self.stages[stage].slots]
        if RAW_KEY in paths[0] and paths[0][:-1] in self._state.origin.fixed:
            return _opaque_read_error(OpaqueValueRead(OpaqueValue((), RANDOM_DRAW)))
        problem = "the model changes {name} at every call, which compiled code cannot follow"
        return refusal(problem, paths[0])


def _ending_in_branch(region: Region) -> Region:
    """Treats a failed trace's last condition as a branch, since it is often the failed check."""
    is_check = region and isinstance(region[-1].expr, sympy.Ne)
    last = [dataclasses.replace(region[-1], purpose=Purpose.BRANCH)] if is_check else region[-1:]
    return (*region[:-1], *last)


def _opaque_read_error(read: OpaqueValueRead) -> ExportError:
    return ExportError(
        f"the model uses {read.what}, which would be the same at every call once it is compiled",
        where=of_exception(read),
        hints=["draw random numbers with torch" if "random" in read.what else STATE_HINT],
    )
