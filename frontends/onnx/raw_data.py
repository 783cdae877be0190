"""Parses an ONNX file without copying its large initializers, which stay in the file's bytes.

Protobuf copies a tensor's data when it parses it, and again at each access. A message may be merged
from its fields in pieces, so this module finds the large data and gives protobuf all the rest.
"""

from collections.abc import Iterator

import onnx
from google.protobuf.message import Message

_LARGE = 1 << 16  # bytes
_PLACE = "tessera.raw_data"  # the key of an entry that says where a tensor's data lies
_VARINT, _DELIMITED = 0, 2  # wire types
_FIXED_WIDTHS = {1: 8, 5: 4}  # by wire type


def parse(contents: memoryview) -> onnx.ModelProto:
    """Returns the model in `contents`. Use `find` to get the data of its large initializers."""
    model = onnx.ModelProto()
    for whole in _large_fields(model, "graph", contents, range(len(contents))):
        for part in _large_fields(model.graph, "initializer", contents, whole):
            tensor = model.graph.initializer.add()
            places = list(_large_fields(tensor, "raw_data", contents, part))
            if len(places) == 1 and not tensor.HasField("raw_data"):
                tensor.external_data.add(key=_PLACE, value=f"{places[0].start}:{places[0].stop}")
            elif places:  # of a field that is given twice, the later value counts
                tensor.ParseFromString(bytes(contents[part.start : part.stop]))
    return model


def find(tensor: onnx.TensorProto, contents: memoryview | None) -> memoryview | None:
    """Returns the data that `parse` left in `contents`, or None if it left none of this tensor."""
    for entry in tensor.external_data:
        if entry.key == _PLACE and contents is not None:
            start, _, stop = entry.value.partition(":")
            if start.isdecimal() and stop.isdecimal():
                return contents[int(start) : int(stop)]
    return None


def _large_fields(message: Message, name: str, data: memoryview, place: range) -> Iterator[range]:
    """Yields where each large value of the field `name` lies, and merges all else into `message`.

    Whatever cannot be scanned is merged too, so that protobuf alone decides what is damaged.
    """
    wanted = message.DESCRIPTOR.fields_by_name[name].number << 3 | _DELIMITED
    merged = start = place.start
    while start < place.stop and (field := _scan_field(data, start)) is not None:
        tag, value = field
        if value.stop > place.stop:
            break
        if tag == wanted and len(value) >= _LARGE:
            _merge(message, data, merged, start)
            yield value
            merged = value.stop
        start = value.stop
    _merge(message, data, merged, place.stop)


def _merge(message: Message, data: memoryview, start: int, stop: int) -> None:
    with data[start:stop] as fields:
        message.MergeFromString(fields)  # type: ignore[arg-type]


def _scan_field(data: memoryview, start: int) -> tuple[int, range] | None:
    """Returns the tag of the field at `start` and where its value lies, or None if it is odd."""
    try:
        tag, start = _varint(data, start)
        if (kind := tag & 7) in _FIXED_WIDTHS:
            return tag, range(start, start + _FIXED_WIDTHS[kind])
        number, end = _varint(data, start)
    except IndexError:
        return None
    if kind == _DELIMITED:
        return tag, range(end, end + number)
    return (tag, range(start, end)) if kind == _VARINT else None


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """Returns the number at `start`, and the position after it."""
    number = 0
    for count in range(10):
        byte = data[start + count]
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, start + count + 1
    raise IndexError("a varint has at most ten bytes")
