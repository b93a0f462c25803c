"""BuildExtension in the place of torch's, for ordinary extensions."""

import shutil
import sys

import pytest
from elftools.elf.elffile import ELFFile

from tests.support import require_cuda_torch, require_toolchain
from tests.wheels.package import RUN, Package, call, module

MACROS = (
    "NDEBUG __OPTIMIZE__ __cplusplus _OPENMP Py_LIMITED_API TORCH_API_INCLUDE_EXTENSION_H TORCH_EXTENSION_NAME A B C D"
)
SHOWS_MACROS = '"s", ' + ' " " '.join(f"TEXT({name})" for name in MACROS.split())
COUNTER = "inline int& counter() { static int count; return count; }\n"
VARIED = """
CppExtension("pkg.by_compiler", ["csrc/macros.cpp"], define_macros=[("A", None), ("B", '"two words"'), ("D", 4)],
             undef_macros=["NDEBUG"], extra_compile_args={"cxx": ["-DC=3", "-fopenmp", "-std=c++2b"], "nvcc": ["-DC=4"]}),
CppExtension("pkg.limited", ["csrc/macros.cpp"], py_limited_api=True, extra_compile_args=["-O0", "-UD"], define_macros=[("D", 1)]),
CppExtension("top", ["csrc/language.c"], runtime_library_dirs=["$ORIGIN/lib"], libraries=["m"]),
CppExtension("pkg.linked", ["csrc/linked.cpp"], include_dirs=[os.path.abspath("include")], extra_objects=["seven.o"],
             extra_link_args=["-s", "-Wl,--version-script=exports.map"]),
CppExtension("pkg.one", ["csrc/counts.cpp", "csrc/name.cpp"]), CppExtension("pkg.two", ["csrc/counts.cpp", "csrc/name.cpp"]),
setuptools.Extension("pkg.bare", ["csrc/macros.cpp"], extra_compile_args={"cxx": []}),
"""
VARIED_FILES = {
    "csrc/macros.cpp": module(SHOWS_MACROS),
    "csrc/language.c": module("\"i\", (int)sizeof('a')"),
    "csrc/linked.cpp": module('"is", seven(), __FILE__[0] == \'/\' ? "" : __FILE__', '#include "seven.h"\nint hidden;'),
    "csrc/counts.cpp": module('"is", ++counter(), name()', COUNTER + "const char* name();"),
    # Only the compiler can tell that this one depends on its extension's name.
    "csrc/name.cpp": "#define TEXT_OF(x) #x\n#define TEXT(x) TEXT_OF(x)\n#include TEXT(name.h)",
    "csrc/name.h": "const char* name() { return TEXT(TORCH_EXTENSION_NAME); }",
    "include/seven.h": 'extern "C" int seven();',
    "seven.c": "int seven(void) { return 7; }",
    "exports.map": "{ global: PyInit_*; local: *; };",
}
USES_ALL = """import ctypes, pkg, top
from pkg import by_compiler, limited, linked, one, two
print(by_compiler.get(), limited.get(), top.get(), linked.get()[0], one.get(), two.get(), hasattr(ctypes.CDLL(linked.__file__), "hidden"))
print(linked.get()[1])"""


def dynamic_tags(path):
    with open(path, "rb") as file:
        tags = list(ELFFile(file).get_section_by_name(".dynamic").iter_tags())
    return sorted(getattr(tag, name) for tag in tags for name in ("needed", "rpath", "runpath") if hasattr(tag, name))


def compiled(compiler):
    """The names of the package's own sources, once for each time that they were compiled."""
    words = (line.partition(" -c ")[2].split()[0] for stage in ("compile", "other") for line in compiler.lines(stage))
    return sorted(word.rpartition("/")[2] for word in words if "/csrc/" in word and "/light/" not in word)


@pytest.mark.core
@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "environment"),
    [("", {}), ("use_ninja=False, no_python_abi_suffix=True", {"CFLAGS": "-DD=5", "CXXFLAGS": "-O1 -DA=6"})],
)
def test_the_wheel_is_the_one_that_torch_builds(tmp_path, given, environment):
    results = []
    for prefix in ((), RUN):
        root, site = tmp_path / f"project{len(prefix)}", tmp_path / f"site{len(prefix)}"
        made = Package(
            root, VARIED, VARIED_FILES, f"BuildExtension.with_options({given})", tools="torch.utils.cpp_extension"
        )
        call("cc", "-fPIC", "-c", "seven.c", cwd=root)
        wheel = made.unpacked_wheel(site, prefix=prefix, **environment)
        assert bool(list(root.glob("build/temp*/**/*.o"))) == (not prefix)
        code = f"import sys; sys.modules['op_builder'] = None\n{USES_ALL}"
        values, _, file = call(sys.executable, "-c", code, cwd=site).stdout.partition("\n")
        tags = {path.name: dynamic_tags(path) for path in site.rglob("*.so")}
        results.append((wheel, values, tags, file if given else ""))
    assert results[1] == results[0]
    assert results[1][1].endswith(f" {4 if given else 1} 7 (1, 'one') (2, 'two') False") and file == "csrc/linked.cpp\n"
    assert str(tmp_path).encode() not in next(site.glob("pkg/linked*.so")).read_bytes()


