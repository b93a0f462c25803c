"""Calling a device op: its `launch` hook, with the kernels of the call's GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch

from op_builder.binding.schema import Signature
from op_builder.device.kernels import Kernels
from op_builder.errors import OpBuilderError
from op_builder.live import internals, results
from op_builder.live.binary import Binary
from op_builder.live.direct import Kernel
from op_builder.live.results import Function
from op_builder.loader.process import Library
from op_builder.spec import Spec
from op_builder.store import cache


def _device_of(values: Sequence[Any], otherwise: int) -> int:
    devices = [tensor.device for tensor in results.tensors_in(values)]
    devices += [value for value in values if isinstance(value, torch.device)]
    return next((each.index for each in devices if each.type == "cuda" and each.index is not None), otherwise)


def _written(signature: Signature) -> Callable[[Sequence[Any]], Sequence[torch.Tensor]] | None:
    """What picks the tensors that a call writes from among its values."""
    indices = [index for index, each in enumerate(signature.arguments) if each.mutated]
    if len(indices) == 1 and not signature.arguments[indices[0]].wrappers:
        return itemgetter(slice(indices[0], indices[0] + 1))
    return (lambda values: results.tensors_in([values[index] for index in indices])) if indices else None


def _returned(signature: Signature, run: Kernel, *values: Any) -> Any:
    """Without `outputs()`, `launch` returns the results."""
    returned, wanted, source = run(*values), signature.new_results, f"launch({signature.name!r}, ...)"
    found = tuple(returned) if len(wanted) > 1 and isinstance(returned, (tuple, list)) else (returned,)
    if len(found) != len(wanted) or any(
        v is None and not r.wrappers.endswith("?") for v, r in zip(found, wanted, strict=True)
    ):
        raise OpBuilderError(
            f"{signature.name} has {len(wanted)} new result(s), and {source} returned "
            f"{', '.join(type(each).__name__ for each in found)}. Return them, or define outputs() to allocate them."
        )
    results.check_new(source, results.tensors_in(found), values)
    return results.packed(found)


class DeviceBinary(Binary):
    def __init__(self, library: Library, spec: Spec) -> None:
        self.library, self.manifest, self.gate, self._hooks = library, library.entry.manifest, None, spec.hooks
        self._defines = spec.plan.defines
        self.is_local = library.entry.folder.startswith(cache.path("ops"))

    def _launching(self, signature: Signature) -> Kernel:
        launch, name, written, cuda = self._hooks.launch, signature.name, _written(signature), internals.cuda()
        assert launch
        plain = (i for i, each in enumerate(signature.arguments) if each.holds_tensors and not each.wrappers)
        first = next((index for index in plain if not signature.arguments[index].on_host), None)
        current_device, mark_written, loaded = cuda.current_device, internals.mark_written, dict[int, Kernels]()

        has_results = bool(signature.new_results)

        def run(*values: Any) -> Any:
            if written:
                mark_written(written(values))
            index = current_device()
            if index in loaded and first is not None and values[first].get_device() == index:
                returned = launch(name, loaded[index], *values)
            else:
                with cuda.on_device(index := _device_of(values, index)):
                    if index not in loaded:
                        loaded[index] = Kernels(self.library.handle.on(index, cuda.current_stream), self._defines)
                    returned = launch(name, loaded[index], *values)
            return returned if has_results else None

        return internals.hide_from_dynamo(run)

    def function(self, signature: Signature) -> Function:
        run, fills = self._launching(signature), bool(signature.is_fillable and self._hooks.outputs)
        if fills or not signature.new_results:
            return Function(run, fills, None)
        return Function(partial(_returned, signature, run), False, None)
