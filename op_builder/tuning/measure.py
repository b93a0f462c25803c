"""Checking and timing variants on copies, so that the caller's tensors stay as they are."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from op_builder import options
from op_builder.binding.autograd import Kernel, tensors_in
from op_builder.binding.schema import Signature

# Several times any L2. Writing it also keeps the GPU busy while the host queues the timed launch.
_FLUSH_BYTES = 256 * 2**20
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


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


def _copy(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_copy(item) for item in value]
    return None if value is None else value.new_empty_strided(value.shape, value.stride()).copy_(value)


class Trial:
    """One call's arguments, followed by its results, as the binary takes them."""

    def __init__(self, signature: Signature, values: Sequence[Any], reference: Kernel, tolerance: float | None) -> None:
        written = [index for index, each in enumerate(signature.native().arguments) if each.mutated]
        count = len(signature.arguments)
        self._values = [_copy(value) if index in written else value for index, value in enumerate(values)]
        self._originals = tensors_in(values[index] for index in written if index < count)
        self._written = tensors_in(self._values[index] for index in written)
        self._blanks = tensors_in(values[count:])
        self._device, self._tolerance = tensors_in(values)[0].device, tolerance
        self._run_once(reference)
        self._expected = [tensor.clone() for tensor in self._written]

    def _restore(self) -> None:
        for copy, original in zip(self._written, self._originals, strict=False):
            copy.copy_(original)

    def _run_once(self, kernel: Kernel) -> None:
        # Results start as outputs() made them, or a variant that writes nothing would pass on the last one's work.
        for copy, original in zip(self._written, [*self._originals, *self._blanks], strict=True):
            copy.copy_(original)
        kernel(*self._values)

    def milliseconds(self, kernel: Kernel) -> float:
        """Raises RuntimeError if the kernel fails or disagrees with the reference."""
        self._run_once(kernel)
        for found, expected in zip(self._written, self._expected, strict=True):
            tolerance = _TOLERANCES.get(found.dtype, 0) if self._tolerance is None else self._tolerance
            if not torch.allclose(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True):
                raise RuntimeError(f"it disagrees with the reference by more than {tolerance:g}")
        return median_ms(lambda: kernel(*self._values), self._device, self._restore)
