"""NVRTC as an engine: what it can compile, what the cache follows, its errors, and ending it."""

import gc
import json
import os
import random
import re
import signal
import threading
import zipfile
from pathlib import Path

import pytest
import torch

import op_builder
from op_builder import options
from op_builder.accelerator import nvrtc
from op_builder.build.rtc import pool
from op_builder.cli import main
from tests.device.support import AXPY, axpy, device_op, machine_code
from tests.support import is_running, require, run_python, start_python, unique_name, wait_until

# The preprocessor doubles this forty times.
RUNAWAY = "#define M0 1\n" + "".join(f"#define M{n + 1} M{n}+M{n}\n" for n in range(40)) + "#if M40\n#endif\n" + AXPY


@pytest.fixture(autouse=True)
def no_programs(monkeypatch):
    monkeypatch.setenv("PATH", "/no/programs")


def builds(capsys):
    return capsys.readouterr().err.count("op-builder: building")


def test_a_hit_needs_no_nvrtc_and_starts_no_process(monkeypatch, capsys):
    builder = axpy()
    assert "comes from a compile" in builder.explain()
    path = builder.build()
    monkeypatch.setenv("CXXFLAGS", "-O1")
    monkeypatch.setattr(pool, "_take", None)
    assert builder.build() == path and builds(capsys) == 1
    assert "device op for cuda 9.0\ncomes from cache" in builder.explain() and "NVRTC for 9.0" in builder.explain()
    monkeypatch.setattr(nvrtc, "_roots", list)
    assert builder.build() == path
    with pytest.raises(
        op_builder.Unavailable, match=r"(?s)no NVRTC .*Run `pip install 'nvidia-cuda-nvrtc(-cu12)?==1\d\.\d\.\*'`"
    ):
        axpy().build()


def test_after_any_edit_the_cache_gives_what_a_clean_build_gives(tmp_path, capsys):
    """Headers come by plain, computed, forced and probed includes, and new ones hide old ones."""
    source = """#include "plain.h"
#define TEXT(x) #x
#define NAMED(x) TEXT(x.h)
#include NAMED(computed)
#if __has_include("probed.h")
#include "probed.h"
#else
#define PROBED 0
#endif
__global__ void k(int* out) { out[0] = PLAIN, out[1] = COMPUTED, out[2] = PROBED, out[3] = FORCED, out[4] = other(); }
"""
    root, name, draw = tmp_path / "a b", unique_name(), random.Random(1)

    def write(path, number):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        text = (
            f"#define {Path(path).stem.upper()} {number}\n"
            if path.endswith(".h")
            else f"__device__ int other() {{ return {number}; }}"
        )
        (root / path).write_text(text)

    def builder():
        more = {"include_paths": ["first"], "nvcc_args": ["-isystem", "second", "-include", "forced.h"]}
        return device_op("", ["k"], name=name, root=root, sources=["other.cu", "src/op.cu"], **more)

    always = ["second/plain.h", "second/computed.h", "forced.h", "other.cu"]
    sometimes = [f"{folder}/{stem}.h" for folder in ("src", "first") for stem in ("plain", "computed", "probed")]
    for path in [*always, "src/unrelated.h", "first/unrelated.h"]:
        write(path, 1)
    (root / "src/op.cu").write_text(source)
    seen = {machine_code(builder())}
    for step, path in enumerate(draw.sample([*always, *sometimes, *sometimes], 16), 2):
        (root / path).unlink() if path in sometimes and (root / path).exists() else write(path, step)
        seen.add(cached := machine_code(builder()))
        with options.override(cache_dir=tmp_path / f"clean{step}"):
            assert cached == machine_code(builder()), path
    builds(capsys)
    write("src/unrelated.h", 2)
    root = root.rename(tmp_path / "moved")
    assert machine_code(builder()) == cached and builds(capsys) == 0 and len(seen) > 8


