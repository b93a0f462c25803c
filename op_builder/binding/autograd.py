"""Autograd kernels that keep a gradient from ever being silently wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch

from op_builder.binding.schema import Signature

Kernel = Callable[..., Any]
_plain_devices: dict[int, str | None] = {}


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    flat = (item for value in values for item in (value if isinstance(value, (list, tuple)) else (value,)))
    return [item for item in flat if isinstance(item, torch.Tensor)]


def wants_gradient(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*args, **kwargs)


def refuse(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} writes to its arguments and has no backward, but an argument requires a gradient. "
        "Call it under torch.no_grad(), or detach the arguments."
    )


def plain_device(keyset: Any) -> str | None:
    """The call's device type, if the dispatcher has nothing between autograd and that device's kernel."""
    bits = keyset.raw_repr()
    if bits not in _plain_devices:
        below = (keyset & torch._C._after_autograd_keyset).highestPriorityTypeId().name
        _plain_devices[bits] = below.lower() if below in ("CPU", "CUDA", "XPU") else None
    return _plain_devices[bits]


def _below(op: Any, keyset: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keyset & torch._C._after_autograd_keyset, *args, **kwargs)


def for_mutation(op: Any, signature: Signature) -> Kernel:
    """What the binding does in C++ wherever it can."""

    def kernel(keyset: Any, /, *args: Any, **kwargs: Any) -> None:
        if wants_gradient(args, kwargs):
            raise refuse(signature.name)
        values = zip(signature.arguments, signature.values(args, kwargs), strict=True)
        torch.autograd.graph.increment_version(tensors_in(value for each, value in values if each.mutated))
        _below(op, keyset, args, kwargs)

    return kernel


@cache
def _without_backward() -> Any:
    class WithoutBackward(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, name: str, run: Callable[[], Any], *inputs: torch.Tensor) -> Any:
            ctx.op_name = name
            return run()

        @staticmethod
        def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
            raise RuntimeError(f"{ctx.op_name} has no backward. Give it one with torch.library.register_autograd.")

    return WithoutBackward


def for_results(
    op: Any, signature: Signature, compute: Callable[[str, tuple[Any, ...], dict[str, Any]], Any]
) -> Kernel:
    """Defers to `torch.library.register_autograd`. Without that, the results raise when they are differentiated.

    It is registered for each device's own autograd key, which leaves the `Autograd` key free for the author.
    """
    name, autograd = op.name(), torch._C.DispatchKey.Autograd
    mutates = any(argument.mutated for argument in signature.arguments)

    def kernel(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        in_forward_mode = torch.autograd.forward_ad._current_level >= 0
        if not wants_gradient(args, kwargs) and not in_forward_mode:
            device = plain_device(keyset)
            return compute(device, args, kwargs) if device else _below(op, keyset, args, kwargs)
        inputs = tensors_in([*args, *kwargs.values()])
        if in_forward_mode and any(torch.autograd.forward_ad.unpack_dual(each).tangent is not None for each in inputs):
            raise RuntimeError(f"{name} has no forward-mode derivative.")
        if torch._C._dispatch_has_kernel_for_dispatch_key(name, autograd):
            return op._op_dk(autograd, *args, **kwargs)
        if mutates and wants_gradient(args, kwargs):
            raise refuse(signature.name)
        if torch._C._are_functorch_transforms_active():
            raise RuntimeError(f"{name} has no backward. Give it one with torch.library.register_autograd.")
        return _without_backward().apply(name, lambda: _below(op, keyset, args, kwargs), *inputs)

    return kernel
