"""SYCL kernels run for real, on Intel's OpenCL CPU device."""

import os
import shutil
from importlib import metadata

import pytest
import torch

import op_builder
from op_builder import SYCLOpBuilder, Unavailable, options
from op_builder.builders import shipping
from op_builder.cli import main
from op_builder.store import bundle
from tests.support import REPO, define, kernel_op, needs_stable_abi, require, require_toolchain, run_python, unique_name

pytestmark = pytest.mark.toolchains
FILL = """#include <op_builder/sycl.h>
#include "value.h"
void fill(op_builder::TensorView x) { op_builder::stream(x).single_task([p = x.data<float>()] { *p = kValue; }); }
"""
ATEN = """#include <sycl/sycl.hpp>
#include <ATen/core/Tensor.h>
#include <torch/library.h>
void twice(at::Tensor x) {
  sycl::queue(sycl::cpu_selector_v).parallel_for(x.numel(), [p = x.data_ptr<float>()](sycl::id<1> i) { p[i] *= 2; }).wait();
}
TORCH_LIBRARY(sycl_aten, m) { m.def("twice(Tensor(a!) x) -> ()", &twice); }
"""


@pytest.fixture(autouse=True)
def toolchain():
    require_toolchain("xpu")


@pytest.fixture
def fill(tmp_path):
    (tmp_path / "op.sycl").write_text(FILL)
    (tmp_path / "value.h").write_text("constexpr float kValue = 1;")
    name = unique_name()
    return lambda **members: define(
        SYCLOpBuilder, name, tmp_path, sources=["op.sycl"], schemas=["fill(Tensor(a!) x) -> ()"], **members
    )


def filled(ops):
    ops.fill(x := torch.zeros(1))
    return x.item()


def test_a_kernel_runs_lazily_follows_its_header_and_ships(fill, tmp_path):
    assert filled(op_builder.lazy(fill())) == 1
    (tmp_path / "value.h").write_text("constexpr float kValue = 2;")
    assert "value.h changed" in fill().explain()
    bundle.write(str(tmp_path / "bundle"), shipping.build([fill()])[0].entries, {}, {})
    with options.override(cache_dir=tmp_path / "elsewhere", jit=False):
        main(["cache", "import", str(tmp_path / "bundle")])
        assert filled(fill().load()) == 2


def test_edited_free_function_kernels_run_their_new_code(fill, tmp_path):
    (tmp_path / "op.sycl").write_text("""#include <op_builder/sycl.h>
    #include "value.h"
    namespace ext = sycl::ext::oneapi::experimental;
    #define KERNEL SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((ext::single_task_kernel))
    KERNEL void f(float* p) { *p += kValue; }
    extern "C" KERNEL void plain(float* p) { *p += 10 * kValue; }
    namespace inner { template <class T> KERNEL void generic(T* p) { *p += 100 * kValue; } }
    template void inner::generic<float>(float*);
    template <auto* F> void run(sycl::queue& queue, float* p) {
      auto bundle = ext::get_kernel_bundle<F, sycl::bundle_state::executable>(queue.get_context());
      auto kernel = bundle.template ext_oneapi_get_kernel<F>();
      queue.submit([&](sycl::handler& h) { h.set_args(p), h.single_task(kernel); }).wait();
    }
    void fill(op_builder::TensorView x) {
      auto queue = op_builder::stream(x);
      run<f>(queue, x.data<float>()), run<plain>(queue, x.data<float>()), run<inner::generic<float>>(queue, x.data<float>());
    }""")
    assert filled(fill().load()) == 111
    (tmp_path / "value.h").write_text("constexpr float kValue = 2;")
    assert filled(fill().load()) == 222


@needs_stable_abi
def test_a_stable_op_has_the_macro_that_declares_torchs_queue():
    source = "#if !defined(USE_XPU) || defined(USE_CUDA)\n#error\n#endif\n"
    assert define(SYCLOpBuilder, unique_name(), STABLE_ABI=True, generated_sources={"op.sycl": source}).build().exists()


