"""Small CPU extensions, in the styles that people and models write them in."""

import decimal
import fractions
import random

import numpy as np
import torch

from tests.light.extension import call, extension, leaf, rand

SUITE = []
FLOATS = torch.float64, torch.float32, torch.float16, torch.bfloat16


@extension(
    SUITE,
    functions=("add",),
    cpp=r"""
torch::Tensor add(torch::Tensor a, torch::Tensor b) {
  TORCH_CHECK(a.sizes() == b.sizes(), "shapes differ: ", a.sizes(), " and ", b.sizes());
  a = a.contiguous(), b = b.contiguous();
  auto out = torch::empty_like(a);
  for (int i = 0; i < a.numel(); i++) out.data_ptr<float>()[i] = a.data_ptr<float>()[i] + b.data_ptr<float>()[i];
  return out;
}""",
)
def pointer_loop():
    return [
        call("add", rand(3, 4), rand(4, 3).t()),
        call("add", leaf(0), rand(0)),
        call("add", torch.nn.Parameter(rand(2)), rand(2)),
        call("add", rand(3), rand(4)),
        call("add", rand(3, dtype=torch.float64), rand(3)),
        call("add", rand(3), None),
        call("add", rand(3)),
    ]


@extension(
    SUITE,
    cpp=r"""#include <torch/extension.h>
#include <vector>
static torch::Tensor slope(torch::Tensor z) { auto s = torch::sigmoid(z); return (1 - s) * s; }
std::vector<at::Tensor> step(torch::Tensor x, torch::Tensor w, torch::Tensor bias, torch::Tensor h) {
  auto joined = torch::cat({h, x}, /*dim=*/1);
  auto parts = torch::addmm(bias, joined, w.transpose(0, 1)).chunk(2, 1);
  return {torch::tanh(parts[0]) * slope(parts[1]) + torch::elu(h, 1.0), joined, parts[1]};
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("step", &step, "One step of a cell"); }""",
)
def recurrent_cell():
    return [
        call("step", leaf(2, 3), leaf(8, 7), leaf(8), leaf(2, 4)),
        call("step", rand(2, 3), rand(8, 6), rand(8), rand(2, 4)),
    ]


@extension(
    SUITE,
    cpp=r"""#include <torch/extension.h>
template <typename scalar_t> void squares(const scalar_t* in, scalar_t* out, int64_t n) { while (n--) out[n] = in[n] * in[n]; }
at::Tensor run(const at::Tensor& x) {
  auto out = at::empty(x.sizes(), x.options());
  AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "square", ([&] {
    squares<scalar_t>(x.const_data_ptr<scalar_t>(), out.mutable_data_ptr<scalar_t>(), x.numel());
  }));
  return out;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", run); }""",
)
def dispatch_floating():
    return [call("run", rand(5, dtype=dtype)) for dtype in (*FLOATS, torch.int32)]


@extension(
    SUITE,
    cpp=r"""#include <torch/extension.h>
#include <ATen/AccumulateType.h>
#include <ATen/OpMathType.h>
std::tuple<torch::Tensor, double, int> total(torch::Tensor x) {
  auto out = torch::zeros_like(x);
  return AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::ScalarType::BFloat16, x.scalar_type(), "total", [&] {
    at::acc_type<scalar_t, false> sum = 0;
    for (const auto i : c10::irange(x.numel())) {
      const scalar_t v = x.data_ptr<scalar_t>()[i];
      sum += v;
      out.data_ptr<scalar_t>()[i] = std::exp(v / 8) * v + sqrt(abs(v)) - std::numeric_limits<scalar_t>::epsilon();
    }
    out += x.data_ptr<scalar_t>()[0];
    return std::make_tuple(out, double(sum), int(sizeof(at::opmath_type<scalar_t>)));
  });
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("total", &total); }""",
)
def reduced_precision():
    return [call("total", rand(33, dtype=dtype)) for dtype in (*FLOATS, torch.int64)]


