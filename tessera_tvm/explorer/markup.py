"""Text as highlighted lines of HTML. Nothing else in a view is ever read as markup."""

from __future__ import annotations

from functools import cache
from html import escape
from itertools import groupby
from typing import Any

from pygments import lexers, token

# Each kind of token, and the class that the page's styles give a colour to.
_CLASSES = {
    token.Comment: "c",
    token.Keyword: "k",
    token.Operator.Word: "k",
    token.Number: "n",
    token.String: "s",
    token.Name.Function: "f",
    token.Name.Class: "f",
    token.Name.Label: "f",
    token.Name.Decorator: "f",
    token.Name.Builtin: "b",
    token.Name.Variable: "b",
}


@cache
def _class(kind: Any) -> str:
    return next((name for parent, name in _CLASSES.items() if kind in parent), "")


def highlight(lines: list[str], language: str) -> list[str]:
    lexer = lexers.get_lexer_by_name(language, stripnl=False)
    result, tokens = [""], lexer.get_tokens("\n".join(lines) + "\n")
    for name, run in groupby(tokens, lambda pair: _class(pair[0])):
        for number, part in enumerate(escape("".join(x for _, x in run), False).split("\n")):
            result += [""] * bool(number)
            result[-1] += f"<i class={name}>{part}</i>" if name and part else part
    # A stray carriage return would have added a line.
    return result[:-1] if len(result) == len(lines) + 1 else [escape(x, False) for x in lines]
