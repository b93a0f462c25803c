"""DeepSpeed's own builder classes, from the installed package, with only their base class and ROOT changed."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import op_builder
from op_builder import Unavailable, deepspeed, options
from op_builder.describe import specify
from tests.support import require, require_toolchain, run_python


def installed(package):
    return Path(require(find_spec(package), package).origin).parent


def moved(file):
    """The builder classes in one of DeepSpeed's files."""
    ops = installed("deepspeed") / "ops"
    text = re.sub(r"from \.builder import", "from op_builder.deepspeed import", (ops / "op_builder" / file).read_text())
    exec(text, made := {"__name__": __name__})
    classes = [each for each in made.values() if isinstance(each, type) and each.__module__ == __name__]
    for each in classes:
        each.ROOT = ops
    return classes


def against_adamw(device, step):
    param, mean, square = torch.randn(10_001, device=device), *torch.zeros(2, 10_001, device=device).unbind()
    mean, square = mean.clone(), square.clone()
    optimizer = torch.optim.AdamW([theirs := torch.nn.Parameter(param.clone())], lr=0.01, weight_decay=0.1)
    for number in range(1, 11):
        theirs.grad = torch.randn_like(param)
        step(number, param, theirs.grad, mean, square)
        optimizer.step()
    torch.testing.assert_close(param, theirs.detach())


@pytest.mark.slow
def test_its_cpu_adam_matches_torchs():
    (builder,) = moved("cpu/cpu_adam.py")
    adam = builder().load()
    adam.create_adam(0, 0.01, 0.9, 0.999, 1e-8, 0.1, True, False)
    against_adamw(
        "cpu", lambda number, *tensors: adam.adam_update(0, number, 0.01, 0.9, 0.999, 1e-8, 0.1, True, *tensors)
    )


@pytest.mark.gpu
def test_its_fused_adam_matches_torchs():
    (builder,) = moved("fused_adam.py")
    adam, overflow = builder().load(), torch.zeros(1, dtype=torch.int32, device="cuda")

    def step(number, param, grad, mean, square):
        adam.multi_tensor_adam(
            65536, overflow, [[grad], [param], [mean], [square]], 0.01, 0.9, 0.999, 1e-8, number, 1, 1, 0.1
        )

    against_adamw("cuda", step)


@pytest.mark.gpu
def test_xgrammars_cuda_source_builds_through_load_inline(monkeypatch):
    from torch.utils import cpp_extension

    # As xgrammar does before it loads.
    monkeypatch.setattr(cpp_extension, "COMMON_NVCC_FLAGS", ["--expt-relaxed-constexpr"])
    source = (installed("xgrammar") / "kernels" / "apply_token_bitmask_inplace_cuda.cu").read_text()
    flags = ["-O3", "-std=c++17", "--threads", "4", "-use_fast_math"]
    op_builder.load_inline(
        "xgrammar", [], [source], extra_cflags=["-O3"], extra_cuda_cflags=flags, with_cuda=True, is_python_module=False
    )
    theirs, mask = (
        torch.randn(3, 4096, device="cuda").half(),
        torch.randint(-(2**31), 2**31, (3, 128), device="cuda").int(),
    )
    op_builder.ops.apply_token_bitmask_inplace(ours := theirs.clone(), mask)
    torch.ops.xgrammar.apply_token_bitmask_inplace_cuda(theirs, mask, None)
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(
    "file", ["fused_adam.py", "fused_lamb.py", "quantizer.py", "transformer.py", "random_ltd.py", "cpu/cpu_lion.py"]
)
def test_its_other_builders_describe_their_sources(file):
    for builder in moved(file):
        plan = specify.spec(builder()).plan
        assert plan.sources and all(Path(plan.path(ref)).exists() for ref in plan.sources)


@pytest.mark.parametrize("file", ["xpu/fused_adam.py", "xpu/cpu_adam.py"])
def test_its_xpu_builders_describe_their_sources(file):
    (builder,) = moved(file)
    plan = specify.spec(builder()).plan
    assert plan.backend == "xpu" and plan.cxx_flags == plan.device_flags
    assert all(Path(plan.path(ref)).exists() for ref in plan.sources)


@pytest.mark.toolchains
def test_an_xpu_builder_with_deepspeeds_flags_runs():
    require_toolchain("xpu")

    class Fill(deepspeed.SYCLOpBuilder):
        NAME = "deepspeed_fill"

        def generated_sources(self):
            kernel = """#include <op_builder/sycl.h>
            float scale();
            void fill(op_builder::TensorView x) {
              op_builder::stream(x).single_task([p = x.data<float>(), by = scale()] { *p = VALUE * by; });
            }"""
            return {"frontend.cpp": "float scale() { return VALUE; }", "kernel.dp.cpp": kernel}

        def schemas(self):
            return ["fill(Tensor(a!) x) -> ()"]

        def cxx_args(self):
            return [*super().cxx_args(), "-fsycl -fsycl-targets=spir64", deepspeed.cpp_standard(), "-DVALUE=3"]

    Fill().load().fill(x := torch.zeros(1))
    assert x.item() == 9


def test_torchs_version_and_cpp_extension_come_only_when_they_are_used():
    code = """
    import sys
    from op_builder import deepspeed
    class Plain(deepspeed.CPUOpBuilder):
        def sources(self): return []
    print("torch" in sys.modules, f"{deepspeed.TORCH_MAJOR}.{deepspeed.TORCH_MINOR}")
    import torch
    class Op(Plain):
        def include_paths(self): return [torch.utils.cpp_extension.include_paths()[i] for i in (0,)]
    print(len(Op().include_paths()))
    """
    assert run_python(code).stdout.split() == ["False", ".".join(torch.__version__.split(".")[:2]), "1"]


def test_filter_ccs_narrows_the_targets():
    class Recent(deepspeed.CUDAOpBuilder):
        NAME = "recent"

        def sources(self):
            return ["a.cu"]

        def filter_ccs(self, ccs):
            return [cc for cc in ccs if int(cc[0]) >= 8]

    with options.override(targets="7.5 8.6 9.0+PTX"):
        plan = specify.spec(Recent()).plan
    assert (plan.targets, plan.defines) == (("8.6", "9.0+PTX"), ("BF16_AVAILABLE",))
    with options.override(targets="7.5"), pytest.raises(Unavailable, match=r"supports none of 7\.5"):
        specify.spec(Recent()).vet()


def test_the_helpers_follow_the_level_that_is_built():
    builder = deepspeed.TorchCPUOpBuilder("helpers")
    for level, width in (("baseline", "-D__SCALAR__"), ("avx2", "-D__AVX256__"), ("avx512", "-D__AVX512__")):
        with options.override(targets=level):
            assert builder.simd_width() == width and "native" not in builder.cpu_arch()
    with pytest.warns(op_builder.OpBuilderWarning, match="careful"):
        builder.warning("careful")
    assert builder.error_log == "careful" and builder.strip_empty_entries(["", "-g"]) == ["-g"]


def test_deepspeed_does_not_take_op_builder_for_its_own():
    installed("deepspeed")
    code = "from deepspeed.ops.op_builder import CPUAdamBuilder as B; print(B.__mro__[-3].__module__)"
    assert run_python(code, DS_ACCELERATOR="cpu").stdout.endswith("deepspeed.ops.op_builder.builder")