@extension(
    SUITE,
    cpp=r"""#include <torch/extension.h>
#define INTEGERS(TYPE, NAME, ...) AT_DISPATCH_SWITCH(TYPE, NAME, AT_DISPATCH_CASE_INTEGRAL_TYPES(__VA_ARGS__) AT_DISPATCH_CASE(at::kBool, __VA_ARGS__))
torch::Tensor pick(torch::Tensor values, torch::Tensor where) {
  auto out = values.new_empty({where.size(0)});
  INTEGERS(values.scalar_type(), "pick", [&] {
    AT_DISPATCH_INDEX_TYPES(where.scalar_type(), "pick_index", [&] {
      for (int64_t i = 0; i < where.size(0); ++i) out.data_ptr<scalar_t>()[i] = values.data_ptr<scalar_t>()[where.data_ptr<index_t>()[i]];
    });
  });
  return out;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("pick", &pick); }""",
)
def own_dispatch_macro():
    kinds, indices = (torch.uint8, torch.int8, torch.bool, torch.float32), (torch.int32, torch.int64, torch.int8)
    return [call("pick", rand(4).abs().to(kind), torch.tensor([3, 0]).to(index)) for kind in kinds for index in indices]


@extension(
    SUITE,
    functions=("trace_rows",),
    cpp=r"""
torch::Tensor trace_rows(torch::Tensor x) {
  auto in = x.accessor<float, 3>();
  auto out = torch::zeros({x.size(0)}, torch::kFloat64);
  auto sums = out.accessor<double, 1>();
  for (int b = 0; b < in.size(0); b++)
    for (int i = 0; i < std::min(in.size(1), in[b].size(1)); i++) sums[b] += in[b][i][i];
  return out;
}""",
)
def accessors():
    inputs = rand(2, 3, 4), rand(4, 3, 2).permute(2, 0, 1), rand(3, 3), rand(1, 1, 1).int(), rand(3).expand(2, 3, 3)
    return [call("trace_rows", x) for x in inputs]


@extension(
    SUITE,
    cpp=r"""#include <torch/extension.h>
namespace py = pybind11;
using namespace pybind11::literals;
torch::Tensor scale(torch::Tensor x, double by, bool negate, const std::string& mode, c10::optional<torch::Tensor> bias) {
  auto y = mode == "square" ? x * x * by : x * by;
  if (bias.has_value()) y = y + *bias;
  return negate ? -y : y;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("scale", &scale, "Scales.", py::arg("x"), py::arg("by") = 2.0, "negate"_a = false, py::arg("mode") = "plain", py::arg("bias") = py::none());
  m.def("strict", [](double x, std::optional<int> n, std::vector<int> v) { return x + n.value_or(7) + v.size(); },
        py::arg("x").noconvert(), py::arg("n").none(false) = 1, py::arg("v") = std::vector<int>{1, 2});
  m.def("absent", [](std::optional<double> x) { return x; }, py::arg("x") = c10::nullopt);
}""",
)
def keywords():
    choose, calls = random.Random(0), []
    for _ in range(60):
        values = {"x": leaf(3), "by": 3, "negate": True, "mode": "square", "bias": leaf(3), "other": 1}
        named = {name: values[name] for name in choose.sample(list(values), choose.randint(0, 2))}
        calls.append(call("scale", *list(values.values())[: choose.choice([0, 1, 1, 1, 2, 3, 5, 6])], **named))
    strict = call("strict", 1.0), call("strict", 1), call("strict", 1.0, None), call("strict", v=(), x=2.0)
    return [*calls, *strict, call("absent"), call("absent", 2)]


class Index:
    def __index__(self):
        return 5


class Integer:
    def __int__(self):
        return 6


class Broken:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        raise KeyError("broken")

    def __bool__(self):
        raise ValueError("broken")


def odd_values():
    yield from (0, -1, 127, 128, 255, 256, 2**31, -(2**31) - 1, 2**63 - 1, 2**63, 2**64 - 1, 2**64, 10**400, True, None)
    yield from (1.0, 1.5, 1e300, float("inf"), 2j, decimal.Decimal("2.5"), fractions.Fraction(7, 2))
    yield from (
        "",
        "7",
        "é\0x",
        "\ud800",
        b"ab",
        b"\xff",
        bytearray(b"cd"),
        object(),
        int,
        Index(),
        Integer(),
        Broken(),
    )
    yield from (np.int32(3), np.uint64(2**63), np.float32(1.5), np.float64(2), np.bool_(True), np.arange(2), np.ones(2))
    yield from (torch.tensor(3), torch.tensor(2.5), torch.tensor([1, 2]), torch.Size([2, 3]), torch.float16)
    yield from (torch.device("cpu", 0), [], [1, 2], (1, 2.5), [1, None], [[1], [2, 3]], range(2), {1: 2}, {3})
    yield from ({4: 5}.keys(), iter([1]), (n for n in (1, 2)), map(int, "12"))


