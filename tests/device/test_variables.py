"""`kernels.set` writes a variable as its C++ type says, or refuses."""

import ctypes
import struct

import pytest
import torch

from tests.device.support import code_of, device_op, kernels_of
from tests.support import unique_name

SOURCE = """
struct Pair { char first; double second; };
__constant__ float table[2][3];
static __device__ long count = 7;
namespace outer { namespace { __constant__ op_builder::half scale; } __device__ volatile int flag; }
__constant__ Pair pair;
__constant__ float2 point;
__device__ const int* pointer;
const __constant__ int fixed[2] = {1, 2};
constexpr int kPlain = 0;
__device__ int unused = 3;
class Closed { static constexpr int kHidden[2] = {}; public: __device__ static int at(int i) { return kHidden[i]; } };
#ifdef __CUDACC_RTC__
__global__ void closed(int* x) { *x = Closed::at(*x); }
#endif
__global__ void read(double* out) {
  const double all[] = {table[0][0], table[0][1], table[1][2], double(count), float(outer::scale), double(outer::flag),
                        pair.second, point.y, double(pointer ? *pointer : -1), double(fixed[threadIdx.x])};
  for (int at = 0; at < 10; ++at) out[at] = all[at];
}
"""


def read(kernels, device):
    kernels.read(out := torch.zeros(10, dtype=torch.float64, device=device), grid=1, block=1)
    return out.tolist()


def test_each_kind_of_value_arrives(device):
    kernels = kernels_of(SOURCE, ["read"], torch.ones(1, device=device))
    assert read(kernels, device) == [0, 0, 0, 7, 0, 0, 0, 0, -1, 1]
    kernels.set("table", [[1, 2, 3], (4, 5, 6.5)])
    kernels.set("count", -(2**40))
    kernels.set("outer::scale", 0.25)
    kernels.set("outer::flag", torch.tensor(9, dtype=torch.int32, device=device))
    kernels.set("pair", struct.pack("bd", 1, 0.125))
    kernels.set("unused", 1)
    kernels.set("point", (3, 4))
    kernels.set("pointer", torch.tensor([11], dtype=torch.int32, device=device))
    spoilers = [torch.zeros(1, dtype=torch.int32, device=device) for _ in range(9)]
    assert read(kernels, device) == [1, 2, 6.5, -(2**40), 0.25, 9, 0.125, 4, 11, 1] and spoilers
    for place in (device, "cpu"):
        kernels.set("table", torch.arange(6.0, device=place).view(3, 2).T)
        kernels.set("table", [8])
        kernels.set("table", [])
        assert read(kernels, device)[:3] == [8, 2, 5]


def test_ops_and_sets_of_macros_with_the_same_code_have_their_own(device):
    anywhere, name = torch.ones(1, device=device), unique_name()
    owners = [{"name": name}, {}, {"name": name, "defines": {"UNUSED": 1}}]
    loaded = [kernels_of(SOURCE, ["read"], anywhere, **each) for each in owners]
    for number, kernels in enumerate(loaded):
        kernels.set("count", number)
    assert [read(kernels, device)[3] for kernels in loaded] == [0, 1, 2]


def test_what_does_not_fit_is_refused_with_the_reason(device):
    kernels = kernels_of(SOURCE, ["read"], torch.ones(1, device=device))
    for name, value, message in [
        ("table", torch.ones(6, dtype=torch.int32, device=device), "a tensor of int32, and the kernel reads float32"),
        ("table", torch.ones(7, device=device), "has 28 bytes, and the variable has 24"),
        ("table", [1] * 7, "has 28 bytes, and the variable has 24"),
        ("table", [[1, 2], [3, 4]], "rows that do not fill"),
        ("table", 1, "is one number, and the variable has 6"),
        ("table", torch.ones(6, device="meta"), "is on meta"),
        ("count", 0.5, "expected an integer"),
        ("outer::flag", 2**31, "int32 cannot hold"),
        ("pair", bytes(9), "has 9 bytes"),
        ("pointer", torch.ones(1, device=device), "the kernel reads int32"),
        ("fixed", [3, 4], "no variable 'fixed', only .*count.* neither const"),
        ("kPlain", 1, "no variable 'kPlain'"),
        ("scale", 1, "only .*outer::scale"),
    ]:
        with pytest.raises(RuntimeError, match=f"kernels.set of 'op_.*{message}"):
            kernels.set(name, value)
    assert read(kernels, device) == [0, 0, 0, 7, 0, 0, 0, 0, -1, 1]


def test_a_graph_is_given_memory_that_lasts(fake):
    kernels, fake.stream = kernels_of(SOURCE, ["read"], torch.ones(1)), 0x7F00_0000_1234
    fake.set("is_capturing", 1)
    kernels.set("count", 1)
    first, stream = fake.last_copy()
    for value in range(2, 50):
        kernels.set("count", value)
    assert ctypes.c_int64.from_address(first).value == 1 and stream == fake.stream


def test_a_kernel_may_be_called_set_and_constants_cost_no_second_compile(fake, monkeypatch):
    source = "constexpr int kSize = 4, kZero = 0; __global__ void set(float* x) { *x = kSize; }"
    monkeypatch.setattr("op_builder.build.rtc.engine.describing", None)
    kernels_of(source, ["set"], x := torch.ones(1)).set(x, grid=1, block=1)
    assert x.item() == 4 and not code_of(device_op(source, ["set"])).variables
