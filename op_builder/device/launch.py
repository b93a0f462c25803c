"""Launching one kernel on one GPU, with every check, and an error that names the cause."""

from __future__ import annotations

import ctypes
import itertools
import math
import numbers
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

from op_builder.device import arguments, driver
from op_builder.device.archive import Kernel
from op_builder.device.driver import DeviceAttribute, FunctionAttribute

Shape = tuple[int, int, int]
# CUlaunchConfig: the grid, the block, shared memory and the stream, and then its attributes and their count.
CONFIG, _ATTRIBUTES = "=7I4xQ", "QI4x"
PARAMETERS_START = struct.calcsize(CONFIG + _ATTRIBUTES)
# CUlaunchAttribute, with the id and the value of a cluster's shape.
_CLUSTER, _CLUSTER_ID = struct.Struct("=I4x3I52x"), 4
_PORTABLE_CLUSTER = 8
_BLOCK_LIMITS = DeviceAttribute.BLOCK_X, DeviceAttribute.BLOCK_Y, DeviceAttribute.BLOCK_Z
_GRID_LIMITS = DeviceAttribute.GRID_X, DeviceAttribute.GRID_Y, DeviceAttribute.GRID_Z
_INVALID_CLUSTER_SIZE = 912


class Launcher:
    def __init__(
        self, title: str, kernel: Kernel, function: driver.Handle, device: driver.Device, stream: Callable[[int], int]
    ) -> None:
        """`stream` gives the current stream of a device's index."""
        self.title, self.parameters = title, kernel.parameters
        self.function, self.device, self.stream = function, device, stream
        self._lock = threading.Lock()
        # The dynamic shared memory that a launch may ask for as things stand.
        with device.current():
            self.shared_allowed = driver.attribute(function, FunctionAttribute.DYNAMIC_SHARED)
            self._most_threads = driver.attribute(function, FunctionAttribute.MOST_THREADS)

    def new_buffer(self) -> tuple[ctypes.Array[ctypes.c_char], ctypes.Array[ctypes.c_void_p]]:
        """Room for a launch's configuration and then its parameters, and the address of each of those."""
        *starts, end = itertools.accumulate((each.size for each in self.parameters), initial=PARAMETERS_START)
        buffer = ctypes.create_string_buffer(end)
        return buffer, (ctypes.c_void_p * len(starts))(*(ctypes.addressof(buffer) + start for start in starts))

    def _error(self, problem: str) -> RuntimeError:
        return RuntimeError(f"{self.title}: {problem}.")

    def _packed(self, values: Sequence[Any]) -> bytes:
        if len(values) != len(self.parameters):
            listed = ", ".join(map(arguments.spelling, self.parameters))
            raise self._error(f"it takes {len(self.parameters)} arguments ({listed}), and was given {len(values)}")
        parts = []
        for number, (parameter, value) in enumerate(zip(self.parameters, values, strict=True), 1):
            try:
                parts.append(arguments.packed(parameter, value, self.device.index))
            except arguments.Misfit as misfit:
                raise self._error(f"argument {number} ({arguments.spelling(parameter)}) {misfit}") from None
        return b"".join(parts)

    def _shape(self, what: str, given: Any, least: int) -> Shape:
        sizes = given if isinstance(given, (tuple, list)) else (given,)
        if not 1 <= len(sizes) <= 3 or not all(isinstance(n, numbers.Integral) and int(n) >= least for n in sizes):
            raise self._error(f"{what} is {given!r}; expected an integer from {least}, or a tuple of up to three")
        x, y, z = (*map(int, sizes), 1, 1)[:3]
        return x, y, z

    def _check_limits(self, what: str, shape: Shape, limits: Sequence[DeviceAttribute], fix: str) -> None:
        most = tuple(self.device.limits[each] for each in limits)
        if any(size > limit for size, limit in zip(shape, most, strict=True)):
            raise self._error(f"{what} is {shape}, and this GPU allows {most} at most. {fix}")

    def _check_block(self, block: Shape) -> None:
        threads, on_device = math.prod(block), self.device.limits[DeviceAttribute.MOST_THREADS]
        if threads > on_device:
            raise self._error(
                f"a block has {threads} threads, and this GPU allows {on_device}. Use more, smaller blocks"
            )
        if threads > self._most_threads:
            registers = driver.attribute(self.function, FunctionAttribute.REGISTERS)
            raise self._error(
                f"a block has {threads} threads, and this kernel allows {self._most_threads}, by its __launch_bounds__ "
                f"or its {registers} registers a thread. Use smaller blocks, or give it __launch_bounds__({threads})"
            )
        self._check_limits("block", block, _BLOCK_LIMITS, "Put the long side first")

    def _allow_shared(self, shared: Any) -> None:
        """More than 48 KB must be asked for in advance."""
        if not isinstance(shared, numbers.Integral) or int(shared) < 0:
            raise self._error(f"shared is {shared!r}; expected a number of bytes")
        if int(shared) <= self.shared_allowed:
            return
        static = driver.attribute(self.function, FunctionAttribute.STATIC_SHARED)
        if static + int(shared) > (most := self.device.limits[DeviceAttribute.MOST_SHARED]):
            raise self._error(
                f"it asks for {shared} bytes of shared memory besides its {static} static ones, and this GPU gives a "
                f"block {most} in all. Use smaller tiles"
            )
        with self._lock:
            most = max(int(shared), self.shared_allowed)
            driver.call("cuFuncSetAttribute", self.function, FunctionAttribute.DYNAMIC_SHARED, most)
            self.shared_allowed = most

    def _cluster_attribute(self, cluster: Shape, grid: Shape) -> ctypes.Array[ctypes.c_char]:
        if self.device.limits[DeviceAttribute.MAJOR] < 9:
            raise self._error(f"clusters need a GPU of 9.0 or newer, and this one is {self.device.target}")
        if any(blocks % size for blocks, size in zip(grid, cluster, strict=True)):
            raise self._error(f"the grid {grid} is not a multiple of the cluster {cluster}. Round it up")
        if math.prod(cluster) > _PORTABLE_CLUSTER:
            driver.call("cuFuncSetAttribute", self.function, FunctionAttribute.LARGE_CLUSTERS, 1)
        return ctypes.create_string_buffer(_CLUSTER.pack(_CLUSTER_ID, *cluster))

    def launch(self, values: Sequence[Any], grid: Any, block: Any, shared: Any, cluster: Any) -> None:
        parameters, grid = self._packed(values), self._shape("grid", grid, 0)
        if not all(grid):
            return
        block = self._shape("block", block, 1)
        self._check_limits("grid", grid, _GRID_LIMITS, "Put the long side first, or have each block loop")
        try:
            with self.device.current():
                self._check_block(block)
                self._allow_shared(shared)
                attributes = 0, 0
                if cluster is not None:
                    attribute = self._cluster_attribute(self._shape("cluster", cluster, 1), grid)
                    attributes = ctypes.addressof(attribute), 1
                buffer, addresses = self.new_buffer()
                config = *grid, *block, shared, self.stream(self.device.index), *attributes
                buffer.raw = struct.pack(CONFIG + _ATTRIBUTES, *config) + parameters
                driver.call("cuLaunchKernelEx", buffer, self.function, addresses, None)
        except driver.DriverError as error:
            fix = ""
            if error.status == _INVALID_CLUSTER_SIZE:
                fix = f". Use clusters of up to {_PORTABLE_CLUSTER} blocks, as in its __cluster_dims__ if it has those"
            raise self._error(f"the launch failed: {error}{fix}") from None
