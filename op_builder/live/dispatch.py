"""An op's kernels in torch's dispatcher.

They are registered once, when the op is defined, and never replaced: changing the dispatcher's table while another
thread reads it crashes. What changes on a reload is what they ask their `Source` for. Each key that users register
kernels at (the devices, `Autograd`, `Meta`, autocast) is left free.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import torch

from op_builder.binding.schema import Signature
from op_builder.live import internals, results
from op_builder.live.direct import Kernel
from op_builder.live.internals import Key
from op_builder.spec import Hooks

_DENSE_KEYS = {Key.CPU: "cpu", Key.CUDA: "cuda", Key.XPU: "xpu"}
_AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradXPU", "AutogradMeta")


class Source(Protocol):
    def kernel_for(self, device: str | None) -> Kernel: ...

    def hooks_for(self, device: str | None) -> Hooks: ...

    def note_trace(self) -> None: ...


def _resolved(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return list(map(_resolved, value))
    return value.resolve_conj().resolve_neg() if isinstance(value, torch.Tensor) else value


class Dispatched:
    def __init__(self, namespace: str, signature: Signature, source: Source, known_as: str = "") -> None:
        self.signature, self.name, self._source = signature, f"{namespace}::{signature.name}", source
        self._described = signature._replace(name=known_as) if known_as else signature
        self._has_host_tensors = any(each.on_host for each in signature.arguments)
        # An op without results must be there for what it writes, whether or not its schema says so.
        self._writes = signature.writes or not signature.results
        self._returns_tensors = any(each.holds_tensors for each in signature.results)
        self._required = [i for i, each in enumerate(signature.arguments) if each.holds_tensors and not each.wrappers]
        self.twin: Dispatched | None = None
        name, _, overload = signature.name.partition(".")
        self._library = library = internals.lasting_library(namespace)
        library.define(signature.schema(), tags=(torch.Tag.pt2_compliant_tag,))
        self.packet = getattr(getattr(torch.ops, namespace), name)
        self.overload = getattr(self.packet, overload or "default")
        library.impl(signature.name, self._compute, "CompositeExplicitAutograd", with_keyset=True)
        for key in _AUTOGRAD_KEYS:
            library.impl(signature.name, self._autograd, key, with_keyset=True)
        # torch's own handling of such views misses some lists, and fails for an op that writes and returns nothing.
        for key in ("Conjugate", "Negative"):
            library.impl(signature.name, self._resolve_views, key, with_keyset=True)
        if not signature.new_results and any(each.holds_tensors for each in signature.arguments):
            # Under torch.func.grad the binary would see unwrapped tensors, none of which requires a gradient.
            library.impl(signature.name, self._refuse_transform, "FuncTorchDynamicLayerFrontMode")
        internals.set_default_fake(self.name, self._fake, library)
        own_keys = [getattr(Key, key) for key in ("CompositeExplicitAutograd", *_AUTOGRAD_KEYS)]
        self.registrations = internals.registrations(self.overload, own_keys)
        if plain := signature.without_aliases:
            self._trace_without_aliases(namespace, plain)

    def _trace_without_aliases(self, namespace: str, plain: Signature) -> None:
        """torch.compile cannot take an op that returns an argument. In its graphs, a twin that does not stands in."""
        signature = self.signature
        self.twin = twin = Dispatched(namespace, plain, _WithoutAliases(self, self._source), signature.name)

        def decompose(*args: Any, **kwargs: Any) -> Any:
            new = results.unpacked(twin.overload(*args, **kwargs), len(plain.results))
            return results.with_written(signature, new, signature.values(args, kwargs))

        self.overload.py_impl(Key.CompositeImplicitAutograd)(decompose)

    def _device(self, values: Sequence[Any]) -> str | None:
        """The type of the first GPU among the tensors, else among the devices. None if there are neither."""
        pairs = list(zip(self.signature.arguments, values, strict=True))
        tensors = results.tensors_in(value for each, value in pairs if each.holds_tensors and not each.on_host)
        found = [tensor.device.type for tensor in tensors]
        found = found or [value.type for value in values if isinstance(value, torch.device)]
        return next((device for device in found if device != "cpu"), "cpu" if found else None)

    @internals.hide_from_dynamo
    def _compute(self, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        values, highest = self.signature.values(args, kwargs), keyset.highestPriorityTypeId()
        for index in self._required:
            if values[index] is None:  # torch takes None for an undefined tensor
                raise RuntimeError(f"{self.name}: {self.signature.arguments[index].name} is None; expected a tensor.")
        # The keys are those of all the tensors, so these three show that each is dense, without a look at thousands.
        device = _DENSE_KEYS.get(highest)
        if not device or (device == "cpu" and self._has_host_tensors):
            device = self._checked_device(values)
        if device == "meta":
            return self._describe(None, values, is_fake=False)
        return self._source.kernel_for(device)(*values)

    def _checked_device(self, values: Sequence[Any]) -> str | None:
        pairs = zip(self.signature.arguments, values, strict=True)
        tensors = [(each, tensor) for each, value in pairs for tensor in results.tensors_in([value])]
        for _, tensor in tensors:
            if kind := results.oddity(tensor):
                raise RuntimeError(f"{self.name} takes dense tensors, and was given a {kind} one.")
        meta = [each.name for each, tensor in tensors if tensor.is_meta]
        real = [each.name for each, tensor in tensors if not tensor.is_meta and not each.on_host]
        if meta and real:
            raise RuntimeError(
                f"{self.name}: all tensors must be on one device, but {meta[0]} is meta and {real[0]} is not."
            )
        return "meta" if meta else self._device(values)

    def _describe(self, device: str | None, values: tuple[Any, ...], is_fake: bool) -> Any:
        from op_builder.live import tracing  # a hit that only calls the op does without it

        try:
            return tracing.describe(self._described, self._source.hooks_for(device), values, is_fake)
        except tracing.Undescribed as error:
            raise internals.cannot_trace(self.overload, str(error)) if is_fake else error from None

    def _fake(self, *args: Any, **kwargs: Any) -> Any:
        self._source.note_trace()
        if isinstance(self._source, _WithoutAliases) and (fake := self._source.users_fake()):
            return fake(*args, **kwargs)
        values = self.signature.values(args, kwargs)
        return self._describe(self._device(values), values, is_fake=True)

    @internals.hide_from_dynamo
    def _autograd(self, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        signature, run = self.signature, partial(internals.below_autograd, self.overload, keyset, args, kwargs)
        values = signature.values(args, kwargs)
        is_differentiable = self._writes or self._returns_tensors
        if is_differentiable and internals.in_forward_mode():
            unpack: Any = torch.autograd.forward_ad.unpack_dual
            if any(unpack(tensor).tangent is not None for tensor in results.tensors_in(values)):
                raise RuntimeError(f"{self.name} has no forward-mode derivative.")
        if internals.has_kernel(self.name, Key.Autograd):
            return internals.call_kernel(self.overload, Key.Autograd, args, kwargs)
        wants_gradient = is_differentiable and torch.is_grad_enabled() and internals.any_requires_grad(*values)
        if self._writes:
            # An exported graph meets this check again when it runs.
            if wants_gradient and not torch.compiler.is_exporting():
                raise RuntimeError(
                    f"{self.name} writes to its arguments and has no backward, but an argument requires a gradient. "
                    "Call it under torch.no_grad(), or detach the arguments."
                )
            if keyset.has(Key.Python):
                self._mark_wrappers(values)
            return run()
        if not wants_gradient:
            return run()
        from op_builder.live import gradients  # a hit that only calls the op does without it

        return gradients.record(signature, self._source.hooks_for(self._device(values)), values, run)

    def _mark_wrappers(self, values: Sequence[Any]) -> None:
        """The binary sees only what a subclass wraps, but autograd goes by the wrapper's version."""
        written = (value for each, value in zip(self.signature.arguments, values, strict=True) if each.mutated)
        torch.autograd.graph.increment_version([t for t in results.tensors_in(written) if type(t) is not torch.Tensor])

    def _resolve_views(self, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        for each, value in zip(self.signature.arguments, self.signature.values(args, kwargs), strict=True):
            if each.mutated and any(tensor.is_conj() or tensor.is_neg() for tensor in results.tensors_in([value])):
                raise RuntimeError(f"{self.name} cannot write to {each.name}, which is a conjugated or negated view.")
        below = keyset.remove(Key.Conjugate).remove(Key.Negative)
        return self.overload.redispatch(below, *_resolved(args), **{k: _resolved(v) for k, v in kwargs.items()})

    def _refuse_transform(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(f"{self.name} writes to its arguments and has no backward, so torch.func cannot take it.")


class _WithoutAliases:
    """A twin runs the op itself, so that a kernel which a user registered for that serves in graphs too."""

    def __init__(self, original: Dispatched, source: Source) -> None:
        self._original, self.hooks_for, self.note_trace = original, source.hooks_for, source.note_trace

    def kernel_for(self, device: str | None) -> Kernel:
        return lambda *values: self.new_results(self._original.signature.call(self._original.overload, values))

    def new_results(self, returned: Any) -> Any:
        wanted = self._original.signature.results
        pairs = zip(results.unpacked(returned, len(wanted)), wanted, strict=True)
        return results.packed([value for value, result in pairs if not result.name])

    def users_fake(self) -> Kernel | None:
        fake = internals.users_fake(self._original.name)
        return fake and (lambda *args, **kwargs: self.new_results(fake(*args, **kwargs)))
