"""Expands the `#pragma torch` lines of csrc/light into text from the installed torch's headers.

    copy("HEADER")                 all of it, less its #include lines
    copy_with_includes("HEADER")   the same, but it keeps those of the standard library and of CUDA
    take("HEADER", "TEXT"...)      each declaration, or macro, whose head holds one of the texts
    expect("HEADER", "TEXT"...)    nothing; it states a layout or a rule that our own code relies on

`without("TEXT"...)` after `copy` or `take` leaves such declarations out. Spacing in a text does not matter. What this
torch lacks becomes an #error, so that the op is built on torch's own headers. headers.py reads `when` and `uses`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from functools import cache

from op_builder import files
from op_builder.light import lexer

PRAGMA = re.compile(r"^#pragma torch[\s\\]+(\w+)((?:\\\n|.)*)", re.MULTILINE)
_INCLUDE = re.compile(r"^[ \t]*#[ \t]*(?:pragma once|include).*\n", re.MULTILINE)
_TORCH_INCLUDE = re.compile(r"^[ \t]*#[ \t]*(?:pragma once|include\s*.(?:torch|ATen|c10)/).*\n", re.MULTILINE)
_PUNCTUATION = re.compile(rf"{lexer.LITERAL}|[(){{}};]")
_MACRO = re.compile(r"(?:\\\n|.)*\n")
# After a closing brace: the next initializer of a constructor, its body, or the end of a class.
_GOES_ON = re.compile(r"\s*[,{;]")


class Missing(Exception):
    pass


@cache
def _read(path: str, stamp: object) -> str:
    return lexer.without_comments(files.read(path).decode(errors="replace"))


def read(path: str) -> str:
    """A header without its comments."""
    try:
        return _read(path, str(files.stamp(path)))
    except OSError:
        raise Missing("the header") from None


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(r"\s*".join(map(re.escape, re.findall(r"\w+|\S", text))))


def _start(text: str, position: int) -> int:
    """Back to the line after the last one that ends something."""
    start = text.rfind("\n", 0, position) + 1
    while start:
        before = text.rfind("\n", 0, start - 1) + 1
        line = text[before:start].strip()
        if not line or line.startswith("#") or line.endswith((";", "{", "}", ":")) or text.endswith("\\\n", 0, before):
            break
        start = before
    return start


def _end(text: str, start: int) -> int:
    depth = 0
    for token in _PUNCTUATION.finditer(text, start):
        if token[0] in ("(", "{"):
            depth += 1
        elif token[0] in (")", "}"):
            depth -= 1
        if depth == 0 and (token[0] == ";" or (token[0] == "}" and not _GOES_ON.match(text, token.end()))):
            return token.end()
    raise Missing("the end of a declaration")


def _spans(text: str, head: str) -> Iterator[tuple[int, int]]:
    for found in _pattern(head).finditer(text):
        if re.match(r"#|[A-Z_]+\(", head) and (macro := _MACRO.match(text, found.start())):
            yield macro.span()
        else:
            start = _start(text, found.start())
            yield start, _end(text, start)


def _outermost(spans: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    done = 0
    for start, end in sorted(spans):
        if start >= done:
            yield start, end
            done = end


def _taken(text: str, heads: Sequence[str]) -> str:
    spans = []
    for head in heads:
        if not (found := list(_spans(text, head))):
            raise Missing(f"'{head}'")
        spans += found
    return "\n".join(text[start:end] for start, end in _outermost(spans))


def _without(text: str, heads: Sequence[str]) -> str:
    for start, end in reversed(list(_outermost([span for head in heads for span in _spans(text, head)]))):
        text = text[:start] + text[end:]
    return text


def _excerpt(verb: str, text: str, heads: Sequence[str], left_out: Sequence[str]) -> str:
    if verb == "expect":
        if absent := [head for head in heads if not _pattern(head).search(text)]:
            raise Missing(f"'{absent[0]}'")
        return ""
    if verb == "take":
        return _without(_taken(text, heads), left_out)
    return _without({"copy": _INCLUDE, "copy_with_includes": _TORCH_INCLUDE}[verb].sub("", text), left_out)


def arguments(text: str) -> list[str]:
    """The strings of a pragma. clang-format may have broken one over two lines."""
    return re.findall(r'"([^"]*)"', re.sub(r'" *\\\n *"', "", text))


def expand(part: str, include_dir: str) -> str:
    def replacement(pragma: re.Match[str]) -> str:
        if pragma[1] in ("when", "uses"):
            return ""
        wanted, _, unwanted = pragma[2].partition("without(")
        header, *heads = arguments(wanted)
        try:
            text = read(os.path.join(include_dir, header))
            return _excerpt(pragma[1], text, heads, arguments(unwanted))
        except Missing as missing:
            return f'#error "light headers do not know this torch: {header} lacks {missing}"'

    return PRAGMA.sub(replacement, part)