TYPES = {
    "i8": "int8_t", "u8": "uint8_t", "i32": "int", "u32": "unsigned", "i64": "int64_t", "u64": "size_t", "f32": "float",
    "f64": "double", "truth": "bool", "text": "std::string", "dtype": "torch::Dtype", "device": "torch::Device",
    "tensor": "at::Tensor", "ints": "std::vector<int64_t>", "truths": "std::vector<bool>", "maybe": "std::optional<int>",
    "nested": "std::vector<std::vector<int>>", "pair": "std::pair<int, double>", "two": "std::tuple<int, int>",
    "tensors": "std::vector<at::Tensor>",
}  # fmt: skip


@extension(
    SUITE,
    cpp="#include <torch/extension.h>\ntemplate <class T> T same(T value) { return value; }\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {\n"
    + "".join(f'm.def("{name}", &same<{kind}>);\n' for name, kind in TYPES.items())
    + 'm.def("sizes", [](at::IntArrayRef sizes) { return sizes.vec(); });\n}',
)
def conversions():
    return [call(name, value) for name in (*TYPES, "sizes") for value in odd_values()]


@extension(
    SUITE,
    cpp=r"""#include <torch/extension.h>
const char* kind(double) { return "double"; }
const char* kind(int) { return "int"; }
const char* kind(const torch::Tensor&) { return "tensor"; }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("kind", py::overload_cast<double>(&kind));
  m.def("kind", static_cast<const char* (*)(int)>(&kind));
  m.def("kind", [](bool) { return "bool"; });
  m.def("kind", py::overload_cast<const torch::Tensor&>(&kind));
  m.def("kind", [](std::vector<float>) { return "floats"; }).def("kind", [](std::vector<int>) { return "ints"; });
  m.def("kind", [](int, int) { return "two"; }, py::arg("a"), py::arg("b"));
}""",
)
def overloads():
    return [*(call("kind", value) for value in odd_values()), call("kind", 1, b=2), call("kind")]


@extension(
    SUITE,
    cpp=r"""#include <torch/extension.h>
void fail(int how, torch::Tensor x) {
  switch (how) {
    case 0: TORCH_CHECK(x.dim() == 9);
    case 1: TORCH_CHECK_VALUE(false, "value ", 1.5, ' ', x.scalar_type(), x.device(), x.dtype(), x.layout());
    case 2: TORCH_CHECK_TYPE(false, x.options(), x.toString());
    case 3: TORCH_CHECK_INDEX(false, std::vector<int>(2, 1), x);
    case 4: TORCH_CHECK_NOT_IMPLEMENTED(false, "later");
    case 5: AT_ERROR("old ", "style");
    case 6: throw std::invalid_argument("invalid");
    case 7: throw std::out_of_range("range");
    case 8: throw std::overflow_error("overflow");
    case 9: throw std::bad_alloc();
    case 10: throw std::logic_error("logic");
    case 11: throw 11;
    case 12: throw py::value_error("pybind");
    case 13: x.size(4); break;
    case 14: x.stride(-4); break;
    case 15: x.view({7, 7}); break;
    case 16: torch::linalg_cholesky(-torch::eye(2)); break;
    case 17: std::optional<int>().value(); break;
    case 18: x.sizes().at(5); break;
    case 19: AT_ASSERTM(x.type().is_cuda(), "must be a CUDA tensor"); break;
    case 20: TORCH_CHECK_EQ(x.size(0), 9); break;
    case 21: throw std::length_error("length");
    case 22: throw py::key_error("key");
  }
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("plain", &fail);
  m.def("wrapped", torch::wrap_pybind_function(fail));
}""",
)
def errors():
    return [call(name, how, rand(2)) for name in ("plain", "wrapped") for how in range(24)]


