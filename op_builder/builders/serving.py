"""Loading a builder's library and making it serve calls."""

from __future__ import annotations

import operator as operators
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from op_builder import console, options
from op_builder.accelerator import BACKENDS, backend, runtime
from op_builder.builders import describe
from op_builder.errors import CompileError, OpBuilderError, Unavailable
from op_builder.loader import resolve
from op_builder.loader.process import Library
from op_builder.store.manifest import Manifest

if TYPE_CHECKING:
    from op_builder.binding.operator import Operator
    from op_builder.builders.base import OpBuilder


class Tuner(Protocol):
    """What `tuning.autotune` attaches to a builder class."""

    def defines(self, builder: OpBuilder) -> Mapping[str, object]: ...

    def router(self, builder: OpBuilder, operator: Operator, built: Manifest) -> Callable[..., None] | None:
        """A kernel that picks a variant for each call, unless the builder's own binary is to serve."""

    def explain(self, builder: OpBuilder) -> list[str]: ...

    def shipping(self, builder: OpBuilder, built: Sequence[Manifest]) -> tuple[list[OpBuilder], list[str]]:
        """The further variants, and the files, that go in a wheel or bundle with the builder's own binaries."""


# For each kernel op, its builders by the backend that they name, and its fallback.
_builders: dict[Operator, dict[str, OpBuilder]] = {}
_fallbacks: dict[Operator, Callable[..., Any]] = {}


