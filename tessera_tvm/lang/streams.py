"""Streams: named groups of operators, and the order between the groups."""

from __future__ import annotations

import weakref
from contextvars import Token
from typing import Self

from tessera_tvm.base.errors import LaunchError
from tessera_tvm.lang import evaluation
from tessera_tvm.lang.errors import option_error
from tessera_tvm.lang.nodes import BY_SERIAL, CURRENT_STREAM, Node, NodeGroup
from tessera_tvm.lang.scope import call_site


class Stream:
    """Groups the operators in its `with` blocks, which run after the streams that it waits for."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._awaited: dict[Stream, None] = {}
        self._read: dict[Stream, None] = {}  # the streams whose results this one uses
        self._nodes: weakref.WeakSet[Node] = weakref.WeakSet()
        self._tokens: list[Token[NodeGroup | None]] = []

    def __enter__(self) -> Self:
        self._tokens.append(CURRENT_STREAM.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        CURRENT_STREAM.reset(self._tokens.pop())

    def _path_to(self, goal: Stream, has_waited: bool, seen: set[object]) -> list[str] | None:
        """Finds a path that includes a wait. Streams may freely read each other's results."""
        if self is goal and has_waited:
            return []
        seen.add((self, has_waited))
        for other in self._awaited | self._read:
            waits = other in self._awaited
            if (other, has_waited or waits) not in seen:
                rest = other._path_to(goal, has_waited or waits, seen)
                if rest is not None:
                    return [_link(other, waits), *rest]
        return None

    def _depend(self, other: Stream, waits: bool) -> None:
        if (path := other._path_to(self, waits, set())) is not None:
            links = ", which ".join([_link(other, waits), *path])
            raise LaunchError(
                f"dependency cycle: stream {self.name} {links}",
                code="E_LAUNCH_STREAM_BUSY",
                where=call_site().location(),
                hints="drop one of the waits, or move the later work to a stream of its own",
            )
        (self._awaited if waits else self._read)[other] = None

    def wait(self, *others: Stream) -> Self:
        """Makes this stream wait for others, and raises if that closes a cycle."""
        for other in others:
            if not isinstance(other, Stream):
                raise option_error(f"{other!r} is not a stream", "give what graph.stream returned")
            self._depend(other, waits=True)
        return self

    def admit(self, node: Node) -> None:
        for other in node.streams.difference(self._read, [self]):
            assert isinstance(other, Stream)
            self._depend(other, waits=False)
        node.streams |= {self}
        self._nodes.add(node)

    def synchronize_awaited(self) -> None:
        for other in self._awaited:
            other.synchronize()

    def synchronize(self) -> None:
        """Computes every tensor of the stream that is still in use."""
        self.synchronize_awaited()
        nodes = [x for x in self._nodes if x.is_held and not x.is_symbolic]
        evaluation.evaluate(sorted(nodes, key=BY_SERIAL))

    def __repr__(self) -> str:
        return f"<Stream {self.name}>"


def _link(other: Stream, waits: bool) -> str:
    return f"{'waits for' if waits else 'reads a result of'} {other.name}"


def stream(name: str = "stream", deps: Stream | list[Stream] | tuple[Stream, ...] = ()) -> Stream:
    """Returns a new stream, which waits for the streams in `deps`."""
    return Stream(str(name)).wait(*deps if isinstance(deps, list | tuple | set) else [deps])
