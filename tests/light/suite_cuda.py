"""Small CUDA extensions: a kernel in a string, as models write them, and a .cpp beside a .cu, as tutorials do."""

import torch

from tests.light.extension import call, extension, leaf, rand

SUITE = []


def gpu(*shape, dtype=torch.float32):
    return rand(*shape, dtype=dtype, device="cuda")


@extension(
    SUITE,
    functions=("add_cuda",),
    cpp="torch::Tensor add_cuda(torch::Tensor a, torch::Tensor b);",
    cuda=r"""
#include <torch/extension.h>
#include <cuda_runtime.h>
__global__ void add_kernel(const float* a, const float* b, float* out, int size) {
  int idx = blockIdx.x * blockDim.x + threadIdx.x;
  if (idx < size) out[idx] = a[idx] + b[idx];
}
torch::Tensor add_cuda(torch::Tensor a, torch::Tensor b) {
  auto size = a.numel();
  auto out = torch::zeros_like(a);
  add_kernel<<<(size + 255) / 256, 256>>>(a.data_ptr<float>(), b.data_ptr<float>(), out.data_ptr<float>(), size);
  return out;
}""",
)
def inline_add():
    return [call("add_cuda", gpu(1000), gpu(1000)), call("add_cuda", gpu(4, dtype=torch.float16), gpu(4))]


@extension(
    SUITE,
    functions=("gray",),
    cpp="torch::Tensor gray(torch::Tensor image);",
    cuda=r"""
#include <c10/cuda/CUDAException.h>
#define CHECK_INPUT(x) TORCH_CHECK(x.device().is_cuda(), #x " must be a CUDA tensor"); TORCH_CHECK(x.is_contiguous(), #x " must be contiguous")
inline unsigned cdiv(unsigned a, unsigned b) { return (a + b - 1) / b; }
__global__ void gray_kernel(unsigned char* x, unsigned char* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = 0.3f * x[i] + 0.6f * x[i + n] + 0.1f * x[i + 2 * n];
}
torch::Tensor gray(torch::Tensor image) {
  CHECK_INPUT(image);
  int h = image.size(1), w = image.size(2);
  auto out = torch::empty({h, w}, image.options());
  gray_kernel<<<cdiv(w * h, 256), 256>>>(image.data_ptr<unsigned char>(), out.data_ptr<unsigned char>(), w * h);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return out;
}""",
)
def checked_launch():
    image = gpu(3, 9, 7).abs().byte()
    return [call("gray", x) for x in (image, image.cpu(), image.transpose(1, 2), image[0], image[:, :0].clone())]


@extension(
    SUITE,
    cpp=r"""#include <torch/extension.h>
#include <vector>
std::vector<torch::Tensor> gate_cuda(torch::Tensor x, torch::Tensor w);
std::vector<torch::Tensor> gate(torch::Tensor x, torch::Tensor w) {
  AT_ASSERTM(x.type().is_cuda(), "x must be a CUDA tensor");
  return gate_cuda(x, w);
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("forward", &gate, "Gate (CUDA)"); }""",
    cuda=r"""#include <torch/extension.h>
#include <cuda.h>
#include <cuda_runtime.h>
template <typename scalar_t>
__global__ void gate_kernel(const torch::PackedTensorAccessor32<scalar_t, 2, torch::RestrictPtrTraits> z,
                            torch::PackedTensorAccessor64<scalar_t, 2> out) {
  if (threadIdx.x < z.size(1)) out[blockIdx.x][threadIdx.x] = 1.0 / (1.0 + exp(-z[blockIdx.x][threadIdx.x]));
}
std::vector<torch::Tensor> gate_cuda(torch::Tensor x, torch::Tensor w) {
  auto z = torch::matmul(x, w).transpose(0, -1);
  auto out = torch::zeros_like(z);
  AT_DISPATCH_FLOATING_TYPES(z.scalar_type(), "gate", ([&] {
    gate_kernel<scalar_t><<<z.size(0), 32>>>(z.packed_accessor32<scalar_t, 2, torch::RestrictPtrTraits>(), out.packed_accessor64<scalar_t, 2>());
  }));
  return {out, z};
}""",
)
def packed_accessors():
    calls = [
        call("forward", leaf(3, 4, dtype=dtype, device="cuda"), gpu(4, 5, dtype=dtype))
        for dtype in (torch.float32, torch.float64, torch.float16)
    ]
    return [*calls, call("forward", gpu(4), gpu(4, 2)), call("forward", rand(3, 4), rand(4, 5))]


