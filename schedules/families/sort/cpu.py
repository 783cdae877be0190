"""Sorting and selection on a CPU.

Each row's elements are read once, through any fused producers, and stored as integer keys. Then:

- A sort sorts them all.
- A few of a short row's keys are extracted one by one.
- For the top k of a longer row, the keys are dealt into 2k groups. The k-th lowest of the groups'
  minima bounds the result, and only the keys within that bound are sorted.
- For one rank, bisection brackets a few keys, which are then sorted.

A task takes whole rows. With fewer rows than cores, the threads work on pieces of long rows.
"""

from dataclasses import replace

from tvm import tirx

from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.types import Dim, as_expr, highest, type_shape
from tessera_tvm.schedules.common import Coord, Index, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.families.sort import thresholds
from tessera_tvm.schedules.families.sort.operators import NTH_ELEMENT, key_dtype, keys_of
from tessera_tvm.schedules.families.sort.plan import SelectionPlan, choose, row_sizes, space
from tessera_tvm.schedules.families.sort.radix import radix_sort
from tessera_tvm.schedules.families.sort.short_rows import counting_sort, extraction_sort
from tessera_tvm.schedules.families.sort.team import BLOCK, Entries, Keys, Piece, Table, Team
from tessera_tvm.schedules.family import Implementation

_TASKS_PER_CORE = 8  # of whole rows, so that threads end together


