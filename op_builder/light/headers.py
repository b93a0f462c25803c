"""Writes the folder that an op is compiled against in place of torch's."""

from __future__ import annotations

import os
import re
from collections.abc import Set

from op_builder import files
from op_builder.light import excerpts, operators
from op_builder.light.names import Names
from op_builder.plan import LIGHT_HEADERS

RUNTIME = os.path.join(LIGHT_HEADERS, "runtime")
_PARTS = "op_builder_light"
TORCH_HEADER = re.compile(r"(torch|ATen|c10|caffe2|TH|THC|pybind11|fmt)/")

# Which part stands in for which of torch's headers.
_STAND_INS = {
    "extension.h": r"torch/(extension|python|torch)\.h",
    "all.h": r"torch/(all|version|cuda)\.h",
    "types.h": r"torch/(types|script|serialize/tensor)\.h",
    "aten.h": r"ATen/ATen\.h",
    "core.h": (
        r"ATen/(Tensor|core/Tensor(Base|Accessor)?|Dispatch|Parallel|Functions|DeviceGuard|Tensor(Operators|Indexing|"
        r"Accessor|Utils)|Utils|Context|NativeFunctions|ops/\w+)\.h"
        r"|c10/(core/(Scalar(Type)?|Device(Type|Guard)?|TensorOptions|GradMode)|macros/Macros|util/(Half|BFloat16|"
        r"Float8_\w+|complex|Exception|Optional|ArrayRef|irange|SmallVector))\.h"
    ),
    "accumulate.h": r"ATen/AccumulateType\.h",
    "ceil_div.h": r"ATen/ceil_div\.h",
    "opmath.h": r"ATen/OpMathType\.h",
    "context.h": r"ATen/cuda/(CUDAContext(Light)?|Exceptions)\.h",
    "cuda.h": r"c10/cuda/CUDA(Guard|Stream|Exception|Functions)\.h",
    "atomics.h": r"ATen/cuda/(Atomic|CUDAApplyUtils)\.cuh|THC/THCAtomics\.cuh",
    # torch/extension.h includes these. Without it, pybind11 knows nothing of tensors, so they give nothing.
    "macros.h": r"pybind11/(pybind11|stl|detail/common)\.h",
}

# The standard headers that torch's include, and the names by which a source shows that it needs one.
_STANDARD = {
    "algorithm": (
        r"std::((stable_|partial_)?sort|min|max|minmax|(min|max|minmax|nth)_element|clamp|(find|count|remove|copy|"
        r"replace)(_if)?|copy_n|(all|any|none)_of|for_each|transform|reverse|rotate|unique|shuffle|generate|merge|"
        r"(lower|upper)_bound|binary_search|is_sorted|\w*partition|\w+_heap|swap_ranges|next_permutation)"
    ),
    "atomic": r"std::atomic\w*",
    "bitset": r"std::bitset",
    "cctype": r"(std::)?(is(alpha|digit|space|alnum|upper|lower)|to(upper|lower))",
    "chrono": r"std::chrono",
    "complex": r"std::complex",
    "ctime": r"(std::)?(clock|clock_t|time|time_t)",
    "deque": r"std::deque",
    "functional": r"std::(function|bind|invoke|mem_fn|c?ref)",
    "iomanip": r"std::(setw|setprecision|setfill)",
    "iostream": r"std::(cout|cerr|clog|cin)",
    "iterator": r"std::\w+_iterator",
    "list": r"std::list",
    "map": r"std::(multi)?map",
    "memory": r"std::((unique|shared|weak)_ptr|make_(unique|shared))",
    "mutex": r"std::(mutex|lock_guard|unique_lock|once_flag|call_once)",
    "numeric": r"std::(accumulate|iota|inner_product|partial_sum|reduce|gcd|lcm|\w+_scan)",
    "queue": r"std::(priority_)?queue",
    "set": r"std::(multi)?set",
    "stack": r"std::stack",
    "thread": r"std::(this_)?thread",
    "typeinfo": r"typeid",
    "unordered_map": r"std::unordered_map",
    "unordered_set": r"std::unordered_set",
    "variant": r"std::(variant|visit)",
}


def stand_in(header: str) -> str | None:
    return next((part for part, pattern in _STAND_INS.items() if re.fullmatch(pattern, header)), None)


def _has(pattern: str, names: Set[str]) -> bool:
    return any(map(re.compile(pattern).fullmatch, names))


def _needed_parts(used: set[str]) -> dict[str, str]:
    """Each part's text, or none if it has `#pragma torch when("PATTERN")` and no name matches.

    A needed part's `#pragma torch uses("NAME"...)` adds to `used`.
    """
    paths = [path for path in files.children(LIGHT_HEADERS) if path.endswith(".h")]
    waiting = {os.path.basename(path): files.read(path).decode() for path in paths}
    parts = dict.fromkeys(waiting, "")

    def values(text: str, verb: str) -> list[str]:
        pragmas = excerpts.PRAGMA.findall(text)
        return [value for found, rest in pragmas if found == verb for value in excerpts.arguments(rest)]

    while ready := [part for part, text in waiting.items() if all(_has(each, used) for each in values(text, "when"))]:
        for part in ready:
            parts[part] = waiting.pop(part)
            used.update(values(parts[part], "uses"))
    return parts


def generate(names: Names, include_dir: str) -> dict[str, str]:
    """The folder's files. `include_dir` is torch's."""
    used = set(names.used)
    parts = {part: excerpts.expand(text, include_dir) for part, text in _needed_parts(used).items()}
    parts |= operators.headers(used, include_dir)
    parts["standard.h"] = "".join(f"#include <{name}>\n" for name, pattern in _STANDARD.items() if _has(pattern, used))
    parts["runtime/python.h"] = files.read(os.path.join(RUNTIME, "python.h")).decode()
    texts = {f"{_PARTS}/{part}": text for part, text in parts.items()}
    for header in names.headers:
        if not TORCH_HEADER.match(header) or ".." in header or not os.path.basename(header):
            continue
        # Without a file of its name, the compiler could find the header in another torch on this machine.
        part = stand_in(header)
        texts[header] = f"#include <{_PARTS}/{part}>\n" if part else f'#error "light headers have no {header}"\n'
    return texts