@extension(
    SUITE,
    functions=("caution", "recover"),
    cpp=r"""
int caution(bool fails) {
  TORCH_WARN("careful ", 1);
  TORCH_WARN_DEPRECATION("going away");
  TORCH_CHECK(!fails, "and failed");
  return 3;
}
std::string recover(torch::Tensor x) {
  try { x.select(0, 99); } catch (const c10::IndexError& error) { return error.msg(); }
  return "fine";
}""",
)
def warnings_and_catching():
    return [call("caution", False), call("caution", True), call("recover", rand(2)), call("recover", rand(100))]


@extension(
    SUITE,
    cpp=r"""#include <torch/torch.h>
std::vector<torch::Tensor> make(torch::Tensor like, int n) {
  auto wide = torch::TensorOptions().dtype(torch::kFloat64).device(torch::kCPU).requires_grad(true);
  return {torch::ones({n, 2}, wide), torch::zeros(n), torch::full({2}, 7), torch::full({2}, 0.5, like.dtype()),
          torch::arange(n), torch::arange(0, 1, 0.25, torch::dtype(torch::kF64)), torch::linspace(0, 1, 3), torch::eye(2, torch::kInt),
          torch::zeros_like(like, torch::kInt64), torch::ones_like(like, like.options().requires_grad(true)), torch::full_like(like, true),
          torch::zeros({1, 2, 3, 4}).to(at::MemoryFormat::ChannelsLast), torch::empty({0, n}, torch::device(torch::kMeta)),
          torch::randn({n}), torch::randint(0, 9, {n}), torch::rand_like(like), like.new_zeros({}), at::ones({1}, at::dtype<int>())};
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("make", &make);
  m.def("integer_leaf", [] { return torch::zeros({1}, torch::dtype(torch::kLong).requires_grad(true)); });
  m.def("aten_leaf", [](at::Tensor x) { return at::zeros_like(x, at::requires_grad()); });
}""",
)
def factories():
    made = call("make", leaf(3, 2).t(), 3), call("make", rand(2, dtype=torch.float16), 0), call("make", rand(1), -1)
    return [*made, call("integer_leaf"), call("aten_leaf", rand(1))]


@extension(
    SUITE,
    functions=("arithmetic", "compare"),
    cpp=r"""
std::vector<torch::Tensor> arithmetic(torch::Tensor a, torch::Tensor b) {
  auto c = a.clone();
  c += b, c -= 1, c *= 2L, c *= b;
  return {a + b, 2 - a, a - 2u, 3.0f / b, a * true, a / b, a % 3, -a, c, a + uint64_t(5), a * short(2)};
}
std::vector<torch::Tensor> compare(torch::Tensor a, torch::Tensor b) {
  auto mask = a < b;
  mask |= a == 1;
  return {mask, ~mask, (a >= 0) & (1 > b), (a != b) ^ (a <= 0.5), torch::where(mask, a, b)};
}""",
)
def operators():
    def pairs():
        return (leaf(3), leaf(1)), (rand(3).long(), torch.tensor([1, 2, 3])), (rand(2), rand(3))

    return [call(name, *pair) for name in ("arithmetic", "compare") for pair in pairs()]


@extension(
    SUITE,
    functions=("update", "grow"),
    cpp=r"""
torch::Tensor& update(torch::Tensor& p, const torch::Tensor& g, float lr) { return p.mul_(0.5).add_(g, -lr).clamp_(-1, 1); }
std::vector<int64_t> grow(torch::Tensor x) {
  auto alias = x;
  const auto before = alias.size(0);
  x.resize_({before + 2, 2}).zero_();
  x.t_();
  return {before, alias.size(0), alias.stride(0), alias.numel(), alias.is_contiguous(), alias.data_ptr() == x.data_ptr(), alias._version()};
}""",
)
def in_place():
    pairs = (rand(4), leaf(4)), (leaf(4), rand(4)), (rand(1).expand(4), rand(4))
    return [*(call("update", *pair, 0.1) for pair in pairs), call("grow", rand(3))]