class _Emitter:
    def __init__(self, kernel: CpuKernel, plan: SelectionPlan) -> None:
        self.kernel, self.e, self.plan = kernel, kernel.e, plan
        self.x, self.is_rank = kernel.call.args[0], op_name(kernel.call) == NTH_ELEMENT.name
        self.rows, self.length, count = map(self.e.let, row_sizes(kernel.call))
        self.count = self.e.let(ix.min(count, self.length), "count")
        self.half = self.e.let(ix.mul(ix.ceil_div(self.length, BLOCK) + 1, BLOCK), "half")
        # The groups of a piece's keys, in the "bound" method.
        self.groups = self.e.let(ix.mul(ix.ceil_div(2 * self.count, plan.lanes) + 1, plan.lanes))

    def emit(self) -> None:
        e, plan = self.e, self.plan
        grain = ix.max(plan.grain, 8 * self.groups) if plan.method == "bound" else plan.grain
        most = 1 if plan.method == "extract" else ix.div(self.length, grain)
        wanted = ix.ceil_div(plan.cores, ix.max(self.rows, 1))
        if plan.cores == 1 or any(isinstance(n, int) and n <= 1 for n in (most, wanted)):
            self._whole_rows()
        elif isinstance(pieces := e.let(ix.min(most, wanted), "pieces"), int):
            self._split_rows(pieces)
        else:
            with e.when(pieces > 1):
                self._split_rows(pieces)
            with e.otherwise():
                self._whole_rows()

    def _whole_rows(self) -> None:
        e, plan = self.e, self.plan
        worthwhile = ix.div(ix.mul(self.rows, self.length), max(plan.grain // 16, 1))
        tasks = ix.min(ix.min(worthwhile, self.rows), _TASKS_PER_CORE * plan.cores)
        tasks = e.let(ix.max(tasks, 1), "tasks") if plan.cores > 1 else 1
        with e.range(tasks, "task", parallel=True) as task:
            first, count = e.share(self.rows, task, tasks)
            self._run(Team(e, plan.lanes), first, count)

    def _split_rows(self, pieces: Dim) -> None:
        self._run(Team(self.e, self.plan.lanes, self.rows, pieces, 2 * self.plan.cores), 0, 1)

    def _run(self, team: Team, first: Dim, turns: Dim) -> None:
        """Has a team take its number of rows `turns` times, beginning with the row `first`."""
        e, dtype = self.e, key_dtype(str(self.x.ty.dtype))
        is_narrow = isinstance(self.length, int) and self.length < 1 << 31
        room = ix.mul(team.rows, 2 * self.half)
        groups = ix.mul(ix.mul(team.rows, team.pieces), self.groups) + BLOCK
        with (
            e.scratch("keys", dtype, room + (groups if self.plan.method == "bound" else 0)) as keys,
            e.scratch("positions", "int32" if is_narrow else "int64", room) as positions,
            e.range(turns, "turn") as turn,
            e.when(ix.expr(self.count) > 0),
        ):
            entries = Entries(Keys(keys, 0, self.length, 2 * self.half), positions, self.half)
            self.first = e.let(ix.add(first, turn), "first_row")
            if self.plan.method == "bound":
                per_row = ix.mul(team.pieces, self.groups)
                self._top_k(team, entries, Keys(keys, room, per_row, per_row))
                return
            with team.each_piece(self.length) as piece:
                self._load(entries, piece)
            if self.plan.method == "bracket":
                slack = ix.max(ix.div(self.length, 64), 2 * team.lanes)
                brackets = thresholds.bracket(team, entries.keys, self._rank, slack)
                self._sort_candidates(team, entries, brackets)
            else:
                self._sort_all(team, entries)

    def _rank(self, row: Dim) -> Dim:
        """Returns the rank of a row's first result."""
        if not self.is_rank:
            return 0
        at = Index.in_row(self.kernel.shape, ix.add(self.first, row), 0)
        return self.e.let(ix.clamp(self.kernel.read(self.kernel.call.args[1], at), self.length))

    def _read(self, row: Dim, column: Coord) -> Vector:
        at = Index.in_row(type_shape(self.x.ty), ix.add(self.first, row), column)
        return vec.splat(self.kernel.read(self.x, at), ix.lane_count(column))

    def _load(self, entries: Entries, piece: Piece, minima: Dim | None = None) -> None:
        """Stores a piece's keys, and their positions or their groups' minima if needed."""
        e, (keys, positions, _), lanes = self.e, entries, self.plan.lanes
        start, group = e.let(keys.at(piece.row), "start"), e.register(as_expr(0), "group")

        def load(column: Coord) -> None:
            key = keys_of(e, self._read(piece.row, column), str(self.x.ty.dtype))
            key = e.keep(~key if self.kernel.call.attrs["descending"] else key)
            e.put(keys.array, ix.add(column, start), key)
            if self.plan.method == "sort":
                numbers = vec.cast(ix.expr(column), str(positions.dtype))
                e.put(positions, ix.add(column, start), numbers)
            # The tail may stay out of the groups, since any subset of the keys gives a bound.
            if minima is not None and ix.lane_count(column) == lanes:
                at = ix.Lanes(e.let(minima + group.get(), "at"), lanes)
                e.put(keys.array, at, vec.smaller(key, e.keep(e.get(keys.array, at))))
                group.set(vec.select(group.get() + lanes < self.groups, group.get() + lanes, 0))

        e.for_lanes(piece.length, lanes, load, piece.start)

    def _sort(self, team: Team, entries: Entries) -> Dim:
        e, count, plan = self.e, entries.keys.length, self.plan
        if team.most > 1 or not plan.short or (isinstance(count, int) and count > plan.short):
            return radix_sort(team, entries, plan.digit_bits)
        if isinstance(count, int):
            return counting_sort(team, entries)
        start = e.register(as_expr(0), "start")
        with e.when(count <= plan.short):
            start.set(as_expr(counting_sort(team, entries)))
        with e.otherwise():
            start.set(as_expr(radix_sort(team, entries, plan.digit_bits)))
        return e.let(start.get(), "sorted")

    def _sort_all(self, team: Team, entries: Entries) -> None:
        if self.plan.method == "extract":
            start = extraction_sort(team, entries, self.count)
        else:
            start = self._sort(team, entries)
        with team.each_piece(self.count) as piece:
            first = entries.keys._replace(start=start).at(piece.row, self._rank(piece.row))
            self._write(entries.positions, first, piece)

    def _top_k(self, team: Team, entries: Entries, minima: Keys) -> None:
        e, brackets = self.e, team.table("bounds", 4)
        with team.each_piece(self.length) as piece:
            own = e.let(ix.add(minima.start, ix.mul(piece.number, self.groups)), "minima")
            with e.range(self.groups, "group") as group:
                e.put(minima.array, own + group, vec.number(highest(minima.dtype), minima.dtype))
            self._load(entries, piece, own)
        with team.each_row(parallel=True) as row:
            keys = Keys(minima.array, minima.at(row), minima.length)
            slack = ix.div(self.count, 4) + 4
            found = thresholds.bracket(team.alone(), keys, lambda _: self.count - 1, slack)
            brackets.set(row, found.get(0))
        self._sort_candidates(team, entries, brackets)

    def _sort_candidates(self, team: Team, entries: Entries, brackets: Table) -> None:
        """Sorts the keys up to the end of each row's bracket, or for one rank those within it."""
        e, counts = self.e, team.table("found", 1)
        with team.each_piece(self.length) as piece:
            low, high, *_ = brackets.get(piece.row)
            ties = ix.add(self._rank(piece.row), self.count)
            low = low if self.is_rank else None
            counts.set(piece.number, [thresholds.collect(team, entries, piece, low, high, ties)])
        with team.each_row(parallel=True) as row:
            spare = e.let(entries.keys.at(row), "spare")
            start, total = ix.add(spare, entries.spare), e.register(as_expr(0), "total")
            with team.pieces_of(row, self.length) as piece:
                (found,) = counts.get(piece.number)
                with e.range(found if team.most > 1 else 0) as i:
                    for array in (entries.keys.array, entries.positions):
                        e.put(array, start + total.get() + i, e.get(array, start + piece.start + i))
                total.set(total.get() + found)
            keys = Keys(entries.keys.array, start, e.let(total.get(), "total"))
            first = self._sort(team.alone(), Entries(keys, entries.positions, spare))
            skipped = self._rank(row) - brackets.get(row)[2] if self.is_rank else 0
            self._write(entries.positions, ix.add(first, skipped), Piece(row, 0, 0, self.count))

    def _write(self, positions: tirx.Buffer, first: Dim, piece: Piece) -> None:
        """Writes results from the sorted positions at `first`. Their values are read again."""
        e, first = self.e, self.e.let(first, "first")

        def write(column: Coord) -> None:
            position = e.keep(vec.cast(e.get(positions, ix.add(column, first)), "int64"))
            at = Index.in_row(self.kernel.shape, ix.add(self.first, piece.row), column)
            self.kernel.write(at, self._read(piece.row, position))
            self.kernel.write(at, position, 1)

        e.for_lanes(piece.length, self.plan.lanes, write, piece.start)


def _emit(kernel: CpuKernel, plan: SelectionPlan) -> None:
    if not plan.extract_below:
        _Emitter(kernel, plan).emit()
        return
    with kernel.e.when(ix.expr(row_sizes(kernel.call)[1]) < plan.extract_below):
        _Emitter(kernel, replace(plan, method="extract")).emit()
    with kernel.e.otherwise():
        _Emitter(kernel, plan).emit()


IMPLEMENTATION = Implementation(SelectionPlan, choose, _emit, space)