@extension(
    SUITE,
    cuda=r"""#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
template <class T> __global__ void silu_kernel(T* out, const T* in, int64_t n) {
  for (int64_t i = threadIdx.x; i < n; i += blockDim.x) out[i] = in[i] / (T)(1.0f + expf(-(float)in[i]));
}
void silu(torch::Tensor& out, const torch::Tensor& in) {
  const at::cuda::OptionalCUDAGuard guard(device_of(in));
  const cudaStream_t stream = at::cuda::getCurrentCUDAStream();
  AT_DISPATCH_FLOATING_TYPES_AND2(at::ScalarType::Half, at::ScalarType::BFloat16, in.scalar_type(), "silu", [&] {
    silu_kernel<<<1, 64, 0, stream>>>(out.data_ptr<scalar_t>(), in.data_ptr<scalar_t>(), in.numel());
  });
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("silu", &silu, py::arg("out"), py::arg("input")); }""",
)
def one_file_with_halves():
    dtypes = torch.float32, torch.float16, torch.bfloat16, torch.int32
    return [
        *(call("silu", gpu(99, dtype=each), input=gpu(99, dtype=each)) for each in dtypes),
        call("silu", rand(1), rand(1)),
    ]


@extension(
    SUITE,
    cuda=r"""#include <torch/extension.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/cuda/CUDAGuard.h>
std::vector<int64_t> streams(torch::Tensor x) {
  c10::cuda::CUDAGuard device(x.device());
  const auto outer = c10::cuda::getCurrentCUDAStream(x.get_device()), side = c10::cuda::getStreamFromPool();
  bool switched;
  {
    c10::cuda::CUDAStreamGuard guard(side);
    switched = c10::cuda::getCurrentCUDAStream() == side;
  }
  outer.synchronize();
  return {(int64_t)outer.stream(), outer.id(), switched, c10::cuda::getCurrentCUDAStream() == outer, outer == c10::cuda::getDefaultCUDAStream(), device.current_device().index()};
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("streams", &streams);
  m.def("on", [](int index) { c10::cuda::CUDAGuard guard(index); return (int)c10::cuda::current_device(); });
}""",
)
def streams_and_guards():
    return [call("streams", gpu(1)), call("streams", rand(1)), call("on", 0), call("on", -1), call("on", 99)]


@extension(
    SUITE,
    functions=("product",),
    cpp="torch::Tensor product(torch::Tensor a, torch::Tensor b);",
    cuda=r"""
constexpr int TILE = 8;
__global__ void tiled(const float* a, const float* b, float* c, int M, int N, int K) {
  __shared__ float as[TILE][TILE], bs[TILE][TILE];
  int row = blockIdx.y * TILE + threadIdx.y, col = blockIdx.x * TILE + threadIdx.x;
  float sum = 0;
  for (int t = 0; t < K; t += TILE) {
    as[threadIdx.y][threadIdx.x] = row < M && t + threadIdx.x < K ? a[row * K + t + threadIdx.x] : 0;
    bs[threadIdx.y][threadIdx.x] = col < N && t + threadIdx.y < K ? b[(t + threadIdx.y) * N + col] : 0;
    __syncthreads();
    for (int k = 0; k < TILE; ++k) sum += as[threadIdx.y][k] * bs[k][threadIdx.x];
    __syncthreads();
  }
  if (row < M && col < N) c[row * N + col] = sum;
}
torch::Tensor product(torch::Tensor a, torch::Tensor b) {
  TORCH_CHECK(a.is_cuda() && b.is_cuda() && a.dtype() == torch::kFloat32, "expected CUDA floats, not ", a.dtype());
  TORCH_CHECK(a.size(1) == b.size(0), "cannot multiply ", a.sizes(), " by ", b.sizes());
  auto c = torch::empty({a.size(0), b.size(1)}, torch::TensorOptions().dtype(torch::kFloat32).device(torch::kCUDA));
  dim3 grid((c.size(1) + TILE - 1) / TILE, (c.size(0) + TILE - 1) / TILE);
  tiled<<<grid, dim3(TILE, TILE)>>>(a.contiguous().data_ptr<float>(), b.data_ptr<float>(), c.data_ptr<float>(), c.size(0), c.size(1), a.size(1));
  return c;
}""",
)
def tiled_matmul():
    return [
        call("product", gpu(9, 20), gpu(20, 11)),
        call("product", gpu(2, 3), gpu(2, 3)),
        call("product", gpu(2, 2).double(), gpu(2, 2)),
    ]