@extension(
    SUITE,
    functions=("views",),
    cpp=r"""
std::vector<torch::Tensor> views(torch::Tensor x) {
  return {x.view({-1}), x.reshape({x.size(1), -1}), x.permute({1, 0}).contiguous(), x.unsqueeze(0).expand({2, -1, -1}),
          x.narrow(1, 1, 2), x.slice(0, 0, -1), x.slice(1, std::numeric_limits<int64_t>::min(), 2), x[1], x.flatten().squeeze(),
          x.contiguous(), x.detach(), x.to(x.dtype()), x.as_strided({2}, {2}, 1), x.repeat({2, 1}), x.split(2, 1)[1]};
}""",
)
def views():
    return [call("views", leaf(3, 4)), call("views", rand(4, 3).t()), call("views", rand(5, 4)[2:])]


@extension(
    SUITE,
    cpp=r"""#include <torch/extension.h>
auto facts(const torch::Tensor& x) {
  return std::vector<int64_t>{x.dim(), x.ndimension(), x.numel(), x.storage_offset(), x.element_size(), long(x.nbytes()), x.is_contiguous(),
      x.is_contiguous(at::MemoryFormat::ChannelsLast), x.is_contiguous(at::MemoryFormat::ChannelsLast3d), x.is_cuda(), x.is_cpu(), x.is_meta(),
      x.get_device(), x.dtype() == torch::kFloat32, long(x.options().dtype().itemsize()), x.is_floating_point(), x.is_complex(),
      x.requires_grad(), x.is_leaf(), x.is_view(), x.is_non_overlapping_and_dense(), x.device().type() == torch::kCPU, long(at::elementSize(x.scalar_type()))};
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("facts", [](at::Tensor x) { return std::make_tuple(facts(x), x.sizes().vec(), x.strides().vec(), x.device(), x.scalar_type(), std::string(x.dtype().name())); });
  m.def("dense", [](at::Tensor x) { return x.contiguous(at::MemoryFormat::ChannelsLast); });
}""",
)
def metadata():
    choose, calls = random.Random(1), []
    for _ in range(40):
        dtype = choose.choice([*FLOATS, torch.bool, torch.complex64, torch.int16])
        x = rand(*choose.choices([0, 1, 1, 2, 3], k=choose.randint(0, 5)), dtype=dtype)
        x = x.permute(choose.sample(range(x.dim()), x.dim()))
        x = x[::2] if x.dim() and choose.random() < 0.3 else x
        calls += [call("facts", x), call("dense", x)]
    last = rand(2, 4, 5, 3).permute(0, 3, 1, 2), rand(2, 2, 2, 2, 3).permute(0, 4, 1, 2, 3)
    return [*calls, *(call("facts", x) for x in (*last, leaf(4)[1:], torch.empty(2, device="meta")))]


@extension(
    SUITE,
    cpp=r"""#include <torch/extension.h>
int ask(std::optional<torch::Tensor> given, int what) {
  const torch::Tensor x = given.value_or(torch::Tensor());
  try {
    switch (what) {
      case 0: return x.defined();
      case 1: return x.dim();
      case 2: return x.numel();
      case 3: return x.size(0);
      case 4: return x.sizes().size();
      case 5: return x.strides().size();
      case 6: return x.is_cuda() + 2 * x.is_cpu() + 4 * x.is_sparse();
      case 7: return x.device().index();
      case 8: return int(x.scalar_type());
      case 9: return x.data_ptr() != nullptr;
      case 10: return x.is_contiguous();
      case 11: return x.element_size();
      case 12: return int(x.options().layout());
      default: return x.requires_grad();
    }
  } catch (const c10::IndexError&) { return -2; } catch (const c10::NotImplementedError&) { return -3; } catch (const c10::Error&) { return -4; }
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("ask", &ask);
  m.def("nothing", [] { return std::make_pair(torch::Tensor(), std::vector<torch::Tensor>(1)); });
}""",
)
def undefined_and_sparse():
    nested, x = torch.nested.nested_tensor([rand(2), rand(3)]), rand(2, 2)
    odd = None, x.to_sparse(), x.to_sparse_csr(), nested, torch.empty(2, device="meta")
    return [call("nothing"), *(call("ask", x, what) for x in odd for what in range(14))]


