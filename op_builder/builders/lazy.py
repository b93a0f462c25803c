"""`lazy`: ops that are built at their first call, for the device of that call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from op_builder.builders import describe
from op_builder.builders.base import OpBuilder
from op_builder.errors import CompileError, OpBuilderError, Unavailable


def _fallback_for(fallback: object, op: str, is_only_op: bool) -> Callable[..., Any] | None:
    found = fallback.get(op) if isinstance(fallback, Mapping) else getattr(fallback, op, None)
    if found is None and is_only_op and callable(fallback) and not isinstance(fallback, type):
        return fallback
    return found


class _LazyLibrary:
    """Stands for ATen or stable ops, whose names are not known before they are built."""

    def __init__(self, builders: Sequence[OpBuilder], fallback: object) -> None:
        self._builders, self._fallback = builders, fallback
        self._loaded: dict[str, Any] = {}
        # A bare function stands in for one op only: the first that is called.
        self._first_op: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(lazy, fallback=self._fallback), tuple(self._builders)

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op.startswith("__"):
            raise AttributeError(op)
        return partial(self._call, op)

    def _load(self, device: str) -> Any:
        """The library, or the error that the fallback covers for."""
        from op_builder.builders import serving

        name, builder = describe.name_of(self._builders[0]), serving.best_for(device, self._builders)
        try:
            if builder is None:
                raise serving.no_kernel(name, device, self._builders)
            return builder.load()
        except (Unavailable, CompileError) as error:
            if self._fallback is None:
                raise
            serving.warn_of_fallback(name, device, error)
            return error

    def _call(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        from op_builder.binding.autograd import tensors_in

        devices = [tensor.device.type for tensor in tensors_in([*args, *kwargs.values()])]
        if not devices:
            own = [builder._accelerator().device_types[0] for builder in self._builders]
            devices = ["cpu" if "cpu" in own else own[0]]
        device = next((each for each in devices if each != "cpu"), "cpu")
        if device not in self._loaded:
            self._loaded[device] = self._load(device)
        loaded, self._first_op = self._loaded[device], self._first_op or op
        if not isinstance(loaded, OpBuilderError):
            return getattr(loaded, op)(*args, **kwargs)
        if function := _fallback_for(self._fallback, op, is_only_op=op == self._first_op):
            return function(*args, **kwargs)
        raise loaded


def lazy(*builders: OpBuilder, fallback: object = None) -> Any:
    """The builders' ops, each built at its first call and only for that call's device. Nothing is probed now.

    `fallback` serves, after one warning, where an op cannot be built. It is a function if there is one op, or else a
    mapping, module or class that has a function for each op's name.

    >>> ops = op_builder.lazy(AxpyCPU(), AxpyCUDA(), fallback=lambda y, x, a: y.add_(x, alpha=a))
    >>> ops.axpy(y, x, 2.0)
    """
    if not builders or not all(isinstance(builder, OpBuilder) for builder in builders):
        raise OpBuilderError(f"lazy() takes one or more builder instances, such as lazy(Axpy()); it got {builders!r}.")
    kernels = [describe.kind_of(builder) == "kernel" for builder in builders]
    if not all(kernels):
        if len({builder._BACKEND for builder in builders}) < len(builders):
            raise OpBuilderError("lazy() takes one ATen or stable builder for each backend. Call it once for each op.")
        return _LazyLibrary(builders, fallback)

    from op_builder.binding import registry
    from op_builder.builders import serving

    with registry.lock:
        defined = serving.define(builders)
        functions = [_fallback_for(fallback, each.signature.name, len(defined) == 1) for each in defined]
        if fallback is not None and not any(functions):
            names = ", ".join(each.signature.name for each in defined)
            raise OpBuilderError(f"the fallback {fallback!r} has a function for none of {names}. Pass a dict by name.")
        for operator, function in zip(defined, functions, strict=True):
            serving.set_fallback(operator, function)
            operator.withdraw_all()  # the next call looks again, so a notebook cell that is run twice sees edits
        return serving.namespace(defined)