@extension(
    SUITE,
    functions=("gemm",),
    cpp="at::Tensor gemm(const at::Tensor& a, const at::Tensor& b, int64_t pitch);",
    cuda=r"""
#include <ATen/cuda/CUDAContext.h>
at::Tensor gemm(const at::Tensor& a, const at::Tensor& b, int64_t pitch) {
  auto c = at::zeros({a.size(0), b.size(1)}, a.options());
  const float one = 1, zero = 0;
  TORCH_CUDABLAS_CHECK(cublasSgemm(at::cuda::getCurrentCUDABlasHandle(), CUBLAS_OP_N, CUBLAS_OP_N, b.size(1), a.size(0), a.size(1), &one,
                                   b.data_ptr<float>(), pitch, a.data_ptr<float>(), a.size(1), &zero, c.data_ptr<float>(), b.size(1)));
  return c;
}""",
)
def cublas():
    return [call("gemm", gpu(4, 5), gpu(5, 6), pitch) for pitch in (6, 1)]


@extension(
    SUITE,
    functions=("twice",),
    cpp="torch::Tensor twice(torch::Tensor x);",
    cuda=r"""
__global__ void twice_kernel(half2* x, int n) { if (threadIdx.x < n) x[threadIdx.x] = __hmul2(x[threadIdx.x], __float2half2_rn(2.0f)); }
torch::Tensor twice(torch::Tensor x) {
  if (x.options().dtype() != torch::kHalf) {
    std::cerr << x.options() << std::endl;
    throw std::runtime_error("values must be half");
  }
  auto y = x.clone();
  twice_kernel<<<1, 64>>>(reinterpret_cast<half2*>(y.data_ptr<at::Half>()), y.numel() / 2);
  return y;
}""",
)
def half2_intrinsics():
    return [call("twice", leaf(64, dtype=torch.float16, device="cuda")), call("twice", gpu(2))]


@extension(
    SUITE,
    cpp=r"""#include <torch/extension.h>
std::tuple<at::Tensor, at::Tensor> moments(const at::Tensor& x, c10::optional<at::Tensor> weight, double eps);
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("moments", &moments, py::arg("x"), py::arg("weight") = py::none(), py::arg("eps") = 1e-5); }""",
    cuda=r"""#include <ATen/ATen.h>
#include <ATen/AccumulateType.h>
#include <ATen/cuda/CUDAContext.h>
template <class T, class A> __global__ void mean_square(const T* x, const T* w, A* out, int n, A eps) {
  A sum = 0;
  for (int i = threadIdx.x; i < n; i += 32) { A v = x[blockIdx.x * n + i]; sum += v * v * (w ? A(w[i]) : A(1)); }
  for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
  if (!threadIdx.x) out[blockIdx.x] = sum / n + eps;
}
std::tuple<at::Tensor, at::Tensor> moments(const at::Tensor& x, c10::optional<at::Tensor> weight, double eps) {
  auto out = at::empty({x.size(0)}, x.options().dtype(x.scalar_type() == at::kDouble ? at::kDouble : at::kFloat));
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "moments", [&] {
    using A = at::acc_type<scalar_t, true>;
    mean_square<scalar_t, A><<<x.size(0), at::cuda::warp_size(), 0, at::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<scalar_t>(), weight ? weight->data_ptr<scalar_t>() : nullptr, out.data_ptr<A>(), x.size(1), eps);
  });
  AT_CUDA_CHECK(cudaGetLastError());
  return {out, x.mean(1)};
}""",
)
def aten_only_reduction():
    return [
        call("moments", leaf(3, 70, device="cuda")),
        call("moments", gpu(2, 9).half(), gpu(9).half(), eps=1),
        call("moments", gpu(2, 9), gpu(9).double()),
    ]


@extension(
    SUITE,
    cpp=r"""#include <torch/serialize/tensor.h>
#include <torch/extension.h>
#include <vector>
void gather_launcher(int n, const float* points, const int* index, float* out);
int gather_wrapper(int n, at::Tensor points, at::Tensor index, at::Tensor out) {
  gather_launcher(n, points.data<float>(), index.data<int>(), out.data<float>());
  return 1;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("gather_wrapper", &gather_wrapper, "gather_wrapper"); }""",
    cuda=r"""#include <stdio.h>
__global__ void gather_kernel(int n, const float* points, const int* index, float* out) { if (threadIdx.x < n) out[threadIdx.x] = points[index[threadIdx.x]]; }
void gather_launcher(int n, const float* points, const int* index, float* out) { gather_kernel<<<1, 32>>>(n, points, index, out); }""",
)
def raw_launcher():
    return [
        call("gather_wrapper", 2, gpu(5), torch.tensor([4, 1], device="cuda").to(each), gpu(2))
        for each in (torch.int32, torch.int64)
    ]


