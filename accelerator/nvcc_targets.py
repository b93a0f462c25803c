"""nvcc's ways to name targets among an author's flags: `-gencode`, and `-arch` with or without `-code`."""

from __future__ import annotations

import re
from collections.abc import Sequence

_GENCODE = ("-gencode", "--generate-code")
_ARCH = ("-arch", "--gpu-architecture")
_CODE = ("-code", "--gpu-code")
DLTO = frozenset({"-dlto", "--dlink-time-opt"})


def _codes(text: str) -> list[str]:
    return re.findall(r"(?:sm|compute)_\w+|native", text)


def split(flags: Sequence[str]) -> tuple[list[str], list[str]]:
    """The flags without those that name targets, and those targets. What only nvcc can spell out stays a flag."""
    has_code = any(flag.partition("=")[0] in _CODE for flag in flags)
    rest: list[str] = []
    words: list[str] = []
    remaining = iter(flags)
    for flag in remaining:
        name, _, value = flag.partition("=")
        if name not in (*_GENCODE, *_ARCH, *_CODE):
            rest.append(flag)
            continue
        value = value or next(remaining, "")
        if name in _GENCODE:
            codes = _codes(re.sub(r"arch=\w+", "", value))
        elif has_code:  # the pair is kept, as its -arch decides which features the code may use
            words += _codes(value) if name in _CODE else []
            codes = []
        else:
            codes = [code if code == "native" else f"{code}+PTX" for code in _codes(value)]
        words += codes
        if not codes:  # such as -arch=all or code=lto_90
            rest += [name, value]
    return rest, words


def flags_beside(own: Sequence[str], gencode: Sequence[str]) -> list[str]:
    """What to add for the build's targets, given as `gencode`, to the flags that `split` has left."""
    if any(flag in _CODE or re.search(r"(^|[=,\[\"])lto_\d", flag) for flag in own):
        return []
    if not DLTO.intersection(own):
        return list(gencode)
    if any(flag in _ARCH for flag in own):
        return []
    return [f"-arch={flag.rpartition('=')[2]}" for flag in gencode[:1]]  # nvcc refuses -gencode beside -dlto
