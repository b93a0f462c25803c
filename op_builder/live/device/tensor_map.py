"""Descriptors for the Tensor Memory Accelerator. The driver does not say why it refuses one, so this does."""

from __future__ import annotations

import ctypes
import math
import numbers
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from op_builder.accelerator import backend
from op_builder.live.device import driver
from op_builder.live.device.arguments import TensorMap
from op_builder.live.device.driver import DeviceAttribute

# In the order of CUtensorMapDataType and of CUtensorMapSwizzle.
_DTYPES = ("uint8", "uint16", "uint32", "int32", "uint64", "int64", "float16", "float32", "float64", "bfloat16")
_SWIZZLES = (0, 32, 64, 128)
_SIZE, _ALIGNMENT, _LINES_OF_128_BYTES = 128, 128, 2


class _View(NamedTuple):
    """All that a map tells of a tensor."""

    address: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    steps: tuple[int, ...]


def _refusal(problem: str) -> RuntimeError:
    return RuntimeError(f"tensor_map: {problem}.")


def _strides(view: _View) -> list[int]:
    """In bytes, of all dimensions but the last. That of a dimension of one element is never used."""
    shape, steps, item = view.shape, view.steps, view.dtype.itemsize
    if not 1 <= len(shape) <= 5:
        raise _refusal(f"the tensor has {len(shape)} dimensions, and TMA takes 1 to 5. Reshape it")
    if min(shape) < 1 or max(shape) > 2**32:
        raise _refusal(f"the tensor's shape is {shape}, and TMA takes sizes from 1 to 2**32")
    if view.address % 16:
        raise _refusal("the tensor does not start at a multiple of 16 bytes, as TMA needs. Clone it")
    if shape[-1] > 1 and steps[-1] != 1:
        raise _refusal(f"the tensor's last stride is {steps[-1]}, and TMA needs 1. Transpose it, or make it contiguous")
    strides = [-(-shape[-1] * item // 16) * 16]
    for at in reversed(range(len(shape) - 1)):
        strides.insert(0, steps[at] * item if shape[at] > 1 else strides[0])
        if strides[0] % 16 or strides[0] >= 2**40:
            raise _refusal(
                f"dimension {at} has a stride of {strides[0]} bytes, and TMA needs a multiple of 16 below 2**40. Pad it"
            )
    return strides[:-1]


def _sizes(given: object, rank: int) -> tuple[int, ...]:
    listed = given if isinstance(given, (tuple, list)) else (given,)
    if len(listed) != rank or not all(isinstance(n, (int, numbers.Integral)) and 1 <= int(n) <= 256 for n in listed):
        raise _refusal(f"box is {given!r}; expected a size from 1 to 256 for each of the tensor's {rank} dimensions")
    return tuple(map(int, listed))


def _check_box(box: tuple[int, ...], item: int, swizzle: int, most_bytes: int) -> None:
    row, whole = box[-1] * item, math.prod(box) * item
    if row % 16:
        raise _refusal(f"a row of the box has {row} bytes, and TMA needs a multiple of 16")
    if swizzle and row > swizzle:
        raise _refusal(f"a row of the box has {row} bytes, and this swizzle allows {swizzle}")
    if whole > most_bytes:
        raise _refusal(f"the box has {whole} bytes, and a block's shared memory holds {most_bytes}")


def _data_type(given: torch.dtype, fill_nan: bool) -> int:
    """One that TMA does not know is moved as unsigned integers."""
    name, item = str(given).removeprefix("torch."), given.itemsize
    if item > 8:
        raise _refusal(f"an element has {item} bytes, and TMA takes 8 at most. Use torch.view_as_real")
    dtype = name if name in _DTYPES else f"uint{8 * item}"
    if fill_nan and "float" not in dtype:
        raise _refusal(f"fill_nan needs a float of 16 bits or more, and the tensor has {name}")
    return _DTYPES.index(dtype)


# A model makes the same few maps at each step, and making one takes several times as long as a launch.
@lru_cache(1024)
def _encoded(device: driver.Device, view: _View, box: tuple[int, ...], swizzle: int, fill_nan: bool) -> bytes:
    if (major := device.limits[DeviceAttribute.MAJOR]) < 9:
        raise _refusal(f"TMA needs a GPU of 9.0 or newer, and this one is {device.target}")
    data_type, strides, rank, item = _data_type(view.dtype, fill_nan), _strides(view), len(box), view.dtype.itemsize
    _check_box(box, item, swizzle, device.limits[DeviceAttribute.MOST_SHARED])

    room = ctypes.create_string_buffer(_SIZE + _ALIGNMENT)
    words = (ctypes.c_uint64 * (_SIZE // 8)).from_buffer(room, -ctypes.addressof(room) % _ALIGNMENT)
    wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
    try:
        with device.current():
            driver.call(
                "cuTensorMapEncodeTiled",
                *(words, data_type, rank, driver.Handle(view.address)),
                *(wide(*view.shape[::-1]), wide(*strides[::-1]), narrow(*box[::-1]), narrow(*[1] * rank)),
                *(0, _SWIZZLES.index(swizzle), _LINES_OF_128_BYTES, int(fill_nan)),
            )
    except driver.DriverError as error:
        raise _refusal(f"the driver refused it: {error}") from None
    # Drivers up to CUDA 13.1 may set bit 85 for a tensor under 128 KB, and Blackwell then reads past its end.
    extent = item + sum((size - 1) * step for size, step in zip(view.shape, (*strides, item), strict=True))
    if major >= 10 and extent < 2**17 and driver.version() <= (13, 1):
        words[1] &= ~(1 << 21)
    return bytes(words)


def tensor_map(
    tensor: torch.Tensor, box: int | Sequence[int], *, swizzle: int = 0, fill_nan: bool = False
) -> TensorMap:
    """Describe a tensor to TMA, as the argument for a device op's `const __grid_constant__ CUtensorMap`.

    `box` is the shape that one copy moves, in torch's order; the kernel gives coordinates in the reverse order.
    `swizzle` is the span in bytes of the pattern in shared memory: 0, 32, 64 or 128. What lies outside the tensor is
    read as zero, or as NaN with `fill_nan`.

    >>> kernels.copy(op_builder.tensor_map(x, (64, 32), swizzle=128), out, grid=1, block=128)
    """
    if not isinstance(tensor, torch.Tensor):
        raise _refusal(f"it takes a tensor, and was given {tensor!r:.60}")
    if tensor.device.type not in backend("cuda").device_types:
        raise _refusal(f"the tensor is on {tensor.device}. Move it to the GPU")
    if tensor.is_conj() or tensor.is_neg():
        raise _refusal("the tensor is lazily negated or conjugated. Clone it")
    if swizzle not in _SWIZZLES:
        raise _refusal(f"swizzle is {swizzle!r}; expected 0, 32, 64 or 128")
    view = _View(tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride())
    device = driver.device(tensor.get_device())
    made = TensorMap(_encoded(device, view, _sizes(box, tensor.dim()), swizzle, bool(fill_nan)))
    made.tensor = tensor
    return made