def two_extensions(root, **more):
    files = {f"csrc/{name}.cpp": module('"i", shared() + VALUE', "int shared();") for name in ("op", "op_b")}
    files["csrc/shared.cpp"] = "int shared() { return 10; }"
    listed = "CppExtension('pkg.{0}', ['csrc/{0}.cpp', 'csrc/shared.cpp'], define_macros=[('VALUE', 1)]),"
    return Package(root, listed.format("op") + listed.format("op_b"), files, **more)


BOTH = "from pkg import op, op_b; print(op.get(), op_b.get())"


def test_extensions_compile_side_by_side_each_source_once_and_not_again_from_another_folder(tmp_path, compiler):
    waits = 'touch "$here/{}"; for _ in $(seq 300); do [ -e "$here/{}" ] && break; sleep 0.1; done; [ -e "$here/{}" ] || exit 1'
    script = f'case "$*" in *op.cpp*) {waits.format("a", "b", "b")};; *op_b.cpp*) {waits.format("b", "a", "a")};; esac'
    (compiler.folder / "before").write_text(f'case "$*" in *" -c "*) {script};; esac')
    first = two_extensions(tmp_path / "first")
    said = first.setup("build", MAX_JOBS=4).stderr
    assert "op-builder: [1/4] " in said and "op_b.cpp (" in said
    before, links = compiled(compiler), len(compiler.lines("link"))
    assert before == ["op.cpp", "op_b.cpp", "shared.cpp"]
    assert not any(" -g " in line for line in compiler.lines())
    second = two_extensions(tmp_path / "second")
    assert "op-builder: pkg.op_b: 2 of 2 sources came from the cache" in second.setup("build").stderr
    second.unpacked_wheel(tmp_path / "site")
    assert (compiled(compiler), len(compiler.lines("link"))) == (before, links)
    assert call(sys.executable, "-c", BOTH, cwd=tmp_path / "site").stdout == "11 11\n"


@pytest.mark.slow
def test_another_machine_takes_the_binaries_from_the_remote_cache(tmp_path, compiler):
    remote = {"OP_BUILDER_REMOTE_CACHE": tmp_path / "remote", "OP_BUILDER_REMOTE_PUSH": 1}
    two_extensions(tmp_path / "first").setup("build", **remote)
    before, second = compiled(compiler), two_extensions(tmp_path / "second")
    second.unpacked_wheel(tmp_path / "site", OP_BUILDER_CACHE_DIR=tmp_path / "empty", PATH="/usr/bin:/bin", **remote)
    assert compiled(compiler) == before
    assert call(sys.executable, "-c", BOTH, cwd=tmp_path / "site").stdout == "11 11\n"


OVERRIDES = """
import shutil
class Custom(BuildExtension.with_options(no_python_abi_suffix=True)):
    def build_extensions(self):
        self.compiler.compiler_so.append("-DVALUE=1")
        super().build_extensions()
    def build_extension(self, ext):
        if ext.name == "pkg.second":
            with open("csrc/made.h", "w") as file:
                file.write("#define MADE 100")
            self._add_compile_flag(ext, "-DLATE=20")
        super().build_extension(ext)
        shutil.copy(self.get_ext_fullpath(ext.name), ext.name + ".copy")
    def get_ext_filename(self, name):
        return super().get_ext_filename(name).replace("first", "libfirst")
"""


def test_a_subclass_sees_each_extension_built_in_its_turn(tmp_path):
    second = "CppExtension('pkg.second', ['csrc/second.cpp'], libraries=['first'], library_dirs=['out/pkg'], runtime_library_dirs=['$ORIGIN'])"
    files = {
        "csrc/first.cpp": "int first() { return VALUE; }",
        "csrc/second.cpp": module('"i", first() + LATE + MADE', '#include "made.h"\nint first();'),
    }
    made = Package(tmp_path, f"CppExtension('pkg.first', ['csrc/first.cpp']), {second}", files, "Custom", OVERRIDES)
    assert "left to torch" not in made.setup("build", "--build-lib", "out").stderr
    assert (tmp_path / "pkg.first.copy").read_bytes() == (tmp_path / "out/pkg/libfirst.so").read_bytes()
    assert (
        call(sys.executable, "-c", "from pkg import second; print(second.get())", cwd=tmp_path / "out").stdout
        == "121\n"
    )