def test_what_kernels_take_for_granted_is_there(capsys):
    headers = "cstdint stdint.h cstddef cfloat climits cmath math.h cassert cstdio cuda.h cuda_runtime.h cuda_fp16.h cuda_bf16.h"
    source = "".join(f"#include <{name}>\n" for name in headers.split())
    source += """typedef unsigned int uint32_t, uint;
static_assert(sizeof(__int128_t) == 16 && sizeof(ushort) == 2);
static_assert(FLT_MAX == 3.40282347e38f && -INFINITY < -FLT_MAX && INT64_MIN < 0 && sizeof(std::uintptr_t) == 8 && N == 4 && FAST);
static_assert(FROM_FLAG == 2 && __cplusplus > 201703);
__global__ void k(op_builder::bfloat16* x, half* y) { assert(x); printf("%f", NAN + M_PI); atomicAdd(x, __shfl_xor_sync(~0u, *x, 1)); }
"""
    flags = [
        "-O3",
        "--use_fast_math",
        "-Xcompiler",
        "-Wall",
        "--expt-relaxed-constexpr",
        "-Xptxas -v",
        "-D",
        "FROM_FLAG=2",
        "-std=c++20",
        "-lineinfo",
    ]
    with options.override(verbose=True):
        device_op(source, "k", nvcc_args=flags, defines={"N": 4, "FAST": None}).build()
    assert "registers" in (shown := capsys.readouterr().err) and "warning" not in shown


def test_cub_and_libcudacxx_or_else_the_name_of_their_package(monkeypatch):
    require("cccl" in nvrtc.require().headers, "CCCL's headers")
    source = """#include <cub/warp/warp_reduce.cuh>
#include <cuda/std/limits>
__global__ void k(int* x) {
  __shared__ cub::WarpReduce<int>::TempStorage room;
  *x = cub::WarpReduce<int>(room).Sum(cuda::std::numeric_limits<int64_t>::digits);
}"""
    assert machine_code(device_op(source, ["k"]))
    found = nvrtc.require()
    monkeypatch.setattr(nvrtc, "locate", lambda: found._replace(headers={}))
    for header, package in [
        ("cub/warp/warp_reduce.cuh", "cccl"),
        ("cuda/std/limits", "cccl"),
        ("cuda_fp16.h", "runtime"),
        ("crt/mma.h", "crt"),
    ]:
        with pytest.raises(
            op_builder.CompileError,
            match=rf"{header} is in a package .* `pip install 'nvidia-cuda-({package}|nvcc-cu12)",
        ):
            axpy(f"#include <{header}>\n{AXPY}").build()


@pytest.mark.parametrize(
    ("source", "kernels", "message"),
    [
        ("__global__ void outer() { k<<<1, 1>>>(); }", {}, "device code only. Put `#ifndef __CUDACC_RTC__` round"),
        ("__global__ void waits() { cudaDeviceSynchronize(); }", {}, "device code only"),
        ("void host(void** at) { cudaMalloc(at, 4); }", {}, "device code only"),
        ("inline void host() { throw 1; }", {}, "device code only"),
        ("#include <curand_kernel.h>", {}, "return 'nvidia-curand'"),
        ("__global__ void bad(half* x) {}", {}, "Include <cuda_fp16.h>"),
        ("#include <cuda_fp16.h>\nfloat f(op_builder::half x) { return __half2float(x); }", {}, "name '__half'"),
        ("#include <cuda_bf16.h>\nfloat f(op_builder::bfloat16 x) { return __hmul(x, x); }", {}, "name '__half'"),
        ("template <int WIDTH> void f() {}", {}, "WIDTH is one of the op's macros"),
        ("#include <vector>", {}, "<vector> is for the host"),
        ("#include <cute/tensor.hpp>", {}, "pip_packages.. return 'nvidia-cutlass'"),
        ("static_assert(std::is_same_v<int, int>);", {}, "Include the standard header"),
        ("#include <torch/extension.h>", {}, "device code only"),
        ("#include <op_builder/tensor.h>", {}, "device code only"),
        ("#include <atomic>", {}, "use <cuda/std/atomic>"),
        ("", {"z": "missing"}, "gives 'z' the name 'missing', which is not one __global__ function"),
        ("__device__ void helper() {}", {"a": "helper"}, "gives 'a' the name 'helper'"),
        ("__device__ int variable;", {"z": "variable"}, "gives 'z' the name 'variable'"),
        ("template <class E> __global__ void t(E*) {}", {"t": "t"}, "gives 't' the name 't'.* needs its arguments"),
        ("__global__ void k(int) {}", {}, "gives 'k' the name 'k'"),
        (
            "\n__global__ void bad() { oops; }",
            {"bad": "bad"},
            r'^generated/op.cu\(3\): error: identifier "oops"(?!.*device_kernels)',
        ),
    ],
)
def test_an_error_names_the_cause_and_the_fix(source, kernels, message):
    with pytest.raises(op_builder.CompileError, match=f"(?s){message}") as caught:
        device_op(f"__global__ void k() {{}}\n{source}\n", {"k": "k", **kernels}, defines={"WIDTH": 4}).build()
    assert re.search("error|fatal", Path(str(caught.value).rpartition("The full log is ")[2]).read_text())