@extension(
    SUITE,
    functions=("reduce", "best"),
    cpp=r"""
std::vector<torch::Tensor> reduce(torch::Tensor x) {
  return {x.sum(), x.sum(0), x.sum({1, -2}, true), x.mean(-1), x.var(1), x.std(0), torch::var(x, 1), x.var(false), x.cumsum(1), x.norm(2, 1),
          torch::softmax(x, 1), x.argmax(), x.amax({1}), torch::logsumexp(x, {0}), x.sum(torch::kDouble)};
}
std::tuple<torch::Tensor, torch::Tensor, torch::Tensor> best(torch::Tensor x, int64_t k) {
  auto [values, indices] = x.topk(k, 1);
  torch::Tensor sorted;
  std::tie(sorted, std::ignore) = torch::sort(x, 0, true);
  return {values + std::get<0>(x.max(1, true)), indices, sorted};
}""",
)
def reductions():
    return [
        call("reduce", leaf(3, 4)),
        call("reduce", rand(2, 2).long()),
        call("best", leaf(3, 4), 2),
        call("best", rand(3, 4), 5),
    ]


@extension(
    SUITE,
    functions=("block", "loss"),
    cpp=r"""
torch::Tensor block(torch::Tensor x, torch::Tensor w, c10::optional<torch::Tensor> b, std::vector<int64_t> stride) {
  auto y = torch::conv2d(x, w, b, stride, 1);
  y = at::max_pool2d(torch::gelu(y, "tanh"), {2, 2});
  return torch::layer_norm(y, {y.size(-1)}).matmul(torch::einsum("nchw->ncwh", {y}));
}
torch::Tensor loss(torch::Tensor x, torch::Tensor y) { return torch::mse_loss(torch::dropout(x, 0.5, true), y, at::Reduction::Sum); }""",
)
def layers():
    return [
        call("block", leaf(1, 2, 6, 6), leaf(3, 2, 3, 3), leaf(3), [1, 1]),
        call("block", rand(1, 2, 8, 8), rand(3, 2, 3, 3), None, (2, 2)),
        call("loss", leaf(9), rand(9)),
    ]


@extension(
    SUITE,
    functions=("items", "narrowed"),
    cpp=r"""
std::tuple<float, int64_t, bool, double, bool> items(torch::Tensor x) {
  const torch::Scalar s = x.item();
  return {x.item<float>(), x.item<int64_t>(), x.item<bool>(), s.toDouble(), s.isFloatingPoint()};
}
int narrowed(torch::Tensor x, int how) { return how == 0 ? x.item().toInt() : how == 1 ? x.item().to<uint8_t>() : x.item().toBool(); }""",
)
def scalars():
    values = [torch.tensor(v) for v in (2.75, -3, True, 2**40, 1e30, float("nan"), 2 + 0j, 2 + 1j, [1, 2])]
    return [*(call("items", x) for x in values), *(call("narrowed", x, how) for x in values for how in range(3))]


@extension(
    SUITE,
    cpp=r"""#include <torch/extension.h>
using namespace torch::indexing;
std::vector<torch::Tensor> cut(torch::Tensor x, torch::Tensor rows) {
  auto y = x.clone();
  y.index_put_({0, Slice(1, None)}, 5);
  y.index_put_({y < 0}, torch::zeros({}));
  y[1][2] = 9;
  y[2] = x[0];
  y.select(1, 0) = x.select(1, 1);
  return {x.index({Slice(), -1}), x.index({"...", None}), x.index({rows, Slice(None, None, 2)}), x.index({Ellipsis, true}), y, x[rows[0]]};
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("cut", &cut);
  m.def("by", [](torch::Tensor x, int step) { return x.index({Slice(None, None, step)}); });
}""",
)
def indexing():
    cuts = call("cut", leaf(3, 4), torch.tensor([2, 0])), call("cut", rand(3, 4), torch.tensor([7]))
    return [*cuts, *(call("by", rand(5), step) for step in (2, 0, -1))]


@extension(
    SUITE,
    cpp=r"""#include <torch/extension.h>
static int freed = 0;
torch::Tensor copied(std::vector<float> values) { return torch::from_blob(values.data(), {(long)values.size()}).clone(); }
torch::Tensor owned(int n) {
  auto* data = new int[2 * n]();
  data[1] = 4;
  return torch::from_blob(data, {n, 2}, {1, n}, [](void* p) { delete[] static_cast<int*>(p), ++freed; }, torch::kInt32);
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("copied", &copied).def("owned", &owned);
  m.def("frees", [] { const int before = freed; { auto a = owned(2), b = a; a = torch::Tensor(); b = *&b; a = std::move(b); } return freed - before; });
}""",
)
def from_blob():
    return [call("copied", [1.5, 2]), call("owned", 3), call("frees")]