@pytest.mark.slow
def test_an_extension_may_link_an_earlier_one_and_an_optional_one_may_fail(tmp_path):
    extensions = """CppExtension('pkg.broken', ['csrc/broken.cpp'], optional=True), CppExtension('pkg.libfirst', ['csrc/first.cpp']),
    CppExtension('pkg.second', ['csrc/second.cpp'], libraries=['first'], library_dirs=['out/pkg'], runtime_library_dirs=['$ORIGIN']),
    setuptools.Extension('pkg.plain', ['csrc/plain.c'])"""
    files = {
        "csrc/broken.cpp": "mistake",
        "csrc/first.cpp": "int first() { return 1; }",
        "csrc/second.cpp": module('"i", first()', "int first();"),
        "csrc/plain.c": module("\"i\", (int)sizeof('a')"),
    }
    made = Package(tmp_path, extensions, files, "BuildExtension.with_options(no_python_abi_suffix=True)")
    for value in (1, 2):
        made.write("csrc/first.cpp", f"int first() {{ return {value}; }}")
        assert "broken.cpp:1" in made.setup("build", "--build-lib", "out").stderr
        code = "from pkg import second, plain; print(second.get(), plain.get())"
        assert call(sys.executable, "-c", code, cwd=tmp_path / "out").stdout == f"{value} 4\n"


def test_an_error_ends_the_other_extensions_and_has_no_traceback(tmp_path, compiler):
    compiler.hang()
    made = two_extensions(tmp_path / "project")
    made.write("csrc/op_b.cpp", "int x = missing;")
    said = made.setup("build", fails=True, MAX_JOBS=4).stderr
    assert "op_b.cpp:1:9: error" in said and "Traceback" not in said


def test_without_a_compiler_the_last_line_says_so(tmp_path):
    said = two_extensions(tmp_path).setup("build", fails=True, CXX="/missing/g++").stderr
    assert said.splitlines()[-1].startswith("error: no C++ compiler: CXX is '/missing/g++'")