def test_a_byte_order_mark(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/op.cu").write_text(f'#include "beside.h"\n{AXPY}', encoding="utf-8-sig")
    (tmp_path / "src/beside.h").write_text("#pragma once\n")
    builder = axpy("", root=tmp_path, sources=["src/op.cu"])
    assert machine_code(builder) == machine_code(axpy(f"\ufeff{AXPY}")) == machine_code(axpy())
    (tmp_path / "src/beside.h").write_text("#pragma once\n", encoding="utf-8-sig")
    with pytest.raises(op_builder.CompileError, match="beside.h starts with a byte order mark"):
        builder.build()


def test_targets_and_flags_that_nvrtc_does_not_know(capsys):
    with (
        options.override(targets="3.5 9.0"),
        pytest.raises(op_builder.Unavailable, match="NVRTC .* cannot build for 3.5. Use"),
    ):
        axpy().build()
    with zipfile.ZipFile(axpy(default_targets="3.5 8.0 9.0+PTX").build()) as archive:
        assert archive.namelist() == ["kernels.json", "8.0.cubin", "9.0.cubin", "9.0.ptx"]
    assert "cannot build for 3.5; left out" in capsys.readouterr().err
    with pytest.raises(op_builder.CompileError, match="(?s)--keep.*fewer flags than nvcc"):
        axpy(nvcc_args=["--keep"]).build()


@pytest.mark.parametrize(
    "flags",
    [["-Xptxas", "-v,-maxrregcount=24"], ["--ptxas-options=-v,-maxrregcount,24"], ["-Xptxas=-v -maxrregcount 24"]],
)
def test_each_of_a_list_of_options_reaches_ptxas(flags, capsys):
    with options.override(verbose=True):
        axpy(nvcc_args=flags).build()
    assert "24 of maxrregcount option" in capsys.readouterr().err


def test_dump_ir_and_debug():
    with options.override(dump_ir=True, debug=True, host_only=True):
        folder = axpy().build().parent / "ir"
    assert ".debug_info" in (folder / "9.0.ptx").read_text() and "op.cu" in (folder / "program.cu").read_text()


def busy_workers():
    return [each._pid for each in pool._running - set(pool._idle) if each._architectures]


@pytest.mark.parametrize("targets", ["9.0", "8.0 9.0"])
def test_a_timeout_and_ctrl_c_end_a_runaway_compile(targets):
    with options.override(build_timeout=0.2), pytest.raises(op_builder.CompileError, match="took over 0.2 s"):
        axpy(RUNAWAY, default_targets=targets).build()
    pids, previous = [], signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupt():
        wait_until(lambda: pids.extend(busy_workers()) or pids)
        os.kill(os.getpid(), signal.SIGINT)

    gc.disable()  # Python ignores a KeyboardInterrupt in a weak reference's callback
    try:
        with options.override(build_timeout=60), pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            axpy(RUNAWAY, default_targets=targets).build()
    finally:
        gc.enable()
        signal.signal(signal.SIGINT, previous)
    assert pids and not any(map(is_running, pids)) and not busy_workers()
    assert axpy().build().exists()


def test_nvrtc_dies_with_its_parent_although_that_has_forked():
    code = f"""
        import os, time
        from op_builder.accelerator import nvrtc
        from op_builder.build.rtc import pool
        nvrtc._torch_major = lambda: None
        with pool.worker(nvrtc.require()) as worker:
            worker.architectures(float("inf"))
            if not (child := os.fork()):
                time.sleep(100)
            print(worker._pid, child, flush=True)
            worker.compile(pool.Job(os.environ["OP_BUILDER_CACHE_DIR"], b"a.cu", {RUNAWAY.encode()!r}, [], [], {{}}), float("inf"))
    """
    with start_python(code) as parent:
        worker, child = map(int, parent.stdout.readline().split())
        parent.kill()
        try:
            wait_until(lambda: not is_running(worker))
        finally:
            os.kill(child, signal.SIGKILL)


def test_a_worker_that_left_is_replaced_and_a_crash_is_an_error(monkeypatch):
    axpy().build()
    monkeypatch.setattr(pool.Worker, "has_ended", False)
    for each in pool._idle:
        os.kill(each._pid, signal.SIGKILL)
    assert axpy().build().exists()
    receive = pool.Worker._receive

    def crash(worker, deadline):
        if worker._architectures:
            os.kill(worker._pid, signal.SIGSEGV)
        return receive(worker, deadline)

    monkeypatch.setattr(pool.Worker, "_receive", crash)
    with pytest.raises(op_builder.CompileError, match="NVRTC crashed"):
        axpy(RUNAWAY).build()
    monkeypatch.setattr(pool, "_idle", [])
    monkeypatch.setattr(pool.sys, "executable", "/no/python")
    with pytest.raises(op_builder.Unavailable, match="'/no/python' did not start"):
        axpy().build()


def test_tuning_variants_compile_at_once(fake, monkeypatch):
    together, compile = threading.Barrier(3, timeout=30), pool.Worker.compile
    fake.is_running = False
    builder = op_builder.tuning.autotune("axpy", space={"N": range(4)}, features=lambda y, x, a: {"size": 1})(
        type(axpy())
    )()
    ops = builder.load()
    monkeypatch.setattr(pool.Worker, "compile", lambda *args: (together.wait(), compile(*args))[1])
    with options.override(parallel_workers=3, bench_warmup=1, bench_repeat=1):
        ops.axpy(torch.ones(1), torch.ones(1), 1.0)
    assert "stored winner for" in builder.explain() and "dropped" not in builder.explain()


def install(root, version, libraries, *headers):
    major = version.partition(".")[0]
    names = [f"{libraries}/libnvrtc.so.{major}", f"{libraries}/libnvrtc-builtins.so.{version}"] if libraries else []
    for name in [*names, *headers]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"#define CUDART_VERSION {major}000\n")


