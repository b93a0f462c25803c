"""One kernel op in torch's dispatcher. Python defines it; a binary, or a stand-in, serves each device type."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from op_builder.binding import autograd, native
from op_builder.binding.autograd import Kernel
from op_builder.binding.schema import Signature
from op_builder.errors import OpBuilderError


def lookup(namespace: str, name: str) -> Any:
    return getattr(getattr(torch.ops, namespace), name)


class Operator:
    def __init__(self, namespace: str, signature: Signature) -> None:
        self.namespace, self.signature, self.native = namespace, signature, signature.native()
        self.name = f"{namespace}::{signature.name}"
        self.is_retired = False
        # Whoever claims the op sets these. The second gets a device type without a kernel; it adds one, or raises.
        self.outputs: Callable[..., Any]
        self.on_first_call: Callable[[str], None]
        self._served: dict[str, tuple[object, torch.library.Library | native.Registration]] = {}
        self._in_python: dict[str | None, Kernel] = {}
        self._library = library = torch.library.Library(namespace, "FRAGMENT")
        for each in {signature.name: signature, self.native.name: self.native}.values():
            library.define(each.schema(), tags=(torch.Tag.pt2_compliant_tag,))
        self.call_native = lookup(namespace, self.native.name).default
        library.impl(self.native.name, self._first_call, "CompositeExplicitAutograd")
        library.impl(signature.name, self._fake, "Meta")
        if native.guards_gradients():
            library.impl(self.native.name, torch.library.fallthrough_kernel, "Autograd")
        else:
            guard = autograd.for_mutation(self.call_native, self.native)
            library.impl(self.native.name, guard, "Autograd", with_keyset=True)
        if signature.results:
            library.impl(signature.name, self._below_autograd, "CompositeExplicitAutograd", with_keyset=True)
            kernel = autograd.for_results(lookup(namespace, signature.name).default, signature, self._compute)
            for device in ("CPU", "CUDA", "XPU", "Meta"):
                library.impl(signature.name, kernel, f"Autograd{device}", with_keyset=True)
        else:
            # Under torch.func.grad the binary sees unwrapped tensors, none of which requires a gradient.
            library.impl(signature.name, self._refuse_transform, "FuncTorchDynamicLayerFrontMode")

    def _refuse_transform(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(f"{self.name} writes to its arguments and has no backward, so torch.func cannot take it.")

    def allocate(self, values: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
        results = self.outputs(self.signature.name, *values)
        results = tuple(results) if isinstance(results, (tuple, list)) else (results,)
        if len(results) != self.signature.results or not isinstance(results[0], torch.Tensor):
            raise OpBuilderError(
                f"{self.name} has {self.signature.results} result(s), so outputs({self.signature.name!r}, "
                f"...) must return as many tensors; it returned {', '.join(type(each).__name__ for each in results)}."
            )
        return results

    def _below_autograd(self, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._compute(autograd.plain_device(keyset), args, kwargs)

    def _compute(self, device: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = args if len(args) == len(self.signature.arguments) else self.signature.values(args, kwargs)
        results = self.allocate(values)
        # A trip through the dispatcher and back into Python would cost as much as a small kernel.
        self._in_python.get(device, self.call_native._op)(*values, *results)
        return results if len(results) > 1 else results[0]

    def _fake(self, *args: Any, **kwargs: Any) -> Any:
        if self.signature.results:
            results = self.allocate(self.signature.values(args, kwargs))
            return results if len(results) > 1 else results[0]
        # A compiled graph runs without autograd, so the binary's own check would come too late.
        if autograd.wants_gradient(args, kwargs) and not torch.compiler.is_exporting():
            raise autograd.refuse(self.signature.name)
        return None

    def _first_call(self, *args: Any, **kwargs: Any) -> None:
        tensors = autograd.tensors_in([*args, *kwargs.values()])
        if not tensors:
            raise RuntimeError(f"{self.name} was given no tensor, so it cannot tell which device to run on.")
        for tensor in tensors:
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
                kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else tensor.layout
                raise RuntimeError(f"{self.name} takes dense tensors, and was given a {kind} one.")
        device = next((tensor.device.type for tensor in tensors if not tensor.is_cpu), "cpu")
        if device not in self._served:
            self.on_first_call(device)
        self.call_native(*args, **kwargs)

    def withdraw(self, device: str) -> None:
        self._in_python.pop(device, None)
        if served := self._served.pop(device, None):
            served[1]._destroy()

    def withdraw_all(self) -> None:
        for device in list(self._served):
            self.withdraw(device)

    def serve_binary(self, device: str, library: ctypes.CDLL) -> None:
        if self._served.get(device, (None,))[0] is not library:
            self.withdraw(device)
            name = f"{self.namespace}::{self.native.name}"
            self._served[device] = library, native.Registration(library, self.signature.name, name, device.upper())

    def serve_python(self, device: str, kernel: Kernel) -> None:
        """`kernel` takes what the C++ function would: every argument by position, then the results to fill."""
        self.withdraw(device)
        count, values = len(self.native.arguments), self.native.values

        def spread(*args: Any, **kwargs: Any) -> None:
            kernel(*(args if len(args) == count else values(args, kwargs)))

        library = torch.library.Library(self.namespace, "IMPL")
        library.impl(self.native.name, spread, torch._C._dispatch_key_for_device(device))
        self._served[device], self._in_python[device] = (kernel, library), kernel

    def as_kernel(self, function: Callable[..., Any]) -> Kernel:
        """A Python function with the op's own signature, in the form that `serve_python` takes."""
        count = len(self.signature.arguments)

        def kernel(*values: Any) -> None:
            results = self.signature.call(function, values[:count])
            if self.signature.results:
                for output, result in zip(values[count:], autograd.tensors_in([results]), strict=True):
                    output.copy_(result)

        return kernel
