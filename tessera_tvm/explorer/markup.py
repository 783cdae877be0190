"""Highlights text as lines of HTML. These lines are the only data that the page reads as markup."""

from functools import cache
from html import escape
from itertools import groupby

from pygments import lexers, token

# The CSS class that colours each kind of token.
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
def _css_class(kind: token._TokenType) -> str:
    return next((name for parent, name in _CLASSES.items() if kind in parent), "")


def highlight(lines: list[str], language: str) -> list[str]:
    lexer = lexers.get_lexer_by_name(language, stripnl=False)
    result, tokens = [""], lexer.get_tokens("\n".join(lines) + "\n")
    for name, run in groupby(tokens, lambda pair: _css_class(pair[0])):
        for number, part in enumerate(escape("".join(x for _, x in run), False).split("\n")):
            result += [""] * bool(number)
            result[-1] += f"<i class={name}>{part}</i>" if name and part else part
    # A stray carriage return adds a line, and the text is then left plain.
    return result[:-1] if len(result) == len(lines) + 1 else [escape(x, False) for x in lines]