@extension(
    SUITE,
    cuda=r"""#include <torch/extension.h>
#include <ATen/cuda/Atomic.cuh>
template <class T> __global__ void count(T* bins, const int64_t* which, int n) { if (threadIdx.x < n) gpuAtomicAdd(bins + which[threadIdx.x], T(1)); }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("histogram", [](at::Tensor which, at::ScalarType dtype) {
    auto bins = torch::zeros({which.max().item<int64_t>() + 1}, which.options().dtype(dtype));
    AT_DISPATCH_ALL_TYPES_AND(at::kHalf, dtype, "histogram", [&] { count<<<1, 64>>>(bins.data_ptr<scalar_t>(), which.data_ptr<int64_t>(), which.numel()); });
    return bins;
  });
}""",
)
def atomics():
    return [
        call("histogram", gpu(50).abs().long(), dtype)
        for dtype in (torch.float16, torch.int64, torch.float64, torch.bool)
    ]


@extension(
    SUITE,
    functions=("device_facts", "bad_launch"),
    cpp="std::vector<int64_t> device_facts(); void bad_launch(int threads);",
    cuda=r"""
#include <ATen/cuda/CUDAContext.h>
__global__ void nothing() {}
std::vector<int64_t> device_facts() {
  const cudaDeviceProp* properties = at::cuda::getCurrentDeviceProperties();
  return {properties->major, properties->multiProcessorCount, at::cuda::getNumGPUs(), at::cuda::current_device(), CUDA_VERSION};
}
void bad_launch(int threads) {
  nothing<<<1, threads>>>();
  C10_CUDA_CHECK(cudaGetLastError());
}""",
)
def device_errors():
    return [call("device_facts"), call("bad_launch", 5000), call("bad_launch", 32)]


@extension(
    SUITE,
    functions=("hinge",),
    cpp="torch::Tensor hinge(torch::Tensor scores, torch::Tensor labels, float margin);",
    cuda=r"""
#include <torch/extension.h>
__global__ void hinge_kernel(const float* s, const float* y, float* out, float margin, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = fmaxf(0.0f, margin - s[i] * y[i]);
}
torch::Tensor hinge(torch::Tensor scores, torch::Tensor labels, float margin) {
  labels = labels.to(scores.device()).to(torch::kFloat32).expand_as(scores).contiguous();
  auto out = torch::empty_like(scores);
  const int blocks = std::min<int64_t>((out.numel() + 127) / 128, 65535);
  hinge_kernel<<<blocks, 128>>>(scores.data_ptr<float>(), labels.data_ptr<float>(), out.data_ptr<float>(), margin, out.numel());
  return torch::mean(out) + scores.clamp(-1, 1).cumsum(0).sum() + out.cpu().cuda()[0][0].item<float>();
}""",
)
def kernel_among_operators():
    return [
        call("hinge", leaf(4, 50, device="cuda"), rand(50).sign().long(), 1),
        call("hinge", gpu(4, 5), rand(3), 1.0),
    ]


@extension(
    SUITE,
    cuda=r"""#include <torch/types.h>
#include <torch/extension.h>
#define STRINGIFY(name) #name
#define BIND(name) m.def(STRINGIFY(name), &name, STRINGIFY(name));
template <int WIDTH> __global__ void relu_kernel(float* x, float* y, int n) {
  for (int i = threadIdx.x * WIDTH; i < min(n, int(threadIdx.x + 1) * WIDTH); ++i) y[i] = max(x[i], 0.0f);
}
#define DEFINE_RELU(width)                                                                      \
  void relu_x##width(torch::Tensor x, torch::Tensor y) {                                        \
    if (x.options().dtype() != torch::kFloat32) throw std::runtime_error("values must be f32"); \
    int n = 1;                                                                                  \
    for (int i = 0; i < x.dim(); ++i) n *= x.size(i);                                           \
    relu_kernel<width><<<1, 64>>>(reinterpret_cast<float*>(x.data_ptr()), reinterpret_cast<float*>(y.data_ptr()), n); \
  }
DEFINE_RELU(1)
DEFINE_RELU(4)
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { BIND(relu_x1) BIND(relu_x4) }""",
)
def macro_generated():
    return [
        call("relu_x1", gpu(8, 8), gpu(8, 8)),
        call("relu_x4", gpu(200), gpu(200)),
        call("relu_x4", gpu(1).int(), gpu(1)),
    ]
