"""The hardware is faked, at the files and libraries where the drivers show it."""

import os
import subprocess

import pytest
import torch

import op_builder
from op_builder.accelerator import backend, cpu, nvml, rocm, xpu
from tests.support import run_python

pytestmark = pytest.mark.core
BUILDS = {"cpu": {}, "cuda": {"cuda": "13.0"}, "rocm": {"hip": "6.2.41134"}, "xpu": {"xpu": "20250302"}}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(build, *devices):
        for name in ("cuda", "hip", "xpu"):
            monkeypatch.setattr(torch.version, name, BUILDS[build].get(name), raising=False)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
        gpus = [["GPU-aa", "8.0"], ["GPU-bb", "9.0"]] * ("cuda" in devices)
        monkeypatch.setattr(nvml, "facts", lambda: {"driver": "13.0", "gpus": gpus})
        monkeypatch.setattr(rocm, "TOPOLOGY", str(tmp_path / "nodes"))
        monkeypatch.setattr(xpu, "DRM", str(tmp_path / "drm"))
        for node, version in enumerate([0, 90010, 110000] * ("rocm" in devices)):
            (tmp_path / f"nodes/{node}").mkdir(parents=True)
            (tmp_path / f"nodes/{node}/properties").write_text(f"simd_count 4\ngfx_target_version {version}\n")
        (tmp_path / "drm/renderD128/device").mkdir(parents=True)
        (tmp_path / "drm/renderD128/device/vendor").write_text("0x8086\n" if "xpu" in devices else "0x1002\n")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    return make


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("devices", [(), ("cuda",), ("rocm",), ("xpu",), ("cuda", "rocm", "xpu")])
def test_the_accelerator_is_torchs_if_it_has_a_device(machine, build, devices):
    machine(build, *devices)
    assert op_builder.get_accelerator().name == (build if build in devices else "cpu")


@pytest.mark.parametrize("name", ["cuda", "rocm", "xpu"])
def test_without_a_toolkit_it_is_still_detected_and_a_build_says_what_to_install(machine, monkeypatch, name):
    machine(name, name)
    real = os.access
    monkeypatch.setattr(
        os, "access", lambda path, mode: not str(path).endswith(("nvcc", "clang++", "icpx")) and real(path, mode)
    )
    assert op_builder.get_accelerator().name == name
    with pytest.raises(
        op_builder.Unavailable, match=rf"(?s)no {name} compiler was found.*a usual folder.*Install.*_HOME"
    ):
        backend(name).toolchain()


def test_the_override(machine):
    machine("cuda", "cuda")
    op_builder.set_accelerator("CPU")
    assert op_builder.get_accelerator().name == "cpu"
    with pytest.raises(op_builder.OpBuilderError, match="'tpu'; expected one of"):
        op_builder.set_accelerator("tpu")
    op_builder.set_accelerator(None)
    assert op_builder.get_accelerator().name == "cuda"


@pytest.mark.parametrize(
    ("name", "variables", "expected"),
    [
        ("cuda", {}, "8.0 9.0"),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "0"}, "9.0"),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "8.0"),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "GPU-a"}, "8.0"),
        ("cuda", {"CUDA_VISIBLE_DEVICES": ""}, ""),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "-1,0"}, ""),
        ("rocm", {}, "gfx90a gfx1100"),
        ("rocm", {"HIP_VISIBLE_DEVICES": "1"}, "gfx1100"),
        ("rocm", {"ROCR_VISIBLE_DEVICES": "1", "HSA_OVERRIDE_GFX_VERSION": "10.3.0"}, "gfx1030"),
    ],
)
def test_visible_devices(machine, monkeypatch, name, variables, expected):
    machine(name, name)
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert backend(name).devices() == tuple(expected.split())


def test_nvml_is_read_through_its_c_interface(tmp_path):
    (tmp_path / "nvml.cpp").write_text("""#include <cstring>
    extern "C" {
    int nvmlInit_v2() { return 0; }
    int nvmlShutdown() { return 0; }
    int nvmlDeviceGetCount_v2(unsigned* count) { *count = 1; return 0; }
    int nvmlSystemGetCudaDriverVersion_v2(int* version) { *version = 12080; return 0; }
    int nvmlDeviceGetHandleByIndex_v2(unsigned, void**) { return 0; }
    int nvmlDeviceGetCudaComputeCapability(void*, int* major, int* minor) { *major = 12, *minor = 1; return 0; }
    int nvmlDeviceGetUUID(void*, char* uuid, unsigned) { strcpy(uuid, "GPU-1"); return 0; }
    }""")
    subprocess.run(["c++", "-shared", "-fPIC", "nvml.cpp", "-o", "libnvidia-ml.so.1"], cwd=tmp_path, check=True)
    done = run_python("from op_builder.accelerator import nvml; print(nvml._ask())", LD_LIBRARY_PATH=tmp_path)
    assert done.stdout == str({"driver": "12.8", "gpus": [["GPU-1", "12.1"]]})


def test_the_kernels_cpu_features_agree_with_py_cpuinfo():
    theirs = {flag.replace("_", "") for flag in cpu.description()["flags"]}
    needed = {"avx2", "fma", "avx512f", "avx512bw", "asimd", "sve"}
    assert cpu.features() & needed == theirs & needed


def test_importing_and_describing_touch_nothing(tmp_path):
    done = run_python(
        """
        import os, sys
        events, before = [], dict(os.environ)
        def watch(event, args):
            writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
            if writes or event in ("subprocess.Popen", "os.mkdir", "ctypes.dlopen"):
                events.append((event, args))
        sys.dont_write_bytecode = True
        import ctypes
        sys.addaudithook(watch)
        import op_builder
        class Op(op_builder.CUDAOpBuilder):
            NAME = "op"
        Op()
        print(events, "torch" in sys.modules, before == os.environ)
        """
    )
    assert done.stdout == "[] False True"


@pytest.mark.gpu
def test_detection_and_a_load_leave_fork_working(kernel):
    done = run_python(
        kernel.script("""
        print(op_builder.get_accelerator().name, *op_builder.get_accelerator().devices())
        ops = kernel_op("__global__ void k(float* x) { *x = 3; } void f(TensorView x) { k<<<1, 1>>>(x.data<float>()); }",
                        "f(Tensor(a!) x) -> ()", base=op_builder.CUDAOpBuilder, file="op.cu").load()
        sys.stdout.flush()
        if os.fork() == 0:
            ops.f(x := torch.zeros(1, device="cuda"))
            print(int(x), flush=True)
            os._exit(0)
        os.wait()
        """)
    )
    assert done.stdout.split() == ["cuda", "{}.{}".format(*torch.cuda.get_device_capability()), "3"]