def _refuse_host_only(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise Unavailable(f"{name} was built without its device code (host_only). Unset OP_BUILDER_HOST_ONLY to run it.")


class HostOnly:
    """What `load()` returns for an ATen or stable op that has no device code."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, op: str) -> Callable[..., NoReturn]:
        if op.startswith("_"):
            raise AttributeError(op)
        return partial(_refuse_host_only, f"{self._name}.{op}")


def is_for_other_torch(builder: OpBuilder) -> bool:
    """CUDA and ROCm tensors are both of type "cuda", so only torch's build tells whose they are."""
    own = builder._accelerator()
    rivals = (backend(name) for name in BACKENDS if own.device_suffixes and not own.torch_runtime())
    return any(rival.device_types[0] == own.device_types[0] and rival.torch_runtime() for rival in rivals)


def best_for(device: str, builders: Sequence[OpBuilder]) -> OpBuilder | None:
    def merit(builder: OpBuilder) -> tuple[bool, bool]:
        return builder._accelerator().device_types[0] == device, builder._accelerator().name == builder._BACKEND

    able = [each for each in builders if device in each._accelerator().device_types and not is_for_other_torch(each)]
    return max(able, key=merit, default=None)


def open_library(builder: OpBuilder, takes_shipped: bool = True, path: tuple[str, ...] = ()) -> Library | None:
    """None for an op without its device code. `path` has the ops that wait for this one."""
    order = describe.order(builder)._replace(takes_shipped=takes_shipped)
    plan = order.describe(None)
    if plan.name in path:
        raise OpBuilderError(f"these ops depend on each other in a circle: {' -> '.join([*path, plan.name])}.")
    if is_for_other_torch(builder):
        raise Unavailable(
            f"{plan.name!r} is for {plan.backend}, and torch {runtime.torch_version()} is for other GPUs."
        )
    if "host_only" in plan.modes:
        resolve.entry(order._replace(to_run=False))
        return None
    for needed in builder.depends():
        open_library(needed, takes_shipped, (*path, plan.name))
    return resolve.library(order, plan, shares_symbols=bool(path))


def define(builders: Sequence[OpBuilder]) -> list[Operator]:
    """Put the builders' schemas in the dispatcher, in the first one's namespace. Nothing is built."""
    from op_builder.binding import registry, schema

    wanted: dict[str, tuple[schema.Signature, dict[str, OpBuilder]]] = {}
    for builder in builders:
        for signature in schema.parse(describe.texts(builder, "schemas", builder.schemas())):
            first, holders = wanted.setdefault(signature.name, (signature, {}))
            if first != signature or holders.setdefault(builder._BACKEND, builder) is not builder:
                other = describe.title(next(iter(holders.values())))
                problem = "different schemas" if first != signature else f"a {builder._BACKEND} kernel each"
                raise OpBuilderError(f"{other} and {describe.title(builder)} have {problem} for {signature.name}.")

    def owner(builder: OpBuilder) -> registry.Owner:
        parameters = repr(sorted(builder._parameters().items()))
        title = f"{describe.title(builder)} ({describe.name_of(builder)})"
        return registry.Owner(type(builder).__module__.partition(".")[0], title, parameters)

    claims = [(signature, {name: owner(b) for name, b in holders.items()}) for signature, holders in wanted.values()]
    defined = registry.claim(describe.namespace_of(builders[0]), claims)
    for operator, (_, holders) in zip(defined, wanted.values(), strict=True):
        _builders.setdefault(operator, {}).update(holders)
        operator.outputs = next(iter(holders.values())).outputs
        operator.on_first_call = partial(_first_call, operator)
    return defined


def _serve(builder: OpBuilder, library: Library | None, operator: Operator, device: str) -> None:
    from op_builder.binding import registry

    router = builder._tuner.router(builder, operator, library.entry.manifest) if library and builder._tuner else None
    with registry.lock:
        if not library:
            operator.serve_python(device, partial(_refuse_host_only, operator.name))
        elif router:
            operator.serve_python(device, router)
        else:
            operator.serve_binary(device, library.handle)


def _open_kernels(builder: OpBuilder, takes_shipped: bool = True) -> Library | None:
    from op_builder.binding import schema

    schema.require_stable_abi(describe.name_of(builder), "kernel")
    return open_library(builder, takes_shipped)


def warn_of_fallback(name: str, device: str, error: OpBuilderError) -> None:
    console.warn_once(f"{name} uses its fallback for {device} tensors: {error}")


def _first_call(operator: Operator, device: str) -> None:
    builder = best_for(device, list(_builders[operator].values()))
    try:
        if builder is None:
            raise no_kernel(operator.name, device, list(_builders[operator].values()))
        _serve(builder, _open_kernels(builder), operator, device)
    except (Unavailable, CompileError) as error:
        if operator not in _fallbacks:
            raise
        warn_of_fallback(operator.namespace, device, error)
        operator.serve_python(device, operator.as_kernel(_fallbacks[operator]))


def no_kernel(name: str, device: str, builders: Sequence[OpBuilder]) -> Unavailable:
    have = ", ".join(sorted({builder._accelerator().name for builder in builders}))
    return Unavailable(
        f"{name} has no kernel for {device} tensors, only for {have}. Move the tensors, or give op_builder.lazy() a "
        "builder for them or a fallback."
    )


def set_fallback(operator: Operator, function: Callable[..., Any] | None) -> None:
    _fallbacks.pop(operator, None)
    if function:
        _fallbacks[operator] = function


def picklable(thing: Any, revive: Callable[..., Any], *args: Any) -> Any:
    """Modules and torch's namespaces cannot be pickled. These load themselves again where they arrive."""
    thing.__reduce_ex__ = lambda protocol: (revive, args)
    return thing


def namespace(defined: Sequence[Operator]) -> Any:
    """The ops' `torch.ops` namespace. A pickle of it holds its builders."""
    from op_builder.builders.lazy import lazy

    name = defined[0].namespace
    found = getattr(runtime.torch().ops, name)
    for operator in defined:
        picklable(getattr(found, operator.signature.name), getattr, found, operator.signature.name)
    ours = [operator for operator in _builders if operator.namespace == name and not operator.is_retired]
    builders = {id(builder): builder for operator in ours for builder in _builders[operator].values()}
    fallbacks = {operator.signature.name: _fallbacks[operator] for operator in ours if operator in _fallbacks}
    return picklable(found, partial(lazy, fallback=fallbacks or None), *builders.values())


def load_kernels(builder: OpBuilder, takes_shipped: bool) -> list[Operator]:
    defined = define([builder])
    try:
        library = _open_kernels(builder, takes_shipped)
    except BaseException:
        # The earlier version must not go on serving as if the edit had been loaded.
        for operator in defined:
            operator.withdraw(builder._accelerator().device_types[0])
        raise
    own, *others = builder._accelerator().device_types
    for operator in defined:
        rivals = list(_builders[operator].values())
        for device in [own, *(device for device in others if best_for(device, rivals) is builder)]:
            _serve(builder, library, operator, device)
    return defined


def load(builder: OpBuilder, takes_shipped: bool) -> Any:
    if describe.kind_of(builder) == "kernel":
        return namespace(load_kernels(builder, takes_shipped))
    library = open_library(builder, takes_shipped)
    if library is None:
        return HostOnly(describe.name_of(builder))
    registers, name = library.entry.manifest.registers, describe.namespace_of(builder)
    defined = [*registers.get("define", ()), *registers.get("fragment", ())]
    if defined and name not in defined and not builder.NAMESPACE and not options.name_suffix:
        name = defined[0]
    found = library.module or getattr(runtime.torch().ops, name)
    return picklable(found, operators.methodcaller("load"), builder)