@extension(
    SUITE,
    functions=("literals",),
    cpp=r"""
std::vector<torch::Tensor> literals(std::vector<int64_t> given) {
  return {torch::tensor({1, 2}), torch::tensor({{1.5, 2.0}, {3.0, 4.0}}, torch::requires_grad()), torch::tensor(true), torch::tensor(given, torch::kInt32), torch::tensor(2.5f)};
}""",
)
def literals():
    return [call("literals", [4, 5]), call("literals", [])]


@extension(
    SUITE,
    cpp=r"""#include <torch/extension.h>
#include <ATen/Parallel.h>
std::pair<torch::Tensor, double> run(torch::Tensor x, int64_t bad) {
  auto out = torch::empty_like(x);
  const double* in = x.data_ptr<double>();
  double* to = out.data_ptr<double>();
  at::parallel_for(0, x.numel(), 16, [&](int64_t begin, int64_t end) {
    for (auto i = begin; i < end; ++i) { TORCH_CHECK_VALUE(i != bad, "at ", i); to[i] = in[i] + at::get_num_threads(); }
  });
  return {out, at::parallel_reduce(0, x.numel(), 1000, 0.0, [&](int64_t b, int64_t e, double sum) { while (b < e) sum += in[b++]; return sum; }, std::plus<double>())};
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run, py::call_guard<py::gil_scoped_release>()); }""",
)
def threads():
    return [call("run", rand(100, dtype=torch.float64), bad) for bad in (-1, 70)]


@extension(
    SUITE,
    functions=("sgd", "branch"),
    cpp=r"""
void sgd(std::vector<torch::Tensor> parameters, const std::vector<torch::Tensor>& gradients) {
  torch::NoGradGuard quiet;
  for (size_t i = 0; i < parameters.size(); ++i) parameters[i].sub_(gradients.at(i), 0.5);
}
std::vector<torch::Tensor> branch(torch::Tensor x) {
  auto copy = x.detach().clone().set_requires_grad(true);
  { at::AutoGradMode on(true); copy = copy * x; }
  return {copy, x.data() * 2, x.detach().requires_grad_(), torch::stack(std::vector<torch::Tensor>{x, x}), torch::scalar_tensor(at::GradMode::is_enabled())};
}""",
)
def grad_modes():
    return [call("sgd", [leaf(2), leaf(3)], (rand(2), rand(3))), call("sgd", [leaf(2)], []), call("branch", leaf(2))]


@extension(
    SUITE,
    cpp=r"""#include <torch/extension.h>
using namespace std;
using namespace at;
vector<long> survivors(Tensor boxes, float limit) {
  vector<long> order(boxes.size(0)), kept;
  iota(order.begin(), order.end(), 0);
  auto b = boxes.accessor<float, 2>();
  stable_sort(order.begin(), order.end(), [&](long i, long j) { return b[i][1] > b[j][1]; });
  unordered_map<long, float> seen;
  for (long i : order)
    if (none_of(kept.begin(), kept.end(), [&](long j) { return abs(b[i][0] - seen[j]) < limit; })) kept.push_back(i), seen[i] = b[i][0];
  return kept;
}
Tensor unqualified(Tensor x) { return max(exp(x), abs(x)) + max(1, 2) + pow(2.0f, 0.5f) + sqrt(ones({1}, kDouble) * 2); }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("survivors", survivors); m.def("unqualified", unqualified); }""",
)
def using_namespaces():
    return [call("survivors", rand(20, 2), 0.7), call("unqualified", leaf(3))]


@extension(
    SUITE,
    functions=("overloaded_math", "report"),
    cpp=r"""
std::vector<double> overloaded_math(float x) { return {abs(x), sqrt(x * x + 1), exp(x), pow(x, x), floor(x), fabs(x), (double)isnan(x), M_PI, sizeof(tanh(x))}; }
std::string report(torch::Tensor x) {
  std::ostringstream out;
  out << std::setprecision(3) << x.sizes() << x.device() << x.scalar_type() << x.sum().item() << x << at::MemoryFormat::Preserve;
  if (x.numel() < 0) std::cout << "never" << std::endl;
  return out.str() + c10::str(1, "a") + c10::toString(x.scalar_type());
}""",
)
def headers_never_included():
    return [call("overloaded_math", 1.3), call("report", rand(2, 2))]


