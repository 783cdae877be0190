"""Streams: named groups of operators, and the order between the groups."""

from __future__ import annotations

import weakref
from typing import Any, Self

from tessera_tvm.base.errors import LaunchError
from tessera_tvm.lang import evaluation
from tessera_tvm.lang.nodes import Node
from tessera_tvm.lang.scope import SCOPE, here, wrong_option


class Stream:
    """Operators in its `with` blocks run after all those of the streams that it waits for."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._awaited: dict[Stream, None] = {}
        self._read: dict[Stream, None] = {}  # those whose results it uses
        self._nodes: weakref.WeakSet[Node] = weakref.WeakSet()
        self._tokens: list[Any] = []

    def __enter__(self) -> Self:
        self._tokens.append(SCOPE.set(SCOPE.get()._replace(stream=self)))
        return self

    def __exit__(self, *_: object) -> None:
        SCOPE.reset(self._tokens.pop())

    def _way_to(self, goal: Stream, has_waited: bool, seen: set[Any]) -> list[str] | None:
        """Streams may pass results to and fro, so only a way with a wait on it counts."""
        if self is goal and has_waited:
            return []
        seen.add((self, has_waited))
        for other in self._awaited | self._read:
            waits = other in self._awaited
            if (other, has_waited or waits) not in seen:
                rest = other._way_to(goal, has_waited or waits, seen)
                if rest is not None:
                    return [_link(other, waits), *rest]
        return None

    def _depend(self, other: Stream, waits: bool) -> None:
        if (way := other._way_to(self, waits, set())) is not None:
            raise LaunchError(
                f"dependency cycle: stream {self.name} "
                + ", which ".join([_link(other, waits), *way]),
                code="E_LAUNCH_STREAM_BUSY",
                where=here().location(),
                hints="drop one of the waits, or move the later work to a stream of its own",
            )
        (self._awaited if waits else self._read)[other] = None

    def wait(self, *others: Stream) -> Self:
        for other in others:
            if not isinstance(other, Stream):
                raise wrong_option(f"{other!r} is not a stream", "give what graph.stream returned")
            self._depend(other, waits=True)
        return self

    def admit(self, node: Node) -> None:
        for other in node.streams.difference(self._read, [self]):
            self._depend(other, waits=False)
        node.streams |= {self}
        self._nodes.add(node)

    def synchronize_awaited(self) -> None:
        for other in self._awaited:
            other.synchronize()

    def synchronize(self) -> None:
        """Compute every tensor of the stream that is still in use."""
        self.synchronize_awaited()
        nodes = [x for x in self._nodes if x.is_held and not x.is_unbound]
        evaluation.evaluate(sorted(nodes, key=lambda x: x.serial))

    def __repr__(self) -> str:
        return f"<Stream {self.name}>"


def _link(other: Stream, waits: bool) -> str:
    return f"{'waits for' if waits else 'reads a result of'} {other.name}"


def stream(name: Any = "stream", deps: Any = ()) -> Stream:
    """A new stream, which waits for those of `deps`."""
    return Stream(str(name)).wait(*deps if isinstance(deps, list | tuple | set) else [deps])
