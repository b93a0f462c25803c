"""Picking a kernel for each call from a table. Tuning and `specialize` are its two policies."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, Protocol

from op_builder import options
from op_builder.live import direct, internals
from op_builder.live.direct import Kernel

_MOST_KEYS = 65536
# What was decided under other options may not hold.
_CHANGES = "_changes"


class Policy(Protocol):
    @property
    def describe(self) -> Callable[..., Any]:
        """The author's hook. Calls for which it returns equal dicts take the same kernel."""

    def device_of(self, values: tuple[Any, ...]) -> Hashable:
        """What tells devices apart, if that matters."""

    @property
    def device_argument(self) -> int | None:
        """The tensor whose device index is `device_of`. -1 if devices do not matter, None if no one tensor tells."""

    def decide(self, values: tuple[Any, ...]) -> tuple[Kernel, bool]:
        """The kernel for a call that is not in the table, and whether it holds for later calls too."""


def _routing(policy: Policy, table: dict[Hashable, Kernel], fill: Kernel) -> Kernel:
    """A closure, since each attribute would be looked up on every call."""
    describe, settings, device_of = policy.describe, vars(options), policy.device_of
    has_devices = policy.device_argument != -1

    def route(*values: Any) -> Any:
        facts, device = describe(*values), device_of(values) if has_devices else None
        try:
            # The types are in the key because 1 equals 1.0 in Python, but not in C++.
            if len(facts) == 1:
                ((name, value),) = facts.items()
                key: tuple[Any, ...] = settings[_CHANGES], device, name, value, type(value)
            else:
                found = facts.values()
                key = settings[_CHANGES], device, *facts, *found, *map(type, found)
            kernel = table.get(key)
        except (AttributeError, TypeError):  # the policy says which of the author's values is at fault
            return policy.decide(values)[0](*values)
        return kernel(*values) if kernel else fill(key, *values)

    return internals.hide_from_dynamo(route)


class Router:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._table: dict[Hashable, Kernel] = {}
        self.route = _routing(policy, self._table, self._fill)

    @internals.hide_from_dynamo
    def _fill(self, key: Hashable, *values: Any) -> Any:
        kernel, is_final = self._policy.decide(values)
        if len(self._table) >= _MOST_KEYS:
            self._table.clear()
        if is_final:
            with suppress(TypeError):
                self._table[key] = kernel
        return kernel(*values)

    def quickest(self, method: int | None, arguments: int) -> Kernel:
        """`method` is the address of a binary's detail/route.h, which does the work of `route` in a third the time."""
        if not method or self._policy.device_argument is None or arguments > direct.MOST_ARGUMENTS:
            return self.route
        parts = self._policy.describe, self._table, self._fill, self.route, vars(options), _CHANGES
        return direct.function(method, [*map(id, parts), self._policy.device_argument % 2**64], parts)