@extension(
    SUITE,
    cpp=r"""#include <torch/extension.h>
#ifndef AT_CHECK
#define AT_CHECK TORCH_CHECK
#endif
#define CHECK_CONTIGUOUS(x) AT_CHECK(x.is_contiguous(), #x " must be contiguous")
#define APPLY(x, op) x.op()
int legacy(at::Tensor input, at::Tensor output) {
  CHECK_CONTIGUOUS(input);
  output.resize_as_(input).copy_(APPLY(input, relu).toType(at::kDouble).type_as(input).cpu());
  output.data<float>()[0] = input.type().scalarType() == at::ScalarType::Float;
#if TORCH_VERSION_MAJOR >= 2 && defined(TORCH_CHECK)
  return TORCH_VERSION_MINOR;
#else
  return -1;
#endif
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("legacy", &legacy, "legacy (CPU)"); }""",
)
def old_style():
    return [call("legacy", rand(2, 2), torch.empty(0)), call("legacy", rand(2, 2).t(), torch.empty(0))]


@extension(
    SUITE,
    cpp=r"""#include <torch/extension.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
static void add_counter(py::module& into) {
  into.def("count", [calls = 0]() mutable { return ++calls > 0; });
  into.attr("LIMIT") = 32;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, mod) {
  mod.doc() = "A module";
  mod.attr("__version__") = std::string("1.0");
  auto inner = mod.def_submodule("inner", "Inside");
  add_counter(inner);
  for (int power : {2, 3}) mod.def(("power" + std::to_string(power)).c_str(), [power](at::Tensor x) { return x.pow(power); });
}""",
)
def module_layout():
    reads = [call("__getattribute__", name) for name in ("__doc__", "__version__")]
    reads += [call("inner.__getattribute__", "LIMIT"), call("power2.__getattribute__", "__name__")]
    return [*reads, call("inner.count"), call("power2", leaf(2)), call("power3", leaf(2))]


@extension(
    SUITE,
    functions=("rotate", "quantize"),
    cpp=r"""
torch::Tensor rotate(torch::Tensor z) {
  auto out = torch::empty_like(z);
  AT_DISPATCH_COMPLEX_TYPES(z.scalar_type(), "rotate", [&] {
    for (int i = 0; i < z.numel(); ++i) out.data_ptr<scalar_t>()[i] = std::exp(z.data_ptr<scalar_t>()[i]) * scalar_t(0, 1);
  });
  return out * c10::complex<double>(1, 2);
}
torch::Tensor quantize(torch::Tensor x) {
  auto out = torch::empty(x.sizes(), torch::kFloat8_e4m3fn);
  for (int i = 0; i < x.numel(); ++i) out.data_ptr<at::Float8_e4m3fn>()[i] = x.data_ptr<float>()[i];
  return out.to(torch::kFloat);
}""",
)
def complex_and_float8():
    return [call("rotate", rand(3, dtype=torch.complex64)), call("rotate", rand(3)), call("quantize", rand(9))]


@extension(
    SUITE,
    functions=("into", "moved"),
    cpp=r"""
std::tuple<at::Tensor&, at::Tensor&> into(at::Tensor& values, at::Tensor& indices, at::Tensor x) {
  auto squares = at::empty({0});
  return at::max_out(values, indices, at::mul_out(squares, x, x), 0);
}
std::vector<at::Tensor> moved(at::Tensor x, at::ScalarType dtype, at::Device device) {
  const at::OptionalDeviceGuard guard(device_of(x));
  return {x.to(dtype), x.to(device, dtype), x.to(x.options().dtype(dtype), false, true), x.to(device), x.to(torch::kCPU), x.to("cpu")};
}""",
)
def out_arguments():
    into = [call("into", torch.empty(0), torch.empty(0).long(), x) for x in (rand(3, 2), leaf(3, 2))]
    return [*into, *(call("moved", leaf(2), torch.float64, torch.device(device)) for device in ("cpu", "meta"))]
