"""The standard headers, CUB and CUTLASS under NVRTC. What nvcc makes of the same source is the reference."""

import re
import subprocess
from pathlib import Path

import pytest
import torch

from op_builder.accelerator import backend, nvrtc
from op_builder.build.rtc.program import _STAND_INS
from op_builder.describe import packages
from op_builder.plan import HEADERS
from tests.device.support import SORT, code_of, device_op, kernels_of, machine_code, require_cccl
from tests.support import require, require_toolchain

EVERY_HEADER = "".join(
    f"#include <{each.name}>\n" for each in sorted(Path(_STAND_INS).iterdir()) if each.name.islower() and each.is_file()
)
_UNARY = (
    "abs acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 fabs floor ilogb isfinite isinf "
    "isnan lgamma llrint llround log log10 log1p log2 logb lrint lround nearbyint rint round signbit sin sinh sqrt tan "
    "tanh tgamma trunc"
)
_TESTS = ("isfinite", "isinf", "isnan", "signbit")
_BINARY = "atan2 copysign fdim fmax fmin fmod hypot nextafter pow remainder"
# Of the float `f`, the double `d`, the int `i` and our bfloat16 `h`. These must give nvcc's very instructions.
COMPUTED = [
    *(f"std::{name}({x})" for name in _UNARY.split() for x in "fdi" if x != "i" or name not in _TESTS),
    *(f"std::{name}({xy})" for name in _BINARY.split() for xy in ("f, g", "d, f", "f, i")),
    *(
        "sqrt(i)",
        "pow(i, 2)",
        "std::pow(f, 2)",
        "std::pow(h, g)",
        "std::isnan(h)",
        "std::pow(d, i)",
        "std::sqrt(h)",
        "std::exp(h)",
        "std::abs(h)",
    ),
    *("std::fma(f, g, f)", "std::fma(f, d, i)", "std::ldexp(f, i)", "std::ldexp(i, i)", "std::scalbn(d, i)"),
    *("std::max(f, g)", "std::min(f, g)", "std::max({f, g, 1.f})", "std::clamp(12, 2, 9)", "std::abs(long(i))"),
    *("std::get<1>(std::make_tuple(i, f))", "std::make_pair(i, f).second", "std::array<float, 2>{f, g}.back()"),
    "std::complex<double>(d, i).imag()",
]
_LIMITS = "min() max() lowest() epsilon() infinity() denorm_min() digits is_signed"
_MACROS = (
    "CHAR_BIT CHAR_MIN CHAR_MAX SHRT_MIN INT_MIN UINT_MAX LONG_MIN ULONG_MAX LLONG_MAX INT8_MIN UINT16_MAX INT64_MIN "
    "UINT64_MAX SIZE_MAX INT64_C(5) FLT_MAX FLT_MIN FLT_EPSILON FLT_DIG FLT_MANT_DIG FLT_RADIX FLT_TRUE_MIN DBL_MAX "
    "DBL_MIN DBL_EPSILON DBL_MAX_EXP DBL_MIN_10_EXP INFINITY HUGE_VAL HUGE_VALF M_E M_LOG2E M_LOG10E M_LN2 M_LN10 M_PI "
    "M_PI_2 M_PI_4 M_1_PI M_2_PI M_2_SQRTPI M_SQRT2 M_SQRT1_2"
)
_TYPES = "float double int8_t int64_t uint32_t op_builder::half op_builder::bfloat16"
COMPUTED += [
    *(f"std::numeric_limits<{cpp}>::{member}" for cpp in _TYPES.split() for member in _LIMITS.split()),
    *_MACROS.split(),
    *("offsetof(Pair, second)", "std::is_signed_v<char>", "std::is_floating_point_v<op_builder::half>"),
    *("sizeof(std::common_type_t<int, float>)", "std::tuple_size<std::pair<int, int>>::value", "std::gcd(12, 18)"),
]


def by_nvcc(source, folder):
    (folder / "same.cu").write_text(f"#include <op_builder/half.h>\n{source}")
    flags = ["-std=c++17", "-arch=sm_90", "--expt-relaxed-constexpr", "-ptx", f"-I{HEADERS}"]
    subprocess.run([*backend("cuda").locate().command, *flags, "same.cu"], cwd=folder, check=True)
    return (folder / "same.ptx").read_text()


