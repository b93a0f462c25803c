"""From a spec to the kernels that serve its ops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from op_builder import console
from op_builder.accelerator.base import Accelerator
from op_builder.binding import schema
from op_builder.errors import CompileError, OpBuilderError, RestartRequired, Unavailable
from op_builder.live import results
from op_builder.live.binary import Binary
from op_builder.live.direct import Kernel
from op_builder.live.op import Op, Provider, best_for
from op_builder.live.variants import Variants
from op_builder.loader import resolve
from op_builder.spec import Hooks, Spec

if TYPE_CHECKING:
    from op_builder.live.router import Router


def _refuse_host_only(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise resolve.host_only_error(name)


def no_kernel(name: str, device: str, accelerators: Iterable[Accelerator]) -> Unavailable:
    have = ", ".join(sorted({accelerator.name for accelerator in accelerators}))
    return Unavailable(
        f"{name} has no kernel for {device} tensors, only for {have}. Move the tensors, or give op_builder.lazy() a "
        "builder for them or a fallback."
    )


def warn_of_fallback(name: str, device: str, error: OpBuilderError) -> None:
    console.warn_once(f"{name} uses its fallback for {device} tensors: {error}")


def _or_fallback(op: Op, device: str, hooks: Hooks, make: Callable[[], Kernel]) -> Kernel:
    try:
        return make()
    except (Unavailable, CompileError) as error:
        if not (fallback := op.fallback):
            raise
        warn_of_fallback(op.namespace, device, error)
        # Going through outputs() gives a fallback's results the dtypes and strides that a traced graph expects.
        fills = bool(op.signature.is_fillable and hooks.outputs and not hooks.fake)
        return results.kernel_of(op.signature, results.python_function(op.signature, fallback, fills), hooks.outputs)


def _quickest(router: Router, op: Op, binary: Binary) -> Kernel:
    return router.quickest(binary.route if binary.gate else None, len(op.signature.arguments))


def _of_binary(op: Op, hooks: Hooks, spec: Spec, variants: Variants, binary: Binary | None) -> Kernel:
    if binary is None:
        return partial(_refuse_host_only, op.name)
    op.offer_gate(binary.gate)
    if spec.tuning and spec.tuning.op == op.signature.name:
        from op_builder.live.router import Router  # a hit for an op with one binary does without it

        return _quickest(Router(spec.tuning.policy(op, hooks, spec, variants, binary)), op, binary)
    return results.kernel_of(op.signature, binary.function(op.signature), hooks.outputs)


class Load:
    """One load of one spec. It opens the spec's binary, unless `specialize` leaves that to the calls."""

    def __init__(self, spec: Spec) -> None:
        schema.require_stable_abi(spec.base.name, "kernel")
        self.spec, self.variants = spec, Variants(spec)
        self.binary = None if spec.hooks.specialize else self.variants.open(spec)

    def kernel(self, op: Op, device: str, ticket: int, hooks: Hooks) -> Kernel:
        if not self.spec.hooks.specialize:
            return _of_binary(op, hooks, self.spec, self.variants, self.binary)
        from op_builder.live.router import Router
        from op_builder.live.specializing import Specializing

        def open_set(spec: Spec) -> Kernel:
            binary = self.variants.open(spec)
            if binary:  # only now is there a binary whose router can take over
                op.serve(device, ticket, _quickest(router, op, binary), hooks)
            return _of_binary(op, hooks, spec, self.variants, binary)

        def kernel_of(spec: Spec) -> Kernel:
            return _or_fallback(op, device, hooks, partial(open_set, spec))

        router = Router(Specializing(self.spec, op.signature.name, kernel_of))
        return router.route


def first_call(op: Op, device: str) -> Kernel:
    ticket, providers = op.ticket(), list(op.providers.values())
    provider = best_for(device, providers)
    hooks = op.completed(provider)

    def make() -> Kernel:
        if provider is None:
            raise no_kernel(op.name, device, (each.accelerator for each in providers))
        if provider.specify is None:
            raise RestartRequired(
                f"the schema of {op.name} changed, or a hook that a graph was traced through, and torch cannot "
                "redefine an op. Call it through what load() or lazy() returned last, or restart Python."
            )
        return Load(provider.specify()).kernel(op, device, ticket, hooks)

    kernel = _or_fallback(op, device, hooks, make)
    op.serve(device, ticket, kernel, hooks)
    return kernel


def load(ops: Sequence[Op], provider: Provider, spec: Spec) -> None:
    """Make the spec's binary serve now."""
    tickets, (own, *others) = [op.ticket() for op in ops], provider.accelerator.device_types
    try:
        loaded = Load(spec)
        for op, ticket in zip(ops, tickets, strict=True):
            hooks, rivals = op.completed(provider), list(op.providers.values())
            for device in [own, *(device for device in others if best_for(device, rivals) is provider)]:
                op.serve(device, ticket, loaded.kernel(op, device, ticket, hooks), hooks)
    except BaseException:
        # The earlier version must not go on serving as if the edit had been loaded.
        for op in ops:
            op.withdraw(provider.accelerator.device_types)
        raise
