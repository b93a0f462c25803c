"""What an op's sources name. Only that is declared for them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from op_builder.light import lexer

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)', re.MULTILINE)
_QUALIFIED = re.compile(r"\b(\w+)\s*::\s*(?=(\w+))")
_MEMBER = re.compile(r"(?:\.|->)\s*([A-Za-z_]\w*)")
_CONDITION = re.compile(r"^[ \t]*#[ \t]*(?:el)?if(?:n?def)?\b(.*)", re.MULTILINE)
_HAS_INCLUDE = re.compile(r'__has_include\s*\(\s*[<"]([^>"\n]+)')
_DEFINITION = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(.*)", re.MULTILINE)
_USING_STD = re.compile(r"\busing\s+namespace\s+(?:::)?\s*std\b")


class Names(NamedTuple):
    # Each identifier, `space::name`, `.member` and included header.
    used: frozenset[str]
    headers: frozenset[str]
    # The macros and headers that the preprocessor is asked about.
    tested: frozenset[str]
    defined: frozenset[str]


def _tested(code: str) -> set[str]:
    """Also through the author's own macros, as in `#define NEW (TORCH_VERSION_MINOR > 4)` and `#if NEW`."""
    bodies: dict[str, str] = {}
    for name, body in _DEFINITION.findall(code):
        bodies[name] = f"{bodies.get(name, '')} {body}"
    tested: set[str] = set()
    waiting = lexer.IDENTIFIER.findall(" ".join(_CONDITION.findall(code)))
    while waiting:
        if (name := waiting.pop()) not in tested:
            tested.add(name)
            waiting += lexer.IDENTIFIER.findall(bodies.get(name, ""))
    return tested


def unconditional(text: str) -> str:
    """The lines that are compiled whatever the macros are, and the #include lines among them."""
    depth, kept = 0, []
    for line in lexer.without_comments(re.sub(r"\\\r?\n", "", text)).split("\n"):
        directive = re.match(r"\s*#\s*(\w*)", line)
        if not depth and (not directive or directive[1] == "include"):
            kept.append(line)
        elif directive:
            depth += directive[1].startswith("if") - (directive[1] == "endif")
    return "\n".join(kept)


def scan(texts: Iterable[str]) -> Names:
    joined = [re.sub(r"\\\r?\n", "", text.removeprefix("\ufeff")) for text in texts]
    text = "\n".join(map(lexer.without_comments, joined))
    code = lexer.code(text)
    identifiers = set(lexer.IDENTIFIER.findall(code))
    headers = set(_INCLUDE.findall(text))
    used = identifiers | headers | {f".{name}" for name in _MEMBER.findall(code)}
    used |= {f"{space}::{name}" for space, name in _QUALIFIED.findall(code)}
    if _USING_STD.search(code):
        used |= {f"std::{name}" for name in identifiers}
    tested = _tested(code) | set(_HAS_INCLUDE.findall(text))
    defined = {name for name, _ in _DEFINITION.findall(code)}
    return Names(frozenset(used), frozenset(headers), frozenset(tested), frozenset(defined))