def bodies(ptx):
    """By kernel, without the numbers that count through the whole file."""
    found = re.findall(r"\.entry (\w+)\((.*?)\n}\n", ptx, re.DOTALL)
    return {name: re.sub(r"BB\d+_|callseq \d+.*|depot\d+", "", body).split() for name, body in found}


@pytest.mark.slow
def test_the_standard_library_gives_nvccs_types_and_instructions(tmp_path):
    require_cccl()
    require_toolchain("cuda")
    if nvrtc.require().version not in subprocess.getoutput(f"{backend('cuda').locate().command[0]} --version"):
        pytest.skip("needs nvcc and NVRTC of one version")
    source = EVERY_HEADER + "struct Pair { char first; double second; };\n"
    for at, text in enumerate(COMPUTED):
        source += f"""extern "C" __global__ void k{at}(void* out, float f, float g, double d, int i, op_builder::bfloat16 h) {{
  auto value = {text}; *static_cast<decltype(value)*>(out) = value; }}\n"""
    ours = bodies(code_of(device_op(source, ["k0"], default_targets="9.0+PTX")).ptx.decode())
    theirs = bodies(by_nvcc(source, tmp_path))
    assert [text for at, text in enumerate(COMPUTED) if ours[f"k{at}"] != theirs[f"k{at}"]] == []


def test_the_headers_go_together_and_with_using_namespace_std(capsys):
    require_cccl()
    source = f"""{EVERY_HEADER}
using namespace std;
__global__ void k(complex<float>* z, float* x, int n) {{
  auto [low, high] = minmax(x[0], x[1]);
  array<int, 3> few{{3, n, 1}};
  sort_heap(few.begin(), few.end());
  auto [first, second] = tuple{{move(n), optional<float>(2)}};
  swap(x[2], x[3]);
  *z = sqrt(*z) * std::exp(*z) + pow(*z, 2.f) + std::abs(*z) + polar(1.f, low);
  *x = sqrt(high) + pow(n, 2) + abs(first) + max(n, 1) + max(low, high) + *second + accumulate(few.begin(), few.end(), 0);
  assert(is_same_v<int, int> && isnan(*x) && !isinf(n) && !std::signbit(n));
}}"""
    assert code_of(device_op(source, ["k"])).kernels["k"].parameters[0].dtype == "complex64"


def test_the_c_library_needs_no_package(monkeypatch):
    found = nvrtc.require()
    monkeypatch.setattr(nvrtc, "locate", lambda: found._replace(headers={}))
    source = "".join(
        f"#include <c{name}>\n#include <{name}.h>\n"
        for name in ("assert", "float", "limits", "math", "stddef", "stdint", "stdio", "stdlib", "string")
    )
    assert machine_code(device_op(source + "__global__ void k(float* x) { *x = std::sqrt(*x) + std::exp(2); }", ["k"]))


def test_ndebug_turns_assert_off():
    def code(statement, **defines):
        return machine_code(device_op(f"__global__ void k(int* x) {{ {statement}; }}", ["k"], defines=defines))

    assert code("assert(*x)") != code("assert(*x)", NDEBUG=None) == code("")


@pytest.mark.parametrize("start", ["", "#include <cuda_runtime.h>\n"])
def test_a_kernel_can_wait_for_the_one_before_it(start):
    source = (
        start + "__global__ void k() { cudaTriggerProgrammaticLaunchCompletion(), cudaGridDependencySynchronize(); }"
    )
    ptx = code_of(device_op(source, ["k"], default_targets="9.0+PTX")).ptx
    assert re.findall(rb"griddepcontrol\.(\w+)", ptx) == [b"launch_dependents", b"wait"]


