"""`Handle`: an integer from a kernel op that owns something in C++."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import NoReturn


class _Lifetime:
    """An int cannot have a weak reference, so this stands in for it."""


class Handle(int):
    """An int that calls `destructor` with its value, once: when the last reference to it goes, or else at exit.

    >>> plan = op_builder.Handle(ops.make_plan(1024), ops.destroy_plan)
    >>> ops.run(plan, x)
    """

    _lifetime: _Lifetime

    def __new__(cls, value: int, destructor: Callable[[int], object]) -> Handle:
        if not isinstance(value, int) or isinstance(value, Handle) or not callable(destructor):
            raise TypeError(f"Handle takes a plain int and a function; it got {value!r} and {destructor!r}.")
        handle = super().__new__(cls, value)
        handle._lifetime = _Lifetime()
        weakref.finalize(handle._lifetime, destructor, value)
        return handle

    def __copy__(self) -> Handle:
        return self

    def __deepcopy__(self, memo: object) -> Handle:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Handle cannot be pickled: what it points to exists only in this process.")
