"""Whether an error of a light compile is the author's own, so that torch's headers would only repeat it.

Preprocessing a source with torch's headers takes a twentieth of compiling it, and shows every name that they declare.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Set
from typing import NamedTuple

from op_builder.light import lexer

_DIAGNOSTIC = re.compile(r"^(.+?)(?::(\d+):\d+|\((\d+)\)): (?:fatal |catastrophic )?error(?: #[\w-]+)?: (.*)", re.M)
_NAME = r"""['"‘]([\w:]+)['"’]"""
# As gcc, clang and nvcc put it.
_UNDECLARED = re.compile(
    rf"^{_NAME} (?:was not declared|does not name a type|has not been declared)|undeclared identifier {_NAME}"
    rf"|^unknown type name {_NAME}|^identifier {_NAME} is undefined"
)
_NO_MEMBER = re.compile(
    rf"^{_NAME} (?:is not a member of|in namespace .* does not name)|no (?:member|type|template) (?:named )?{_NAME}"
)
_NO_HEADER = re.compile(r"^(\S+): No such file|^'(\S+)' file not found|light headers have no ([^\s\"]+)")
_BAD_SYNTAX = re.compile(
    r"""expected (?:an? )?(?:['"‘][;,)\]}]['"’]|primary-expression|expression|initializer before)|stray |"""
    r"missing (?:terminating|closing quote)|unterminated |unrecognized token"
)
_LINE_MARKER = re.compile(r'^# \d+ "(.*)".*\n', re.MULTILINE)
_DIRECTIVE = re.compile(r"^#(?:define (\w+))?.*", re.MULTILINE)
_NAMESPACE = re.compile(r"\b(inline\s+)?namespace\b([\s\w:]*)[^{};]*$")
# What is declared in these braces belongs to the scope around them.
_TRANSPARENT = re.compile(r'\bextern\s*"[^"]*"\s*$|\benum\b(?!\s+(class|struct))[^{};()]*$')
# Argument-dependent lookup reaches these although a source does not name them.
_ASSOCIATED = frozenset(("std", "at", "c10", "torch", "caffe2", "headeronly", "pybind11", "cuda", "detail"))


class Error(NamedTuple):
    path: str
    line: int
    message: str
    # The error with the lines that show its place.
    text: str

    def _named(self, pattern: re.Pattern[str]) -> str | None:
        found = pattern.search(self.message)
        return next(filter(None, found.groups())) if found else None

    @property
    def header(self) -> str | None:
        return self._named(_NO_HEADER)

    @property
    def undeclared(self) -> str | None:
        return self._named(_UNDECLARED)

    @property
    def missing(self) -> str | None:
        return self.header or self.undeclared or self._named(_NO_MEMBER)

    @property
    def is_syntax(self) -> bool:
        return bool(_BAD_SYNTAX.match(self.message))


def first_error(output: str) -> Error | None:
    """Later ones may follow from it, or be due to light headers."""
    if not (found := _DIAGNOSTIC.search(output)):
        return None
    place = re.match(r"(\n[ \t].*)*", output[found.end() :])
    return Error(found[1], int(found[2] or found[3]), found[4], found[0] + (place[0] if place else ""))


def _is_a_use(before: str) -> bool:
    """Whether what follows this start of a declaration is qualified, a parameter or an argument."""
    if before.rstrip().endswith("::"):
        return not re.search(r"\busing\b", before)
    if re.search(r"\([\s*&]*$", before):  # as in `void (*name)()`
        return False
    in_angles = "operator" not in before and before.count("<") > before.count(">")
    return in_angles or before.count("(") > before.count(")")


class Preprocessed:
    """The headers' share in the output of `-E -dD`."""

    def __init__(self, text: str, is_own: Callable[[str], bool]) -> None:
        _, *pieces = _LINE_MARKER.split(text)
        own = {path: is_own(path) for path in set(pieces[::2])}
        self._text = "".join(piece for path, piece in zip(pieces[::2], pieces[1::2], strict=True) if not own[path])
        self.macros = set(_DIRECTIVE.findall(self._text))

    def mentions(self, name: str) -> bool:
        return name in self._text and bool(re.search(rf"\b{name}\b", self._text))

    def _scopes_of(self, names: Set[str]) -> Iterator[tuple[str, str]]:
        """Each occurrence that may declare one of the names in a namespace, with the innermost namespace."""
        code = ";" + _DIRECTIVE.sub("", self._text).replace("={}", "").replace("= {}", "")
        # None stands for a class or a function.
        scopes: list[str | None] = [""]
        for token in re.finditer(rf"{lexer.LITERAL}|[{{}}]|\b(?P<name>{'|'.join(sorted(names))})\b", code):
            if token[0] == "}" and len(scopes) > 1:
                scopes.pop()
            elif token[0] == "{" and scopes[-1] is None:
                scopes.append(None)
            elif token[0] == "{":
                head = code[max(0, token.start() - 200) : token.start()]
                if "namespace" in head and (space := _NAMESPACE.search(head)):
                    inner = [word for word in re.findall(r"\w+", space[2]) if word != "__attribute__"]
                    scopes.append(inner[-1] if inner and not space[1] else scopes[-1])
                else:
                    is_open = ("enum" in head or "extern" in head) and _TRANSPARENT.search(head)
                    scopes.append(scopes[-1] if is_open else None)
            elif name := token["name"]:
                last_end = max(code.rfind(end, max(0, token.start() - 2000), token.start()) for end in ";{}")
                before = code[last_end + 1 : token.start()] if last_end >= 0 else ""
                if re.search(r"\bfriend\b", before) and not _is_a_use(before):
                    yield name, ""
                elif (scope := scopes[-1]) is not None and not _is_a_use(before):
                    yield name, scope

    def reachable(self, names: Set[str], namespaces: Set[str]) -> set[str]:
        """Those that are macros, or may be declared globally or in one of the namespaces. It errs towards more."""
        found = set(names & self.macros)
        if sought := {name for name in names - found if self.mentions(name)}:
            for name, scope in self._scopes_of(sought):
                if not scope or scope in namespaces:
                    found.add(name)
                if found >= sought:
                    break
        return found


def is_authors(error: Error, source: str, code: str, light: Preprocessed, real: Preprocessed) -> bool:
    """`source` is the text of the file that the error is in, and `code` that of all the op's files."""
    identifiers = set(lexer.IDENTIFIER.findall(code))
    # A macro that only torch has may declare names, and may hold any syntax.
    if (real.macros - light.macros) & identifiers:
        return False
    if (name := error.undeclared) and name.isidentifier():
        is_global = "namespace" not in identifiers and not re.search(rf"\b{name}\s*[(<]|::\s*{name}\b", code)
        return not real.reachable({name}, set() if is_global else identifiers | _ASSOCIATED)
    if name := error.missing:
        return not real.mentions(name.rpartition(":")[2])
    if not error.is_syntax:
        return False
    # Whether a name is a type or a template decides how the words after it are read.
    near = lexer.code("\n".join(source.split("\n")[max(0, error.line - 5) : error.line]))
    near = "\n".join([_DIRECTIVE.sub("", near), *re.findall(r"#[ \t]*define(?:\\\r?\n|.)*", code)])
    names, everywhere = set(lexer.IDENTIFIER.findall(near)), identifiers | _ASSOCIATED
    qualified = names if "namespace" in identifiers else set(re.findall(r"::\s*(\w+)", near))
    return not any(
        real.reachable(sought - light.reachable(sought, namespaces), namespaces)
        for sought, namespaces in ((qualified, everywhere), (names, set()))
    )