PATCHES = """
import torch.utils.cpp_extension as theirs
write = theirs._write_ninja_file
theirs._write_ninja_file = lambda **given: write(**{**given, "post_cflags": [*given["post_cflags"], "-DVALUE=5"]})
"""
WRAPS = """
class Wraps(BuildExtension.with_options(use_ninja=False)):
    def build_extensions(self):
        inner = self.compiler._compile
        self.compiler._compile = lambda obj, src, ext, args, post, pp: inner(obj, src, ext, args, [*post, "-DVALUE=5"], pp)
        super().build_extensions()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("head", "command"), [(PATCHES, "BuildExtension"), (WRAPS, "Wraps")], ids=["ninja", "compile"])
def test_a_setup_that_rewrites_the_commands_is_left_to_torch(tmp_path, head, command):
    made = Package(tmp_path, "CppExtension('pkg.op', ['op.cpp'])", {"op.cpp": module()}, command, head)
    assert "pkg.op is left to torch's own tools: its setup.py replaces" in made.in_place().stderr
    assert made.printed("from pkg import op; print(op.get())") == "5"


@pytest.mark.slow
def test_an_editable_install_and_a_second_after_an_edit(tmp_path):
    made, site = two_extensions(tmp_path / "project"), tmp_path / "site"
    pip = sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-deps", "--upgrade", "--target", site
    for value, mode in ((20, "lenient"), (30, "strict")):
        made.write("csrc/shared.cpp", f"int shared() {{ return {value}; }}")
        call(*pip, f"--config-settings=editable_mode={mode}", "-e", made.root, cwd=tmp_path)
        code = f"import site; site.addsitedir({str(site)!r}); {BOTH}"
        assert call(sys.executable, "-c", code, cwd=tmp_path).stdout == f"{value + 1} {value + 1}\n"


CUDA = """#include <cuda_fp16.h>
#if !defined(__CUDA_NO_HALF_OPERATORS__) || defined(__CUDA_NO_HALF2_OPERATORS__) == defined(EDITED)
#error torch defines these, unless its list is edited
#endif
__device__ int other();
__global__ void kernel(int* out) { *out = other() + ONLY_NVCC; }
int launch(int* out) { kernel<<<1, 1>>>(out); return ONLY_NVCC; }
"""
CUDA_FILES = {
    "op.cpp": module('"i", launch((int*)PyLong_AsVoidPtr(PySys_GetObject("address")))', "int launch(int*);"),
    "kernel.cu": CUDA,
    "other.cu": "__device__ int other() { return 40; }",
}
WITH_DLINK = "CUDAExtension('pkg.op', ['op.cpp', 'kernel.cu', 'other.cu'], dlink=True, extra_compile_args={'nvcc': ['-dc', '-DONLY_NVCC=2']})"


@pytest.mark.slow
def test_cuda_sources_get_their_own_flags_the_stated_targets_and_a_device_link(tmp_path):
    require_cuda_torch()
    # torch adds -dlto, which needs a library that not every toolkit has.
    head = f"op = {WITH_DLINK}\nop.extra_compile_args['nvcc_dlink'].remove('-dlto')"
    head += "\nfrom torch.utils.cpp_extension import COMMON_NVCC_FLAGS as flags"
    head += "\nflags.remove('-D__CUDA_NO_HALF2_OPERATORS__')\nflags.append('-DEDITED')"
    Package(tmp_path, "op", CUDA_FILES, head=head).in_place(TORCH_CUDA_ARCH_LIST="8.0;9.0+PTX")
    library = next(tmp_path.glob("pkg/op*.so")).read_bytes()
    assert [code for code in (75, 80, 86, 90) if f"-arch sm_{code}".encode() in library] == [80, 90]


@pytest.mark.gpu
def test_a_cuda_extension_runs_on_the_visible_gpu(tmp_path):
    made = Package(tmp_path, WITH_DLINK, CUDA_FILES)
    assert "left to torch" not in made.in_place().stderr
    code = "import sys, torch; from pkg import op; x = torch.zeros(1, dtype=torch.int32, device='cuda')\n"
    assert made.printed(code + "sys.address = x.data_ptr(); print(op.get(), x.item())") == "2 42"


HIP_TORCH = "import torch\ntorch.version.hip = '6.2.41134'\ntorch.cuda._is_compiled = lambda: True\n"
TO_HIPIFY = """#include <cuda_runtime.h>
#if !defined(USE_ROCM) || !defined(__HIP_NO_HALF_OPERATORS__)
#error torch defines these
#endif
__global__ void kernel(int* out) { *out = ONLY_HIPCC; }
int launch(int* out, cudaStream_t stream) { kernel<<<1, 1, 0, stream>>>(out); return cudaGetLastError(); }
"""


@pytest.mark.toolchains
def test_under_a_rocm_torch_the_hipified_sources_are_built(tmp_path):
    """Empty libraries stand in for a ROCm torch's."""
    require_toolchain("rocm")
    files = {"site/sitecustomize.py": HIP_TORCH, "op.cpp": module('"i", 1'), "kernel.cu": TO_HIPIFY}
    files |= {f"site/lib{name}.so": "INPUT(-lc)" for name in ("c10_hip", "torch_hip")}
    extension = "CUDAExtension('pkg.op', ['op.cpp', 'kernel.cu'], library_dirs=['site'], extra_compile_args={'nvcc': ['-DONLY_HIPCC=2']})"
    done = Package(tmp_path, extension, files).in_place(site=tmp_path / "site", PYTORCH_ROCM_ARCH="gfx90a")
    assert "left to torch" not in done.stderr and "] kernel.hip" in done.stderr
    assert b"amdhsa--gfx90a" in next(tmp_path.glob("pkg/op*.so")).read_bytes()


SYCL = """#include <sycl/sycl.hpp>
int run() {
  sycl::queue queue;
  int* out = sycl::malloc_shared<int>(1, queue);
  queue.single_task([=] { *out = ONLY_SYCL; }).wait();
  return *out;
}"""
WITHOUT_XPU = """
op = SyclExtension('pkg.op', ['op.cpp', 'kernel.sycl'], extra_compile_args={'sycl': ['-DONLY_SYCL=9']})
op.libraries = [name for name in op.libraries if not name.endswith('_xpu')]
op.runtime_library_dirs = [os.environ['SYCL_HOME'] + '/lib']
"""


