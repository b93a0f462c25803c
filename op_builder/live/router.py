"""Picking a kernel for each call from a table. Tuning and `specialize` are its two policies."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Protocol

from op_builder.live.direct import Kernel

_MOST_KEYS = 65536


class Policy(Protocol):
    def key(self, values: tuple[Any, ...]) -> Hashable:
        """Equal for calls that take the same kernel. It runs on every call."""

    def decide(self, values: tuple[Any, ...]) -> tuple[Kernel, bool]:
        """The kernel for a key that is not in the table, and whether it holds for later calls too."""


def router(policy: Policy) -> Kernel:
    table: dict[Hashable, Kernel] = {}
    key_of = policy.key

    def route(*values: Any) -> Any:
        key = key_of(values)
        try:
            kernel = table.get(key)
        except TypeError:  # the policy says which of the author's values is at fault
            return policy.decide(values)[0](*values)
        if kernel is None:
            kernel, is_final = policy.decide(values)
            if len(table) >= _MOST_KEYS:
                table.clear()
            if is_final:
                table[key] = kernel
        return kernel(*values)

    return route
