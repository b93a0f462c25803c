"""Calling a device op: its `launch` hook, with the kernels of the call's GPU."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache as memoized
from functools import partial
from types import CodeType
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

# It is written for one signature, since passing `*values` on takes as long as all that it does.
_TEXT = """
def run({names}):
    {marking}
    index = current_device()
    if index in loaded and {is_on_it}:
        {returning}launch(name, loaded[index], {names})
    else:
        {returning}on_its_device({names})
"""


@memoized
def _compiled(native: Signature, count: int) -> CodeType:
    """The first `count` arguments are the op's own, and the others its results."""
    named = {f"value{index}": each for index, each in enumerate(native.arguments)}
    own = list(named.items())[:count]
    written = [f"*tensors_in([{name}])" if each.wrappers else name for name, each in own if each.mutated]
    on_gpu = [name for name, each in own if each.holds_tensors and not each.wrappers and not each.on_host]
    text = _TEXT.format(
        names=", ".join(named),
        marking=f"mark_written(({', '.join(written)},))" if written else "",
        is_on_it=f"{on_gpu[0]}.get_device() == index" if on_gpu else "False",
        returning="return " if native.results else "",
    )
    return compile(text, "<a device op's call>", "exec")


def _device_of(values: Sequence[Any], otherwise: int) -> int:
    devices = [tensor.device for tensor in results.tensors_in(values)]
    devices += [value for value in values if isinstance(value, torch.device)]
    return next((each.index for each in devices if each.type == "cuda" and each.index is not None), otherwise)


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

    def _on_its_device(self, name: str, loaded: dict[int, Kernels], *values: Any) -> Any:
        cuda = internals.cuda()
        assert self._hooks.launch
        with cuda.on_device(index := _device_of(values, cuda.current_device())):
            if index not in loaded:
                loaded[index] = Kernels(self.library.handle.on(index, cuda.current_stream), self._defines)
            return self._hooks.launch(name, loaded[index], *values)

    def _launching(self, signature: Signature, fills: bool) -> Kernel:
        loaded: dict[int, Kernels] = {}
        names: dict[str, Any] = {
            "launch": self._hooks.launch,
            "name": signature.name,
            "loaded": loaded,
            "on_its_device": partial(self._on_its_device, signature.name, loaded),
            "current_device": internals.cuda().current_device,
            "mark_written": internals.mark_written,
            "tensors_in": results.tensors_in,
        }
        exec(_compiled(signature.native(fills), len(signature.arguments)), names)
        return internals.hide_from_dynamo(names["run"])

    def function(self, signature: Signature) -> Function:
        fills = bool(signature.is_fillable and self._hooks.outputs)
        run = self._launching(signature, fills)
        if fills or not signature.new_results:
            return Function(run, fills, None)
        return Function(partial(_returned, signature, run), False, None)