def test_a_cpu_builder_serves_cpu_tensors_before_a_sycl_one(fill, capsys):
    cpu = kernel_op("void fill(TensorView x) { *x.data<float>() = 7; }", "fill(Tensor(a!) x) -> ()")
    assert filled(op_builder.lazy(fill(), cpu)) == 7
    assert "xpu" not in capsys.readouterr().err


def test_ahead_of_time_code(fill, monkeypatch):
    require(shutil.which("ocloc"), "ocloc")
    monkeypatch.setenv("TORCH_XPU_ARCH_LIST", "pvc")
    # An old ocloc, such as Debian's, needs these.
    flags = [
        "-fno-sycl-instrument-device-code",
        "-ftarget-register-alloc-mode=pvc:default",
        "-fsycl-max-parallel-link-jobs=2",
    ]
    builder = fill(fixed_aotflags=flags)
    assert b"spir64_gen" in builder.build().read_bytes()
    assert filled(builder.load()) == 1


def test_ahead_of_time_without_ocloc_and_a_mismatched_torch(fill, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name, real=shutil.which: None if name == "ocloc" else real(name))
    with options.override(targets="pvc"), pytest.raises(Unavailable, match="for pvc needs ocloc"):
        fill().build()
    monkeypatch.setattr(torch.version, "xpu", "20240200", raising=False)
    with pytest.raises(Unavailable, match=r"built with oneAPI 20.*torch uses oneAPI 2024\.2.*SYCL_HOME"):
        fill().build()


def test_onemkl_on_request(monkeypatch):
    require(os.environ.get("MKLROOT"), "oneMKL")
    source = """#include <op_builder/sycl.h>
    #include <oneapi/mkl/blas.hpp>
    #ifdef USE_MKL_GEMM
    void square(op_builder::TensorView x, op_builder::TensorView out) {
      const auto n = x.size(0);
      const auto plain = oneapi::mkl::transpose::nontrans;
      oneapi::mkl::blas::row_major::gemm(op_builder::stream(x), plain, plain, n, n, n, 1.f, x.data<float>(), n,
                                         x.data<float>(), n, 0.f, out.data<float>(), n);
    }
    #endif"""
    monkeypatch.setenv("USE_MKL_GEMM", "1")
    members = {"schemas": ["square(Tensor x) -> Tensor"], "outputs": lambda self, op, x: torch.empty_like(x)}
    x = torch.randn(8, 8)
    torch.testing.assert_close(
        define(SYCLOpBuilder, unique_name(), generated_sources={"op.sycl": source}, **members).load().square(x), x @ x
    )


def run_aten_op(**variables):
    code = f"""
    import sys, torch, op_builder
    op_builder.load_inline("sycl_aten", "", sycl_sources={ATEN!r}, is_python_module=False, no_implicit_headers=True, verbose=True)
    torch.ops.sycl_aten.twice(x := torch.ones(2))
    print(x.tolist(), "intel_extension_for_pytorch" in sys.modules)
    """
    done = run_python(code, **variables)
    assert done.stdout == "[2.0, 2.0] False"
    return done.stderr


@needs_stable_abi
def test_an_aten_op_runs_and_an_ipex_for_another_torch_does_no_harm(tmp_path):
    folder = require(os.environ.get("IPEX_FOLDER"), "intel-extension-for-pytorch")
    said = run_aten_op(PYTHONPATH=f"{REPO}:{folder}", OP_BUILDER_CACHE_DIR=tmp_path)
    assert "intel_extension_for_pytorch" not in said


@pytest.mark.core
def test_ipex_serves_on_its_own_torch():
    if not torch.__version__.startswith("2.8."):
        pytest.skip("runs on torch 2.8, in `make test-versions`")
    assert metadata.version("intel-extension-for-pytorch").startswith("2.8.")
    assert "intel_extension_for_pytorch/include" in run_aten_op()
