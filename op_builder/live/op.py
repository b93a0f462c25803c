"""One kernel op. It owns its kernels by device type, and swaps one while other threads call it.

A kernel is a Python callable that takes every argument by position: a binary's function, a fallback, or a router. A
call holds the one that it started with, and no library is ever closed, so a swap is one assignment.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from op_builder.accelerator.base import Accelerator
from op_builder.binding.schema import Signature
from op_builder.live import direct, internals, results
from op_builder.live.direct import Kernel
from op_builder.live.dispatch import Dispatched
from op_builder.loader import process, resolve
from op_builder.record import Record
from op_builder.spec import Hooks, Identity, Spec

# What `inspect.signature` says of torch's own ops. It cannot read that from a gate.
_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


class Provider(Record):
    """One builder's part in an op."""

    backend: str
    accelerator: Accelerator
    identity: Identity
    hooks: Hooks
    # A digest of the code of the hooks that graphs are traced through.
    traced_code: str
    # Gives the spec at a device's first call. None once the builder has moved to another op.
    specify: Callable[[], Spec] | None


class Served(Record):
    run: Kernel
    hooks: Hooks
    differentiate: Kernel | None


def best_for(device: str, providers: Iterable[Provider]) -> Provider | None:
    def merit(provider: Provider) -> tuple[bool, bool]:
        return provider.accelerator.device_types[0] == device, provider.accelerator.name == provider.backend

    able = (each for each in providers if device in each.accelerator.device_types)
    return max((each for each in able if not resolve.is_for_other_torch(each.accelerator)), key=merit, default=None)


class Op:
    def __init__(self, namespace: str, signature: Signature, first_call: Callable[[Op, str], Kernel]) -> None:
        self.namespace, self.signature, self.name = namespace, signature, f"{namespace}::{signature.name}"
        self.providers: dict[str, Provider] = {}
        self.fallback: Callable[..., Any] | None = None
        # What graphs call it now, and each name that one has been traced under.
        self.token, self.traced_as = "", set[str]()
        # For `explain`: what served each bucket of a tuned op.
        self.decisions: dict[str, str] = {}
        self._first_call = first_call
        self._served: dict[str, Served] = {}
        self._tickets, self._latest = itertools.count(1), dict[str, int]()
        self._gate: int | None = None
        self.dispatched = Dispatched(namespace, signature, self)
        packet, overload = self.dispatched.packet, self.dispatched.overload
        # Among several overloads, only torch knows which a call means.
        self._entries = [overload] if "." in signature.name else [overload, packet]
        self._usual_packet_call = internals.usual_call(packet)
        self._usual_calls = [results.returning_dtypes(signature, internals.usual_call(each)) for each in self._entries]
        for each in self._entries:
            internals.own_class(each)
            each.__signature__ = _ANY_ARGUMENTS

    def default_device(self) -> str:
        """Where a call without tensors runs."""
        own = [provider.accelerator.device_types[0] for provider in self.providers.values()]
        return "cpu" if "cpu" in own else own[0]

    def kernel_for(self, device: str | None) -> Kernel:
        device = device or self.default_device()
        served = self._served.get(device)
        return served.run if served else self._first_call(self, device)

    def hooks_for(self, device: str | None) -> Hooks:
        device = device or self.default_device()
        served = self._served.get(device)
        return served.hooks if served else self.completed(best_for(device, list(self.providers.values())))

    def completed(self, provider: Provider | None) -> Hooks:
        """A builder's hooks. One that says nothing of results, or of gradients, gets those of another back end."""
        hooks = provider.hooks if provider else Hooks()
        for other in [each.hooks for each in self.providers.values()]:
            if not hooks.outputs and not hooks.fake:
                hooks = hooks._replace(outputs=other.outputs, fake=other.fake)
            if not hooks.backward:
                hooks = hooks._replace(setup_context=other.setup_context, backward=other.backward)
        return hooks

    def note_trace(self) -> None:
        self.traced_as.add(self.token)

    def ticket(self) -> int:
        """Take one before reading any file. Of two loads at once, the one that started later wins."""
        return next(self._tickets)

    def serve(self, device: str, ticket: int, run: Kernel | None, hooks: Hooks | None = None) -> None:
        """With no kernel to `run`, the device's next call looks for one again."""
        differentiate = None
        if run and hooks and hooks.backward:
            from op_builder.live import gradients  # a hit for an op without a backward does without it

            differentiate = gradients.differentiating(self.signature, hooks, run)
        with process.lock:
            if ticket < self._latest.get(device, 0):
                return
            self._latest[device] = ticket
            served = {name: each for name, each in self._served.items() if name != device}
            if run and hooks:
                served[device] = Served(run, hooks, differentiate)
            self._served = served
            self._open_gate()

    def withdraw(self, devices: Iterable[str] = ()) -> None:
        """From those devices, or else from all."""
        ticket = self.ticket()
        for device in devices or {*internals.DEVICES, *self._served}:
            self.serve(device, ticket, None)

    def add_providers(self, providers: Mapping[str, Provider]) -> None:
        """Call this under the lock. It may change the default device, or have added an overload."""
        self.providers = {**self.providers, **providers}
        self._open_gate()

    def offer_gate(self, gate: int | None) -> None:
        """Any binary's gate serves any op."""
        with process.lock:
            if gate and not self._gate:
                self._gate = gate
                self._open_gate()

    def _gated(self, targets: Mapping[str, tuple[Kernel, Kernel | None]], dispatch: Kernel) -> Kernel:
        """What lets a call that nothing watches skip the dispatcher, where that can be done."""
        signature, known = self.signature, self.dispatched.registrations
        if not targets or not known or not signature.can_be_direct:
            return dispatch
        if self._gate and len(signature.arguments) <= direct.MOST_ARGUMENTS:
            return direct.gate(self._gate, signature, known, targets, self.default_device(), dispatch)
        from op_builder.live import python_gate  # a hit for a kernel op does without it

        return python_gate.gate(signature, known, targets, self.default_device(), dispatch)

    def _open_gate(self) -> None:
        packet, served = self.dispatched.packet, self._served
        targets = {name: (served[name].run, served[name].differentiate) for name in internals.DEVICES if name in served}
        for entry, call in zip(self._entries, self._usual_calls, strict=True):
            is_overloaded = entry is packet and len(packet.overloads()) > 1
            type(entry).__call__ = staticmethod(
                self._usual_packet_call if is_overloaded else self._gated(targets, call)
            )
