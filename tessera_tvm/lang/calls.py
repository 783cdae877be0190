"""The state of a module's call in progress: its assignments, its collectives and its layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from tessera_tvm.base.scopes import scoped
from tessera_tvm.lang.nodes import SERIALS, Cell, Holder, Node
from tessera_tvm.lang.scope import call_site, named_scope

T = TypeVar("T")


class ModuleCall:
    """One call of a module. Nested calls share the outermost one's records."""

    def __init__(
        self,
        name: str,
        function: Callable[..., object],
        owned: dict[Hashable, Any],
        outer: ModuleCall | None = None,
    ) -> None:
        self.name, self.function = name, function
        self.owned, self.visits = owned, Counter[Hashable]()  # see `make_once`
        self.start: int = outer.start if outer else next(SERIALS)
        # Each assigned tensor that outlives the call is kept by id, with its earlier node and cell.
        self.assigned: dict[int, tuple[Holder, Node, Cell]] = outer.assigned if outer else {}
        self.checks: list[Node] = outer.checks if outer else []  # from op.check_numerics
        # A collective must run even if this rank drops its result, so that is kept here.
        self.collectives: dict[Node, Cell] = outer.collectives if outer else {}
        self.counts: Counter[tuple[int, ...]] = outer.counts if outer else Counter()  # by ranks

    def record(self, args: Sequence[object], named: Mapping[str, object]) -> object:
        """Runs the module's Python, whose operators are recorded but not computed."""
        with named_scope(self.name), scoped(CURRENT_CALL, self):
            return self.function(*args, **named)

    def note_assignment(self, tensor: Holder) -> None:
        is_owned = tensor._is_parameter and not tensor._node.inputs  # so it outlives this call
        if tensor._node.serial < self.start or is_owned:
            self.assigned.setdefault(id(tensor), (tensor, tensor._node, tensor._cell))

    def undo_assignments(self) -> None:
        for tensor, node, cell in self.assigned.values():
            tensor._point_at(node, cell)


CURRENT_CALL: ContextVar[ModuleCall | None] = ContextVar("module call", default=None)


def make_once(key: Hashable, make: Callable[[], T]) -> T:
    """Returns `make()`, which a module keeps and reuses when a later call gets to the same line."""
    call = CURRENT_CALL.get()
    if call is None:
        return make()
    line = call_site()[:2], key
    call.visits[line] += 1
    if (slot := (line, call.visits[line])) not in call.owned:
        call.owned[slot] = make()
    return call.owned[slot]
