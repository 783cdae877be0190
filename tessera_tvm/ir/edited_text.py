"""Reads IR that a person has edited, so that errors can quote their own file, line and word."""

import difflib
import hashlib
import json
import linecache
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tessera_tvm.base.errors import Location, ModelImportError


@dataclass(frozen=True)
class EditedText:
    text: str  # without a byte-order mark, and with "\n" at the end of each line
    file: str

    @staticmethod
    def read(edited: str | os.PathLike[str], level: str) -> "EditedText":
        """Reads text, or the file that `edited` names. A string of one line is a file's name."""
        if isinstance(edited, str) and (not edited or re.search(r"[\r\n]|^def \w+\(", edited)):
            digest = hashlib.sha256(edited.encode(errors="replace")).hexdigest()
            text, file = edited, f"{level}-ir-{digest[:6]}"
        else:
            text, file = _contents(edited), os.path.abspath(edited)
        text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
        linecache.cache[file] = (len(text), None, [f"{x}\n" for x in text.split("\n")], file)
        return EditedText(text, file)

    def at(self, line: int) -> Location:
        return Location(self.file, line)

    def error(self, message: str, line: int, *hints: str) -> ModelImportError:
        return ModelImportError(message, where=self.at(line), hints=hints)


def did_you_mean(word: str, known: Iterable[str]) -> list[str]:
    """Returns a hint that names the known word most like `word`, if any is close."""
    return [f"did you mean {x}?" for x in difflib.get_close_matches(word, sorted(known), n=1)]


def _contents(path: str | os.PathLike[str]) -> str:
    try:
        data = Path(path).read_bytes()
    except (OSError, ValueError) as error:
        message = f"cannot read {os.fspath(path)}: {getattr(error, 'strerror', error)}"
        hint = "give the edited text, or the path of a file that `save` wrote"
        raise ModelImportError(message, where=os.fspath(path), hints=hint) from None
    return data.decode(json.detect_encoding(data), errors="replace")
