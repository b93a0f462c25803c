"""Matching a shipped binary that was built with more header folders than its builder lists where it is installed.

A builder that finds CUTLASS by a variable lists nothing where that is unset. Labels are numbered in order, so those of
its other folders have moved.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from itertools import combinations, islice, pairwise
from typing import Any

from op_builder.plan import INCLUDE_FLAGS
from op_builder.store.manifest import Manifest
from op_builder.store.request import Request

_FIELDS = ("include_dirs", "cxx_flags", "device_flags", "link_flags", "dlink_flags", "source_flags")
_LABEL = re.compile(r"include(\d+)(?=/|$)")
_MOST_TRIES = 1000


def _flag_lists(value: Any) -> list[list[str]]:
    lists = value.values() if isinstance(value, dict) else [value]
    return [each for each in lists if isinstance(each, list)]


def _searched(recipe: Mapping[str, Any]) -> list[str]:
    """The labels of its header folders."""
    found = [
        word
        for field in _FIELDS
        for words in _flag_lists(recipe.get(field))
        for flag, word in pairwise(words)
        if flag in INCLUDE_FLAGS and isinstance(word, str)
    ]
    return list(dict.fromkeys(found))


def _renumbered(word: str, dropped: Collection[str]) -> str:
    if not (found := _LABEL.match(word)):
        return word
    earlier = sum(int(label.removeprefix("include")) < int(found[1]) for label in dropped)
    return f"include{int(found[1]) - earlier}{word[found.end() :]}"


def _flags_without(value: Any, dropped: Collection[str]) -> Any:
    if isinstance(value, dict):
        return {ref: kept for ref, words in value.items() if (kept := _flags_without(words, dropped))}
    words: list[str] = []
    for word in map(str, value if isinstance(value, list) else ()):
        if word in dropped and words and words[-1] in INCLUDE_FLAGS:
            words.pop()
        else:
            words.append(_renumbered(word, dropped))
    return words


def _recipe_without(recipe: Mapping[str, Any], dropped: Collection[str]) -> dict[str, Any]:
    fields = {name: _flags_without(value, dropped) if name in _FIELDS else value for name, value in recipe.items()}
    return {name: value for name, value in fields.items() if value}


def _inputs_without(built: Manifest, dropped: Collection[str]) -> dict[str, str | None]:
    return {_renumbered(ref, dropped): d for ref, d in built.inputs.items() if ref.partition("/")[0] not in dropped}


def as_listed(built: Manifest, request: Request) -> Manifest:
    """The manifest without the header folders that are not listed here, if that is all that its recipe differs by."""
    searched, remaining = _searched(built.recipe), _searched(request.recipe)
    if len(searched) <= len(remaining):
        return built
    tries = combinations([each for each in searched if _LABEL.fullmatch(each)], len(searched) - len(remaining))
    fitting = [each for each in islice(tries, _MOST_TRIES) if _recipe_without(built.recipe, each) == request.recipe]
    if not fitting:
        return built

    def files_found(dropped: Collection[str]) -> int:
        return sum(bool(digest and request.digest(ref)) for ref, digest in _inputs_without(built, dropped).items())

    dropped = max(fitting, key=files_found)
    inputs = _inputs_without(built, dropped)
    # A build here would take a header of the same name from a folder that remains.
    for ref, digest in built.inputs.items():
        label, _, name = ref.partition("/")
        for other in remaining if label in dropped and digest else ():
            inputs.setdefault(f"{other}/{name}", digest)
    return built._replace(recipe=request.recipe, inputs=inputs)
