"""The report of one trial, and its text, Markdown and JSON forms."""

from __future__ import annotations

import dataclasses
import json
import os
import platform
import re
import traceback
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from tessera_tvm.base import config
from tessera_tvm.base.display import Document, fact_table
from tessera_tvm.base.errors import TESSERA_OK, ArtifactError, Location, Severity, TesseraError
from tessera_tvm.base.files import write_text
from tessera_tvm.debug.advice import advice_for, without_tools
from tessera_tvm.debug.categories import categorize

PHASES = ("export", "import", "compile", "run", "verify")

_FORMAT, _VERSION = "tessera-report", 1
# Raise this when error messages are reworded, so that stored reports still match their failures.
_MESSAGES_REVISION = "3"


@cache
def package_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _environment() -> dict[str, str]:
    packages = ("tessera-tvm", "apache-tvm", "apache-tvm-ffi", "torch", "onnx", "numpy")
    found = {"python": platform.python_version(), "system": platform.platform()}
    found |= {package: package_version(package) or "missing" for package in packages}
    return found | {"messages": _MESSAGES_REVISION} | config.tessera_variables()


@dataclass(frozen=True, repr=False)
class Report:
    """The verdict on a model. `phase` and `category` are None if nothing failed."""

    model: str
    code: str = TESSERA_OK
    phase: str | None = None
    category: str | None = None
    severity: str = Severity.INFO
    message: str = ""
    where: str = ""
    location: Location | None = None
    hints: tuple[str, ...] = ()
    pass_name: str = ""  # the pass that was running
    operator: str = ""  # the first operator that diverges from the reference, or gives NaN
    inputs: tuple[str, ...] = ()  # describes each sample, or only the one that failed
    options: dict[str, object] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)  # for each phase that finished
    details: str = ""  # a traceback, and what the child printed
    versions: dict[str, str] = field(default_factory=_environment)
    blame: str = ""  # "inputs", "pass" or "converter", if the fault is known to be the user's

    @staticmethod
    def of_error(model: str, error: TesseraError) -> Report:
        fields: dict[str, Any] = error.as_dict() | {"hints": tuple(error.hints)}
        fields["location"], fields["blame"] = error.location, error.blame
        cause = error.__cause__
        details = "".join(traceback.format_exception(cause, limit=-12)) if cause else ""
        return Report(model, category=categorize(error), details=details, **fields)

    @property
    def ok(self) -> bool:
        return self.code == TESSERA_OK

    @property
    def advice(self) -> str:
        """Says whether to fix or to skip a failure like this one."""
        return advice_for(self.code, self.phase or "", self.category or "", self.blame, self.where)

    def without_tools(self, *tools: str) -> Report:
        """Returns the report without the hints that suggest these tools, such as "bisect"."""
        return dataclasses.replace(self, hints=without_tools(self.hints, *tools))

    def same_failure(self, other: Report) -> bool:
        """Tells whether two reports show the same fault, even at other sizes or places."""
        same_wording = self.versions.get("messages") == other.versions.get("messages")
        return self._failure_key(same_wording) == other._failure_key(same_wording)

    def _failure_key(self, with_wording: bool) -> tuple[object, ...]:
        """Reduces the failure to the parts that stay the same when the model is shrunk."""
        lines = [line.strip() for line in self.message.splitlines()] or [""]
        if self.code == "E_UNSUPPORTED_OP":  # take the first operator's name, without its locations
            gist = lines[len(lines) > 1].partition(": ")[0]
        else:
            gist = "" if self.phase == "verify" else re.sub(r"'.*?'|\[.*?\]|\(.*?\)", "", lines[0])
        words = re.findall(r"\b[A-Za-z.]+\b", gist)
        if not with_wording:  # keep only the name of an unsupported operator, which comes first
            words = gist.split()[:1] if self.code == "E_UNSUPPORTED_OP" else []
        return self.code, self.phase, self.category, self.pass_name, words[:12]

    def _rows(self) -> list[tuple[str, str]]:
        rows = [("inputs", list_samples(self.inputs)), ("operator", self.operator)]
        rows += [("pass", self.pass_name), ("where", self.where)]
        rows.append(("", self.location.source if self.location else ""))
        rows += [("" if n else "hints", hint) for n, hint in enumerate(self.hints)]
        return [(label, text) for label, text in [*rows, ("advice", self.advice)] if text]

    def _title(self) -> str:
        if self.ok:
            return f"{self.model}: ok" + ", with a warning" * (self.severity == Severity.WARNING)
        return f"{self.model}: {self.phase} failed ({self.category}, {self.code})"

    def __repr__(self) -> str:
        lines = [self._title(), *(f"  {line}" for line in self.message.splitlines())]
        return "\n".join(lines + [f"  {label:<9}{text}" for label, text in self._rows()])

    def to_markdown(self) -> str:
        """Returns the report in a form that can be pasted into a bug report."""
        parts = [f"### {self._title()}", _fenced(repr(self).partition("\n")[2])]
        setting = {**self.options, **self.versions}
        parts.append("\n".join(f"- {name}: `{value}`" for name, value in setting.items()))
        if self.details:
            parts += ["<details><summary>Output</summary>", _fenced(self.details), "</details>"]
        return "\n\n".join(parts) + "\n"

    def _repr_html_(self) -> str:
        return Document(self._title(), self.message, fact_table(*self._rows()))._repr_html_()

    def as_dict(self) -> dict[str, object]:
        derived = {"format": _FORMAT, "version": _VERSION, "ok": self.ok, "advice": self.advice}
        return derived | dataclasses.asdict(self)

    def to_json(self) -> str:
        return json.dumps(self.as_dict(), indent=2) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes Markdown if the name ends in .md, and otherwise JSON."""
        is_markdown = Path(path).suffix.lower() == ".md"
        write_text(path, self.to_markdown() if is_markdown else self.to_json())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Report:
        """Reads the JSON that `save` wrote."""
        try:
            data = json.loads(Path(path).read_text())
            if (data["format"], data["version"]) != (_FORMAT, _VERSION):
                raise ValueError(f"this release reads version {_VERSION}, not {data['version']}")
            data["hints"], data["inputs"] = tuple(data["hints"]), tuple(data.get("inputs", ()))
            data.setdefault("blame", "")
            data["location"] = data["location"] and Location(**data["location"])
            return Report(**{f.name: data[f.name] for f in dataclasses.fields(Report)})
        except (OSError, ValueError, KeyError, TypeError) as error:
            message = f"{os.fspath(path)} is not a report that can be read: {error}"
            raise ArtifactError(message, hints="give a JSON file that Report.save wrote") from error


def list_samples(descriptions: Iterable[str]) -> str:
    """Joins the descriptions of samples, counting those that repeat."""
    counts = Counter(descriptions).items()
    return "; ".join(text if n == 1 else f"{text}, {n} times" for text, n in counts)


def _fenced(text: str) -> str:
    return f"````text\n{text.rstrip()}\n````"