def test_nvrtc_is_found_in_each_layout_for_torchs_version_of_cuda(tmp_path, monkeypatch):
    pip, conda, toolkit, target = tmp_path / "site/nvidia", tmp_path / "conda", tmp_path / "toolkit", nvrtc._TARGET
    install(pip / "cuda_nvrtc", "12.8", "lib")
    install(pip / "cuda_runtime", "12.8", None, "include/cuda_runtime_api.h")
    install(conda, "13.1", "lib", f"{target}/include/cuda_runtime_api.h", f"{target}/include/cccl/cub/version.cuh")
    install(toolkit, "12.4", "lib64", "include/cuda_runtime_api.h", "include/cub/version.cuh")
    roots = nvrtc._roots
    monkeypatch.setattr(nvrtc, "_roots", lambda: [each for each in roots() if each.folder.startswith(str(tmp_path))])
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("CONDA_PREFIX", str(conda))

    def found(cuda):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        located = nvrtc.require()
        return located.version, located.reason, [os.path.relpath(each, tmp_path) for each in located.include_dirs]

    assert found("12.8") == ("12.8", "pip", ["site/nvidia/cuda_runtime/include"])
    monkeypatch.setenv("CUDA_HOME", str(toolkit))
    assert found("12.8") == ("12.4", "CUDA_HOME", ["toolkit/include"])
    assert found("13.0") == ("13.1", "CONDA_PREFIX", [f"conda/{target}/include", f"conda/{target}/include/cccl"])
    before = nvrtc.require().digest()
    (conda / f"{target}/include/cccl/cub/version.cuh").write_text("newer")
    assert nvrtc.require().digest() != before
    with pytest.raises(op_builder.Unavailable, match="NVRTC 13.1 .* from CONDA_PREFIX, does not load"):
        axpy().build()
    with pytest.raises(op_builder.Unavailable, match="(?s)no NVRTC of CUDA 14 .*passed over NVRTC 12.4"):
        found("14.0")


def test_the_report_shows_nvrtc(capsys):
    assert not main(["report", "--json"])
    shown, found = json.loads(capsys.readouterr().out)["nvrtc"], nvrtc.require()
    assert (shown["library"], shown["headers"]) == (found.library, found.headers)
    assert not main(["report"]) and f"{found}, chosen by" in capsys.readouterr().out


def test_a_program_that_ends_beside_an_idle_helper_is_not_warned():
    code = """
    import os
    from op_builder.build.rtc import pool
    from tests.device.support import axpy
    os.register_at_fork(before=lambda kept=pool: None)  # Python empties a module that is still held at its end
    axpy().build()
    """
    done = run_python(code, PYTHONWARNINGS="always::ResourceWarning")
    assert "building" in done.stderr and "ResourceWarning" not in done.stderr
