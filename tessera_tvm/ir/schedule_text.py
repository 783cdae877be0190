"""Reads the plans in edited Schedule IR text, and finds any other change to that text."""

import io
import re
import tokenize
from collections.abc import Iterator
from typing import NamedTuple

from tvm import ir

from tessera_tvm.base.tuning_records import Fields
from tessera_tvm.ir.edited_text import EditedText, did_you_mean
from tessera_tvm.ir.plan import PLAN, plan_fields
from tessera_tvm.ir.printer import field_text

_PLAN_HINT = "write it as `# plan: family(field=value, ...)`, once, above the kernel's def"
_REST_HINTS = (
    "in Schedule IR, edit the `# plan:` lines. Shapes of packed weights and offsets follow them",
    'to change operators, edit lower("graph"); to change fusion, use disabled_passes',
    "if the file was saved with other options or another model, save it again",
)
_HEADING = re.compile(r"#\s*(\w+)\s*:\s*(.*?)\s*")
_CALL = re.compile(r"(\w+)\s*\((.*)\)\s*(?:#.*)?")
_PLACEMENT = re.compile(r"arena: [\d,]+ bytes|arena \+ \d+|output \d+|sized at run time")
_LAYOUT = {
    tokenize.NEWLINE: "the end of the line",
    tokenize.INDENT: "more indentation",
    tokenize.DEDENT: "less indentation",
    tokenize.ENDMARKER: "the end of the text",
}


class WrittenPlan(NamedTuple):
    fields: Fields
    reason: str  # empty if it is the compiler's own, or was removed
    line: int


def changed_plans(edited: EditedText, module: ir.IRModule) -> dict[str, WrittenPlan]:
    """Returns the plans that differ from those in `module`, by the names of their kernels."""
    kernels = {n.name_hint: plan_fields(f) for n, f in module.functions_items() if PLAN in f.attrs}
    changed, headings = {}, dict[str, tuple[str, int]]()
    for kind, text, line in _headings(edited):
        if kind != "def" and kind not in headings:
            headings[kind] = text, line
        elif kind != "def":
            raise edited.error(f"this is the kernel's second {kind}", line, _PLAN_HINT)
        elif text in kernels:
            if "plan" not in headings:
                raise edited.error(f"the kernel {text} has no plan", line, _PLAN_HINT)
            before = dict(kernels[text])
            family, old_reason = before.pop("family"), before.pop("reason")
            written, line = headings.pop("plan")
            fields = _read_plan(edited, written, line, family, before)
            reason = headings.pop("reason", ("", 0))[0]
            reason = "" if reason == old_reason.strip() else reason
            if fields != before or reason:
                changed[text] = WrittenPlan(fields, reason, line)
        elif headings:
            hints = did_you_mean(text, kernels) or [_PLAN_HINT]
            raise edited.error(
                f"{text} is not a kernel of this model, and has a plan", line, *hints
            )
    for kind, (_, line) in headings.items():
        raise edited.error(f"this {kind} is above no kernel", line, _PLAN_HINT)
    return changed


def _headings(edited: EditedText) -> Iterator[tuple[str, str, int]]:
    """Yields each "plan" and "reason" comment and the name in each "def", with its line."""
    word = ""
    for token in _tokens(edited):
        line, previous, word = token.start[0], word, token.string
        if previous == "def":
            yield "def", token.line[token.start[1] :].partition("(")[0].strip(), line
        elif token.type == tokenize.COMMENT and (match := _HEADING.fullmatch(token.string)):
            kind, rest = match.groups()
            if kind in ("plan", "reason"):
                yield kind, rest, line
            elif _CALL.fullmatch(rest) and (hints := did_you_mean(kind.lower(), ["plan"])):
                raise edited.error(f"there is no heading {kind}", line, *hints)


