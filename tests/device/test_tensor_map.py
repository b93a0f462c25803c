"""What reaches the driver for a tensor map, and what is refused before. The fake's map is the text of what it was told."""

import ctypes
import functools
import gc
import random
import weakref

import pytest
import torch

from op_builder import tensor_map
from op_builder.live.device import driver
from tests.device.support import kernels_of


def test_a_map_describes_the_tensors_own_elements(fake, monkeypatch):
    """The view that the driver is told of is built again, and compared. What is not refused here, it must accept."""
    draw, taken = random.Random(0), 0
    monkeypatch.setattr(driver, "device", functools.cache(driver.Device))  # so that earlier maps are remembered
    kinds = {"u1": torch.float8_e4m3fn, "u2": torch.int16, "i4": torch.int32, "i8": torch.int64, "u8": torch.complex64}
    kinds |= {"f2": torch.float16, "b2": torch.bfloat16, "f4": torch.float32, "f8": torch.float64, "u4": torch.uint32}
    for _ in range(600):
        kind, dtype = draw.choice(list(kinds.items()))
        x = torch.empty(
            [*(draw.choice([1, 2, 3]) for _ in range(draw.randrange(6))), draw.choice([1, 20, 48])], dtype=dtype
        )
        x = draw.choice([x, x, x.transpose(0, x.dim() // 2), x[..., 1:], x[..., :16], x[::2], x.expand(2, *x.shape)])
        box = [*(draw.choice([1, 2, 3] * 9 + [0, 257]) for _ in x.shape[1:]), draw.choice([4, 16, 32, 256])]
        swizzle, fill_nan = draw.choice([0, 0, 32, 64, 128]), draw.random() < 0.2
        try:
            told, *numbers = tensor_map(x, box, swizzle=swizzle, fill_nan=fill_nan).decode().split()
        except RuntimeError as error:
            assert "the driver refused" not in str(error)
            continue
        span, is_nan, address, *each = map(int, numbers)
        sizes, strides, boxed = (each[at::3][::-1] for at in range(3))
        assert (told, span, is_nan, address, sizes, boxed) == (
            kind,
            swizzle,
            fill_nan,
            x.data_ptr(),
            list(x.shape),
            box,
        )
        assert all(n == 1 or told == own * x.itemsize for n, told, own in zip(sizes, strides, x.stride(), strict=True))
        taken += 1
    assert 50 < taken < 400


def test_each_limit_is_named(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs a GPU with TMA")
    x = torch.zeros(64, 64, device=device)
    for tensor, box, more, message in [
        (x.view(2, 2, 2, 2, 2, -1), [1] * 6, {}, "6 dimensions, and TMA takes 1 to 5"),
        (x[:0], (8, 8), {}, r"shape is \(0, 64\), and TMA takes sizes from 1"),
        (x[:, 1:], (8, 8), {}, "does not start at a multiple of 16 bytes"),
        (x.T, (8, 8), {}, "last stride is 64, and TMA needs 1"),
        (x[:, :7].contiguous(), (8, 4), {}, "dimension 0 has a stride of 28 bytes, and TMA needs a multiple of 16"),
        (x, 8, {}, "for each of the tensor's 2 dimensions"),
        (x, (257, 8), {}, "from 1 to 256"),
        (x, (8, 6), {}, "has 24 bytes, and TMA needs a multiple of 16"),
        (x, (8, 64), {"swizzle": 128}, "has 256 bytes, and this swizzle allows 128"),
        (x, (8, 8), {"swizzle": 16}, "expected 0, 32, 64 or 128"),
        (x, (256, 256), {}, r"262144 bytes, and a block's shared memory holds \d+"),
        (x.int(), (8, 8), {"fill_nan": True}, "the tensor has int32"),
        (x.cdouble(), (8, 8), {}, "16 bytes, and TMA takes 8 at most"),
        (x.cfloat().conj(), (8, 8), {}, "conjugated"),
        (x.to("meta"), (8, 8), {}, "is on meta"),
        (None, 8, {}, "takes a tensor"),
    ]:
        with pytest.raises(RuntimeError, match=f"tensor_map: .*{message}"):
            tensor_map(tensor, box, **more)


def test_a_map_is_an_argument_and_keeps_its_tensor(fake):
    source = """#include <cuda.h>
__global__ void by_value(char, const __grid_constant__ CUtensorMap map) {}
__global__ void by_address(const CUtensorMap* map) {}"""
    fake.is_running, seen, x = False, [], torch.ones(8)
    kernels, made, alive = kernels_of(source, ["by_value", "by_address"], x), tensor_map(x, 4), weakref.ref(x)
    del x
    gc.collect()
    fake.on_launch = lambda parameters: seen.append(ctypes.string_at(parameters[1], 128))
    kernels.by_value(1, made, grid=1, block=1)
    assert seen == [made] and alive() is not None
    with pytest.raises(RuntimeError, match="passed by value. Declare it `const __grid_constant__ CUtensorMap`"):
        kernels.by_address(made, grid=1, block=1)
    fake.become(8)
    with pytest.raises(RuntimeError, match="TMA needs a GPU of 9.0 or newer, and this one is 8.0"):
        tensor_map(torch.ones(8), 4)


def test_no_launch_looks_at_a_tensors_values(fake):
    """On a GPU that would wait for the stream, and break a capture."""

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            asked.add(function.__name__)
            return function(*args, **kwargs or {})

    source = """#include <cuda.h>
__global__ void take(const __grid_constant__ CUtensorMap map, const float* x) {}"""
    fake.is_running, asked, x = False, set(), torch.ones(8)
    kernels = kernels_of(source, ["take"], x)
    with Reads():
        kernels.take(tensor_map(x, 4), x, grid=2, block=1, cluster=2)
    assert "data_ptr" in asked and not asked & {"__repr__", "__format__", "item", "tolist", "cpu", "__bool__"}


def test_blackwell_is_told_that_a_tensor_is_small(fake, monkeypatch):
    call = fake.library.cuTensorMapEncodeTiled

    def with_all_bits(words, *arguments):
        status, words[1] = call(words, *arguments), 2**64 - 1
        return status

    monkeypatch.setattr(fake.library, "cuTensorMapEncodeTiled", with_all_bits)
    for major, count, bit in [(9, 8, 1), (10, 2**15 - 1, 0), (10, 2**15, 1)]:
        fake.become(major)
        assert int.from_bytes(tensor_map(torch.ones(count), 4), "little") >> 85 & 1 == bit
