"""As much of C++'s lexical rules as it takes to find names."""

from __future__ import annotations

import re

_RAW_STRING = r'R"(?P<fence>[^\s()\\]{0,16})\((?s:.*?)\)(?P=fence)"'
_STRING = r'"(?:\\(?s:.)|[^"\\\n])*"'
# It is short, so that the quote in a number such as 1'000 starts nothing.
_CHARACTER = r"'(?:\\.[^'\n]{0,8}|[^'\\\n])'"
LITERAL = f"{_RAW_STRING}|{_STRING}|{_CHARACTER}"
_COMMENT = r"//(?:\\\n|.)*|/\*(?s:.*?)\*/"
# A comment that has lines to itself takes them with it, so that it leaves no gap in a declaration.
_LEXEME = re.compile(rf"(?P<lines>\n[ \t]*//(?:\\\n|.)*)|(?P<comment>{_COMMENT})|{LITERAL}")
_COMMENT_OR_LITERAL = re.compile(rf"{_COMMENT}|{LITERAL}")
IDENTIFIER = re.compile(r"\b[A-Za-z_]\w*")


def without_comments(text: str) -> str:
    return _LEXEME.sub(lambda found: "" if found["lines"] else " " if found["comment"] else found[0], text)


def code(text: str) -> str:
    """Without comments, and with every literal emptied."""
    return _COMMENT_OR_LITERAL.sub(lambda found: " " if found[0].startswith("/") else '""', text)