def _read_plan(edited: EditedText, text: str, line: int, family: str, before: Fields) -> Fields:
    # A MetaSchedule trace is printed cut short, and has commas and brackets of its own.
    if trace := before.get("trace", ""):
        text = text.replace(f"trace={field_text(trace)}", "trace=...")
    if not (match := _CALL.fullmatch(text)):
        raise edited.error(f"cannot read the plan {text}", line, _PLAN_HINT)
    if match[1] != family:
        hints = did_you_mean(match[1], [family]) or ["a kernel's operators decide its family"]
        raise edited.error(f"this kernel's family is {family}, not {match[1]}", line, *hints)
    fields: Fields = {}
    for part in filter(None, map(str.strip, match[2].split(","))):
        name, equals, value = map(str.strip, part.partition("="))
        if name not in before:
            hints = [*did_you_mean(name, before), f"its fields are {', '.join(sorted(before))}"]
            raise edited.error(f"a {family} plan has no field {name}", line, *hints)
        if not equals or name in fields:
            problem = "is given twice" if equals else "has no value"
            raise edited.error(f"{name} {problem}", line, _PLAN_HINT)
        fields[name] = _read_value(edited, name, value, line, before[name])
    for name in (x for x in before if x not in fields and not isinstance(before[x], str)):
        raise edited.error(f"the plan lacks {name}", line, f"it was {name}={before[name]}")
    return {name: fields.get(name, "") for name in before}  # empty strings are not printed


def _read_value(edited: EditedText, name: str, text: str, line: int, before: object) -> object:
    if name == "trace" and text.strip("'\""):
        if text != "..." or not before:
            hint = (
                "keep it or remove it. To schedule the kernel yourself, edit the listing's module"
            )
            raise edited.error("a trace cannot be edited as text", line, hint)
        return str(before)
    if isinstance(before, str):
        return text.strip("'\"")
    if isinstance(before, bool):
        if text not in ("True", "False"):
            hints = did_you_mean(text.title(), ["True", "False"]) or ["write True or False"]
            raise edited.error(f"{name} cannot be {text or 'empty'}", line, *hints)
        return text == "True"
    if not re.fullmatch(r"-?[0-9]{1,18}", text):
        hint = f"write a whole number, as in {name}={before}, and commas between fields"
        raise edited.error(f"{name} cannot be {text or 'empty'}", line, hint)
    return int(text)


def check_rest_unchanged(edited: EditedText, original: str) -> None:
    """Refuses a change to anything but plans, spacing and comments that decide nothing."""
    pairs = zip(_words(edited), _words(EditedText(original, "")), strict=False)
    for (word, line), (expected, _) in pairs:
        if word != expected:
            message = f"only plans can be edited, but the text has {word} in place of {expected}"
            raise edited.error(message, line, *_REST_HINTS)


def _words(edited: EditedText) -> Iterator[tuple[str, int]]:
    last = max(len(edited.text.rstrip("\n").split("\n")), 1)
    for token in _tokens(edited):
        line = min(token.start[0], last)
        if token.type == tokenize.COMMENT:
            notes = map(str.strip, re.split("[;#]", token.string))
            yield from ((f"`{x}`", line) for x in notes if _PLACEMENT.fullmatch(x))
        elif token.type != tokenize.NL:
            yield _LAYOUT.get(token.type, f"`{token.string}`"), line


def _tokens(edited: EditedText) -> Iterator[tokenize.TokenInfo]:
    opened: list[int] = []  # the lines of the brackets that are still open
    try:
        for token in tokenize.generate_tokens(io.StringIO(edited.text + "\n").readline):
            if token.string in ("(", "[", "{"):
                opened.append(token.start[0])
            elif token.string in (")", "]", "}") and not opened:
                raise SyntaxError(f"{token.string} closes nothing", ("", token.start[0], 0, ""))
            elif token.string in (")", "]", "}"):
                opened.pop()
            yield token
    except SyntaxError as error:
        message = f"the text does not parse: {error.msg}"
        raise edited.error(message, error.lineno or 1, *_REST_HINTS) from None
    except tokenize.TokenError as error:
        line = opened[0] if opened else error.args[1][0]
        message = "the text does not parse: a bracket or a string is never closed"
        raise edited.error(message, line, *_REST_HINTS) from None
