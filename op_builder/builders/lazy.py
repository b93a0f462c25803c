"""`lazy`: ops that are built at their first call, for the device of that call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from op_builder.accelerator import runtime
from op_builder.builders import describe
from op_builder.builders.base import OpBuilder
from op_builder.errors import CompileError, OpBuilderError, Unavailable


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
        from op_builder.builders import kernels  # imports torch
        from op_builder.live import op, serving

        providers = {id(each): kernels.provider_of(each) for each in self._builders}
        best, name = op.best_for(device, providers.values()), describe.name_of(self._builders[0])
        builder = next((each for each in self._builders if providers[id(each)] is best), None)
        try:
            if builder is None:
                raise serving.no_kernel(name, device, (each._accelerator() for each in self._builders))
            return builder.load()
        except (Unavailable, CompileError) as error:
            if self._fallback is None:
                raise
            serving.warn_of_fallback(name, device, error)
            return error

    def _call(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        from op_builder.builders.kernels import fallback_for  # imports torch
        from op_builder.live.results import tensors_in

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
        if function := fallback_for(self._fallback, op, is_only_op=op == self._first_op):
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
    if not all(describe.has_schemas(builder) for builder in builders):
        if len({builder._BACKEND for builder in builders}) < len(builders):
            raise OpBuilderError("lazy() takes one ATen or stable builder for each backend. Call it once for each op.")
        return _LazyLibrary(builders, fallback)

    runtime.torch()
    from op_builder.builders import kernels  # imports torch

    return kernels.lazy(builders, fallback)
