import math

import torch

import op_builder
from op_builder.binding.specialization import CPP_TYPES
from tests.support import kernel_op, needs_stable_abi, require_toolchain

pytestmark = needs_stable_abi
SMALL = {name: cpp for name, cpp in CPP_TYPES.items() if "float16" in name or "float8" in name}


def test_numeric_limits_are_those_of_torch():
    source = f"""#include <vector>
    template <class T> void add(std::vector<double>& found, DType dtype) {{
      using L = std::numeric_limits<T>;
      if (dtype != DTypeOf<T>::value) return;
      found = {{L::max(), L::lowest(), L::min(), L::epsilon(), L::quiet_NaN()}};
      if constexpr (L::has_infinity) found.push_back(L::infinity());
    }}
    std::vector<double> limits(DType dtype) {{
      std::vector<double> found;
      {" ".join(f"add<{cpp}>(found, dtype);" for cpp in SMALL.values())}
      return found;
    }}"""
    ops = kernel_op(source, "limits(ScalarType dtype) -> float[]").load()
    for dtype in (getattr(torch, name.removeprefix("torch.")) for name in SMALL):
        (largest, lowest, least, epsilon, nan, *infinity), facts = ops.limits(dtype), torch.finfo(dtype)
        assert (largest, lowest, least) == (facts.max, facts.min, facts.tiny) and math.isnan(nan), dtype
        # Not from finfo, whose figure for float8_e5m2fnuz is half the step.
        one = torch.ones(1).to(dtype).view(torch.uint8 if dtype.itemsize == 1 else torch.int16)
        assert epsilon == (one + 1).view(dtype).item() - 1
        assert infinity == ([math.inf] if torch.tensor(math.inf).to(dtype).item() == math.inf else [])


def test_device_code_can_use_them(monkeypatch):
    require_toolchain("cuda")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    source = "__global__ void fill(op_builder::half* x) { *x = std::numeric_limits<op_builder::half>::lowest(); }"
    built = kernel_op(source + "void run() {}", "run() -> ()", base=op_builder.CUDAOpBuilder, file="op.cu").build()
    assert b"fill" in built.read_bytes()
