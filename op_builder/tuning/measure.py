"""Checking and timing variants on copies, so that the caller's tensors stay as they are."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from op_builder import options
from op_builder.binding.schema import Signature
from op_builder.live import internals, results
from op_builder.live.results import Function
from op_builder.spec import Hook

# Several times any L2. Writing it also keeps the GPU busy while the host queues the timed launch.
_FLUSH_BYTES = 256 * 2**20
DISAGREES = "it disagrees with the reference"
_ALIGNMENT = 512
_TOLERANCES = {
    **dict.fromkeys((torch.float64, torch.complex128), 1e-9),
    **dict.fromkeys((torch.float32, torch.complex64), 1e-4),
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
    # One step of the last digit.
    **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e4m3fnuz), 0.13),
    **dict.fromkeys((torch.float8_e5m2, torch.float8_e5m2fnuz), 0.26),
}


def median_ms(run: Callable[[], object], device: torch.device, reset: Callable[[], object] = lambda: None) -> float:
    """`reset` runs before each call, outside the timing. On a GPU the time is by events, from a flushed L2."""
    times = []
    if device.type == "cpu":
        for _ in range(options.bench_warmup + options.bench_repeat):
            reset()
            start = time.perf_counter()
            run()
            times.append((time.perf_counter() - start) * 1000)
    else:
        module = torch.get_device_module(device)
        flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)
        runs = options.bench_warmup + options.bench_repeat
        events = [(module.Event(enable_timing=True), module.Event(enable_timing=True)) for _ in range(runs)]
        with module.device(device):
            stream = module.current_stream()
            for before, after in events:
                reset()
                flush.zero_()
                before.record(stream)
                run()
                after.record(stream)
            module.synchronize()
        times = [before.elapsed_time(after) for before, after in events]
    return statistics.median(times[options.bench_warmup :])


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The bytes of its storage that it can touch."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return first * tensor.itemsize, (first + last + 1) * tensor.itemsize


class _Copies:
    """Copies of the written tensors' memory. Tensors that shared it share the copy, at the same alignment."""

    def __init__(self, everything: Sequence[torch.Tensor], written: Sequence[torch.Tensor]) -> None:
        self._pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._stand_ins: dict[int, torch.Tensor] = {}
        for tensor in (each for each in written if each.numel() and id(each) not in self._stand_ins):
            sharing = [each for each in everything if each.numel() and internals.is_alias_of(each, tensor)]
            start = min(_span(each)[0] for each in sharing) // _ALIGNMENT * _ALIGNMENT
            memory = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            original = memory[start : max(_span(each)[1] for each in sharing)]
            self._pairs.append((copy := original.clone(), original))
            for each in sharing:
                layout = each.storage_offset() - start // each.itemsize, each.shape, each.stride()
                self._stand_ins[id(each)] = each.new_empty(0).set_(copy.untyped_storage(), *layout)

    def of(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return list(map(self.of, value))
        return self._stand_ins.get(id(value), value) if isinstance(value, torch.Tensor) else value

    def restore(self) -> None:
        for copy, original in self._pairs:
            copy.copy_(original)


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype in _TOLERANCES:
        return tensor.to(torch.promote_types(tensor.dtype, torch.float32) if tensor.itemsize > 1 else torch.float32)
    return tensor.view(torch.uint8) if tensor.is_floating_point() else tensor


def _agrees(found: Any, expected: Any, tolerance: float | None, least_scale: float = 0) -> bool:
    """The tolerance is relative: to each value, and near zero to the mean size of the values, or `least_scale`."""
    if isinstance(expected, (list, tuple)):
        return len(found) == len(expected) and all(
            map(partial(_agrees, tolerance=tolerance, least_scale=least_scale), found, expected)
        )
    if isinstance(expected, float):
        allowed = _TOLERANCES[torch.float32] if tolerance is None else tolerance
        return math.isclose(found, expected, rel_tol=allowed, abs_tol=allowed * least_scale)
    if not isinstance(expected, torch.Tensor) or not isinstance(found, torch.Tensor):
        return type(found) is type(expected) and bool(found == expected)
    if found.shape != expected.shape:
        return False
    allowed = _TOLERANCES.get(found.dtype, 0) if tolerance is None else tolerance
    found, expected = _comparable(found), _comparable(expected.to(found.dtype))
    scale = 1.0
    if expected.numel() and (expected.is_floating_point() or expected.is_complex()):
        scale = max(least_scale, expected.abs().nan_to_num_(0, 0).mean().item())
    return torch.allclose(found, expected, rtol=allowed, atol=allowed * scale, equal_nan=True)


class Trial:
    """One call, on which each variant is checked and timed."""

    def __init__(
        self,
        signature: Signature,
        values: Sequence[Any],
        reference: Function,
        outputs: Hook,
        tolerance: float | None,
        device: torch.device,
    ) -> None:
        written = results.tensors_in(v for each, v in zip(signature.arguments, values, strict=True) if each.mutated)
        blanks: Sequence[torch.Tensor] = ()
        if reference.fills:
            blanks = results.allocated(signature, results.outputs_of(signature, outputs)(*values), values)
        self._arguments, self._results = _Copies(results.tensors_in(values), written), _Copies(blanks, blanks)
        self._values = [*self._arguments.of(values), *self._results.of(blanks)]
        self._written = [*self._arguments.of(written), *self._results.of(blanks)]
        self._given, self._device, self._tolerance = values, device, tolerance
        returned = self._run_once(reference)
        self._expected = returned, [tensor.clone() for tensor in self._written]

    def _run_once(self, function: Function) -> Any:
        # Results start as outputs() made them, or a variant that writes nothing would pass on the last one's work.
        self._arguments.restore()
        self._results.restore()
        return function.into(*self._values)

    def could_be_rounding(self, function: Function) -> bool:
        """Whether it agrees at the scale of the arguments. Where they cancel, a right result is all rounding error."""
        inputs = [_comparable(each) for each in results.tensors_in(self._given) if each.numel()]
        sizes = [each.abs().nan_to_num_(0, 0).max().item() for each in inputs if each.is_floating_point()]
        found = self._run_once(function), self._written
        return _agrees(found, self._expected, self._tolerance, max(sizes, default=0))

    def milliseconds(self, function: Function) -> float:
        """Raises RuntimeError if the function fails or disagrees with the reference."""
        if not _agrees((self._run_once(function), self._written), self._expected, self._tolerance):
            raise RuntimeError(DISAGREES)
        return median_ms(partial(function.into, *self._values), self._device, self._arguments.restore)