def test_a_host_function_in_a_shared_header_is_no_obstacle(device):
    source = """inline int blocks_for(int count) { return (count + 255) / 256; }
int declared_only(const char*);
__host__ int on_host() { return declared_only("") + blocks_for(3); }
struct Shape { int size; Shape(int given) : size(given) {} __host__ __device__ int twice() const { return 2 * size; } };
constexpr int square(int x) { return x * x; }
__global__ void k(int* x) { *x = square(*x); }"""
    source = (
        source
        if device == "cuda"
        else f"#ifndef __CUDACC_RTC__\n#define __host__\nint declared_only(const char*) {{ return 0; }}\n#endif\n{source}"
    )
    kernels_of(source, ["k"], x := torch.tensor([3], dtype=torch.int32, device=device)).k(x, grid=1, block=1)
    assert x.item() == 9


@pytest.mark.parametrize("header", ["cuda_runtime.h", "cuda_device_runtime_api.h"])
def test_a_function_that_launches_the_kernel_changes_nothing(header):
    kernel = f"#include <{header}>\ntemplate <class E> __global__ void fill(E* x) {{ *x = 1; }}\n"
    launcher = """extern "C" void run(float* x, cudaStream_t stream) {
  fill<<<1, dim3(2, 2), 0, stream>>>(x);
  if (cudaError_t error = cudaGetLastError(); error != cudaSuccess) printf("%s", cudaGetErrorString(error));
  cudaDeviceSynchronize();
}"""
    alone, beside = (machine_code(device_op(text, {"fill": "fill<float>"})) for text in (kernel, kernel + launcher))
    assert alone and alone == beside


def test_cub_sorts_our_16_bit_types_as_it_does_the_vendors():
    """T and BLOCK_THREADS are also names within CUB."""
    require_cccl()

    def code(cpp):
        return machine_code(device_op(SORT, ["sort"], defines={"T": cpp, "BLOCK_THREADS": 64}))

    assert code("op_builder::bfloat16") == code("op_builder::half") == code("__half") != code("short")


@pytest.mark.slow
def test_cute_takes_our_types_and_cutlasss_have_dtypes():
    require_cccl()
    require(packages.find("nvidia-cutlass").include_dirs, "nvidia-cutlass")
    source = """#include <algorithm>
#include <tuple>
#include <cute/tensor.hpp>
#include <cutlass/numeric_conversion.h>
#include <cutlass/gemm/warp/default_mma_tensor_op.h>
__global__ void k(const op_builder::bfloat16* x, op_builder::bfloat16* y, cutlass::half_t* a, cutlass::bfloat16_t b, cutlass::float_e4m3_t*) {
  using namespace cute;
  auto [rows, columns] = make_shape(_4{}, int(b));
  const auto [first, second] = cute::array<int, 2>{rows, columns};
  const auto& [height, width] = make_shape(_4{}, first);
  static_assert(std::is_same_v<decltype(second), const int> && std::is_same_v<decltype(width), const int>);
  y += height * second + width;
  static_assert(is_same_v<decltype(get<1>(seq<4, 5>{})), cute::integral_constant<int, 5>>);
  copy(make_tensor(make_gmem_ptr(x), Shape<_4, _8>{}), make_tensor(make_gmem_ptr(y), Shape<_4, _8>{}));
  *a = cutlass::NumericConverter<cutlass::half_t, float>{}(std::max(float(b), 1.f));
}"""
    (kernel,) = code_of(device_op(source, ["k"], pip_packages=["nvidia-cutlass"])).kernels.values()
    assert [each.dtype for each in kernel.parameters[2:]] == ["float16", "bfloat16", "float8_e4m3fn"]


@pytest.mark.parametrize("cpp", ["op_builder::half", "op_builder::bfloat16"])
def test_hadd_adds_our_types_and_still_averages_integers(cpp):
    def code(first, second, third):
        body = f"x[0] = {first}; x[2] = {second}; x[4] = {third}; n[0] = __hadd(n[0], n[1]);"
        source = f"#include <cuda_fp16.h>\n__global__ void k({cpp}* x, __half h, unsigned* n) {{ {body} }}"
        return machine_code(device_op(source, ["k"]))

    added = code("__hadd(x[0], x[1])", "__hadd(x[2] * x[3], x[1])", "__hadd(h, x[4])")
    assert added == code("x[0] + x[1]", "x[2] * x[3] + x[1]", "float(h) + x[4]")