@pytest.mark.toolchains
def test_a_sycl_extension_runs_on_the_cpu(tmp_path):
    require_toolchain("xpu")
    head = "from op_builder import cpp_extension\ncpp_extension.SYCL_HOME = os.environ['SYCL_HOME']" + WITHOUT_XPU
    made = Package(tmp_path, "op", {"op.cpp": module('"i", run()', "int run();"), "kernel.sycl": SYCL}, head=head)
    assert "left to torch" not in made.in_place().stderr
    assert made.printed("from pkg import op; print(op.get())") == "9"


@pytest.mark.slow
def test_sources_beside_the_package_travel_in_the_wheel(tmp_path):
    builders = """import op_builder, pathlib
class Op(op_builder.CPUOpBuilder):
    NAME = "op"
    def sources(self): return ["../../csrc/op.cpp", "inside.cpp"]
    def include_paths(self): return [pathlib.Path(__file__).parents[2] / "include"]
    def source_args(self): return {"../../csrc/op.cpp": ["-DOWN=100"]}
"""
    files = {
        "setup.py": "import sys; sys.path.insert(0, 'src')\nimport op_builder, setuptools, pkg.builders as b\n"
        "setuptools.setup(name='pkg', version='1', package_dir={'': 'src'}, packages=['pkg'], "
        "ext_modules=[b.Op().builder()], cmdclass={'build_ext': op_builder.BuildExtension})",
        "src/pkg/__init__.py": "",
        "src/pkg/builders.py": builders,
        "src/pkg/inside.cpp": '#include "../../csrc/near.h"\nint inside() { return NEAR; }',
        "csrc/op.cpp": module('"i", OWN + FAR + inside()', "#include <far.h>\nint inside();"),
        "csrc/near.h": "#define NEAR 1",
        "include/far.h": "#define FAR 20",
    }
    made = Package(tmp_path / "project", "", files)
    made.unpacked_wheel(tmp_path / "bare/site", OP_BUILDER_BUILD_OPS=0)
    shutil.rmtree(made.root / "dist")
    made.unpacked_wheel(tmp_path / "prebuilt/site")
    shutil.rmtree(made.root)
    code = "from pkg.builders import Op; print(Op().load().get())"
    for name, jit in (("prebuilt", 0), ("bare", 1)):
        given = {"OP_BUILDER_JIT": jit, "OP_BUILDER_CACHE_DIR": tmp_path / "empty"}
        assert call(sys.executable, "-c", code, cwd=tmp_path / name / "site", **given).stdout == "121\n"


@pytest.mark.slow
@pytest.mark.parametrize("way", ["CPATH", "flag", "appended"])
def test_another_copy_of_a_header_that_torch_bundles_does_not_take_its_place(tmp_path, monkeypatch, way):
    other = tmp_path / "other"
    files = {"op.cpp": module('"i", 5', "#include <fmt/format.h>"), "other/fmt/format.h": "#error this is not torch's"}
    if way == "CPATH":
        monkeypatch.setenv("CPATH", str(other))
    flags = [f"-I{other}"] * (way == "flag")
    head = f"op = CppExtension('pkg.op', ['op.cpp'], extra_compile_args={flags})\n"
    made = Package(tmp_path, "op", files, head=head + f"op.include_dirs.append('{other}')" * (way == "appended"))
    assert "has another fmt/format.h than torch's" in made.in_place().stderr
    assert made.printed("from pkg import op; print(op.get())") == "5"


def test_an_extension_may_use_what_an_earlier_one_has_just_gained(tmp_path):
    extensions = """CppExtension('liba', ['a.cpp']), CppExtension('libb', ['b.cpp'], libraries=['a'], library_dirs=['out'],
        extra_link_args=['-Wl,--no-undefined', '-Wl,--version-script=exports'])"""
    command = "BuildExtension.with_options(no_python_abi_suffix=True)"
    made = Package(tmp_path, extensions, {"exports": "{ global: call; local: *; };"}, command)
    for name, number in (("first", 1), ("second", 2)):
        made.write("a.cpp", f"int {name}() {{ return {number}; }}")
        made.write("b.cpp", f'int {name}(); extern "C" int call() {{ return {name}(); }}')
        made.setup("build_ext", "--build-lib", "out")
        code = "import ctypes, torch; print(ctypes.CDLL('out/libb.so').call())"
        assert made.printed(code, LD_LIBRARY_PATH=tmp_path / "out") == str(number)


@pytest.mark.slow
def test_a_build_for_coverage_keeps_its_notes(tmp_path):
    extension = "CppExtension('pkg.op', ['op.cpp'], extra_compile_args=['--coverage'], extra_link_args=['--coverage'])"
    Package(tmp_path, extension, {"op.cpp": module('"i", 5')}).in_place()
    assert list(tmp_path.rglob("op.gcno"))
