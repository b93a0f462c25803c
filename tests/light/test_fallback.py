"""What light headers cannot do is built on torch's own, and what is the author's fault is reported without that."""

import shutil
import subprocess

import pytest
import torch

import op_builder
from op_builder import options
from op_builder.accelerator import runtime
from op_builder.engines import aten, build
from op_builder.errors import CompileError
from op_builder.light import headers
from tests.light.support import built_on_light_headers, needs_light_headers
from tests.support import define, require, require_toolchain, run_python, unique_name

pytestmark = needs_light_headers

HEAD = "#include <torch/extension.h>\n"
MODULE = '\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("f", &f); }\n'
PLAIN = HEAD + "int f(torch::Tensor x) { return x.dim(); }" + MODULE


class FellBack(Exception):
    pass


@pytest.fixture(autouse=True)
def asked_for(monkeypatch, cache):
    monkeypatch.setenv("OP_BUILDER_LIGHT_HEADERS", "1")


@pytest.fixture
def stops_at_fallback(monkeypatch):
    """A build on torch's headers takes a minute, so these tests end where it would start."""
    run = build.run

    def light_only(request, stamps, make=build.Build):
        if make is not aten.LightBuild:
            raise FellBack(make.keywords["optional"]["light_headers"]["reason"])
        return run(request, stamps, make)

    monkeypatch.setattr(build, "run", light_only)


def builder(text, root=None, name=None, base=op_builder.CPUOpBuilder, file="op.cpp", **members):
    members = {"cxx_args": ["-O0"], **members}
    return define(base, name or unique_name(), root, generated_sources={file: text}, **members)


def test_a_hit_needs_no_engine_and_explain_says_what_served(tmp_path, compiler):
    (tmp_path / "body.h").write_text("int f(torch::Tensor x) { return x.relu().dim(); }")
    op = builder(HEAD + '#include "body.h"' + MODULE, tmp_path, include_paths=["."])
    assert op.load().f(torch.ones(2, 2)) == 2
    assert "built on light headers" in op.explain()

    # Only the header names this operator, and the part that talks to Python is not compiled again.
    (tmp_path / "body.h").write_text("int f(torch::Tensor x) { return x.flatten().dim(); }")
    assert built_on_light_headers(module := op.load()) and module.f(torch.ones(2, 2)) == 1
    assert sum("python.cpp" in line for line in compiler.lines("")) == 1

    hit = f"""
        import sys, torch, op_builder
        class Op(op_builder.CPUOpBuilder):
            NAME, ROOT = {op.NAME!r}, {str(tmp_path)!r}
            generated_sources = lambda self: {op.generated_sources()!r}
            include_paths, cxx_args = lambda self: ["."], lambda self: ["-O0"]
        print(Op().load().f(torch.ones(2, 2)), [m for m in sys.modules if m.startswith(("op_builder.light", "op_builder.engines"))])
    """
    assert run_python(hit, OP_BUILDER_JIT=0).stdout == "1 []"

    with options.override(light_headers=False):
        assert "light headers" in op.explain() and "comes from a compile" in op.explain()


def test_a_missing_name_falls_back_as_a_whole_and_that_is_remembered(compiler, capsys):
    """The real ATen/core/TensorBase.h stands for the heavy headers here."""
    text = """#include <Python.h>
#include <ATen/core/TensorBase.h>
#define PYBIND11_MODULE
static PyObject* f(PyObject*, PyObject*) {
  return PyLong_FromLong(at::TensorBase().has_storage() + NUMBER);
}
static PyMethodDef methods[] = {{"f", f, METH_NOARGS, nullptr}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "op", nullptr, -1, methods};
PyMODINIT_FUNC C10_CONCATENATE(PyInit_, TORCH_EXTENSION_NAME)() { return PyModule_Create(&module); }
"""
    name = unique_name()
    op = builder(text, name=name, defines={"NUMBER": 1})
    assert op.load().f() == 1
    assert "do not serve" in capsys.readouterr().err
    assert "built on torch's own headers: light headers did not serve, since they lack has_storage" in op.explain()

    def light_compiles():
        return sum("-isystem light" in line and " -c " in line for line in compiler.lines())

    tried, compiles = light_compiles(), compiler.compiles
    assert tried == 1 and builder(text, name=name, defines={"NUMBER": 1}).load().f() == 1
    assert compiler.compiles == compiles
    edited = builder(text + "// edited", name=name, defines={"NUMBER": 2})
    assert edited.load().f() == 2 and light_compiles() == tried and "has_storage" in edited.explain()
    mended = builder(text.replace("has_storage", "defined"), name=name, defines={"NUMBER": 3})
    assert built_on_light_headers(module := mended.load()) and module.f() == 3


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (PLAIN + "TORCH_LIBRARY(space, m) {}", "they lack TORCH_LIBRARY"),
        ("#include <ATen/TensorIterator.h>\n" + PLAIN, "they lack ATen/TensorIterator.h"),
        ("#if 1\n#include <torch/library.h>\n#endif\n" + PLAIN, "they lack torch/library.h"),
        ("#define HEADER <torch/nn.h>\n#include HEADER\n" + PLAIN, "they lack torch/nn.h"),
        (HEAD + "int f() { return 1; }", "no PYBIND11_MODULE"),
        # These would compile, with other lines than under torch.
        (PLAIN + "#ifdef TORCH_LIBRARY_IMPL\n#endif", "asks the preprocessor about TORCH_LIBRARY_IMPL"),
        (PLAIN + "#define NEW (PY_MINOR_VERSION > 9)\n#if NEW\n#endif", "about PY_MINOR_VERSION"),
        (PLAIN + "#if __has_include(<ATen/cpu/vec/vec.h>)\n#endif", "about ATen/cpu/vec/vec.h"),
        (PLAIN + "#if SIZEOF_LONG == 8\n#endif", "about SIZEOF_LONG"),
        # Each of these errors looks like the author's, and is not.
        (HEAD + "int f(torch::Tensor x) { HANDLE_TH_ERRORS return 1; END_HANDLE_TH_ERRORS_PYBIND }" + MODULE, "HANDLE_TH_ERRORS"),
        (HEAD + "int f(torch::Tensor x) { return get_device(x); }" + MODULE, "they lack get_device"),
        (HEAD + "int f() { return THPVariableClass != nullptr; }" + MODULE, "they lack THPVariableClass"),
        (HEAD + "int f() { try { return 1; } catch (python_error& error) { return 2; } }" + MODULE, "python_error"),
        (HEAD + "int f(std::map<int, int> x) { return 1; }" + MODULE, "does not compile with them"),
        (HEAD + "void* f(torch::Tensor x) { return x.data_ptr<float>(); }" + MODULE, "does not compile with them"),
        (HEAD + "int f(torch::Tensor x) { return *x.data_ptr<char>(); }" + MODULE, "does not export _ZNK2at10TensorBase8data_ptrIc"),
    ],
    ids=lambda value: value[-24:] if "#" not in value else "",
)  # fmt: skip
@pytest.mark.toolchains
def test_what_would_not_be_the_same_falls_back(text, reason, stops_at_fallback):
    with pytest.raises(FellBack, match=reason):
        builder(text).load()


def test_a_header_on_the_users_search_path_is_read_for_names_too(tmp_path, monkeypatch, stops_at_fallback):
    (tmp_path / "elsewhere.h").write_text("#ifdef TORCH_LIBRARY_IMPL\n#endif\n")
    monkeypatch.setenv("CPATH", str(tmp_path))
    with pytest.raises(FellBack, match="about TORCH_LIBRARY_IMPL"):
        builder(PLAIN + "#include <elsewhere.h>\n").load()


@pytest.mark.toolchains
def test_a_tensor_never_goes_to_a_library_that_was_built_on_torchs_headers(tmp_path, stops_at_fallback):
    (tmp_path / "other.cpp").write_text("namespace at { class Tensor; }\nint other(const at::Tensor&) { return 1; }")
    (tmp_path / "plain.cpp").write_text("int plain() { return 5; }")
    for stem in ("other", "plain"):
        subprocess.run(["c++", "-fPIC", "-c", f"{stem}.cpp"], cwd=tmp_path, check=True)
    subprocess.run(["c++", "-shared", "other.o", "-o", "libother.so"], cwd=tmp_path, check=True)
    text = HEAD + "int other(const at::Tensor&), plain();\nint f(at::Tensor x) { return CALL; }" + MODULE
    with pytest.raises(FellBack, match="links libother.so, which was built on torch's own"):
        builder(text, defines={"CALL": "other(x)"}, extra_ldflags=[f"-L{tmp_path}", "-lother"]).load()
    op = builder(text, defines={"CALL": "plain()"}, extra_ldflags=[str(tmp_path / "plain.o"), "-lc10"])
    assert op.load().f(torch.ones(1)) == 5


def test_other_ways_to_torchs_headers_and_other_kinds_of_build_fall_back(stops_at_fallback):
    with pytest.raises(FellBack, match="takes torch's or pybind11's headers from"):
        builder(PLAIN, include_paths=[runtime.torch_folder("include")]).load()
    with pytest.raises(FellBack, match="AddressSanitizer"), options.override(asan=True):
        builder(PLAIN).load()


@pytest.mark.toolchains
def test_a_torch_that_is_laid_out_otherwise_falls_back(tmp_path, monkeypatch, stops_at_fallback):
    """Its headers are those of this torch, but for one line of c10::Scalar."""
    real, generate = runtime.torch_folder("include"), headers.generate
    subprocess.run(["cp", "-rs", real, tmp_path / "include"], check=True)
    scalar = tmp_path / "include/c10/core/Scalar.h"
    changed = scalar.read_text().replace("  Tag tag;", "  Tag tag;\n  int more;")
    scalar.unlink()
    scalar.write_text(changed)
    monkeypatch.setattr(headers, "generate", lambda names, _: generate(names, str(tmp_path / "include")))
    with pytest.raises(FellBack, match="do not know this torch: c10/core/Scalar.h lacks"):
        builder(PLAIN).load()


MISTAKES = {
    "int f(torch::Tensor x) { int n = x.dim()\n return n; }": "expected",
    "int f(torch::Tensor x) { return x.size(0) * weight; }": "weight",
    "int f(torch::Tensor x) { return launch_kernel(x); }": "launch_kernel",
    "int f(torch::Tensor x) { return torch::zero_like(x).dim(); }": "zero_like",
    "int f(torch::Tensor x) { return x.n_elements(); }": "n_elements",
    '#include "absent.h"': "absent.h",
}


@pytest.mark.parametrize(
    "mistake",
    [
        pytest.param(text, id=name, marks=[] if name == "weight" else pytest.mark.toolchains)
        for text, name in MISTAKES.items()
    ],
)
def test_the_authors_own_error_is_reported_without_the_slow_build(mistake, stops_at_fallback):
    with pytest.raises(CompileError, match=rf"op\.cpp:\d+:\d+: (fatal )?error: .*{MISTAKES[mistake]}"):
        builder(HEAD + mistake + MODULE).load()


@pytest.mark.toolchains
def test_clang_serves_and_its_errors_are_read(monkeypatch, stops_at_fallback):
    monkeypatch.setenv("CXX", require(shutil.which("clang++"), "clang"))
    assert builder(PLAIN, cxx_args=["-Wall", "-Wextra", "-Werror"]).load().f(torch.ones(1)) == 1
    with pytest.raises(CompileError, match="undeclared identifier 'launch_kernel'"):
        builder(HEAD + "int f(torch::Tensor x) { return launch_kernel(x); }" + MODULE).load()


@pytest.mark.gpu
def test_gpu_errors_of_the_author_are_reported_early_and_others_fall_back(stops_at_fallback):
    require_toolchain("cuda")
    cuda = {"base": op_builder.CUDAOpBuilder, "file": "op.cu"}
    with pytest.raises(CompileError, match='"block_width" is undefined'):
        builder(HEAD + "__global__ void k(int* x) { x[block_width] = 1; }\nvoid f() {}" + MODULE, **cuda).load()
    with pytest.raises(FellBack, match="they lack is_alias_of"):
        builder(HEAD + "bool f(torch::Tensor x) { return x.is_alias_of(x); }" + MODULE, **cuda).load()


def test_a_slow_build_suggests_the_option_once_and_only_where_it_may_help(monkeypatch, capsys):
    monkeypatch.delenv("OP_BUILDER_LIGHT_HEADERS")
    monkeypatch.setattr(aten, "_SLOW_SECONDS", 0)

    def said(text):
        """The text is left out of the compile, which would take a minute."""
        builder(f"#if 0\n{text}\n#endif\n").build()
        return [line for line in capsys.readouterr().err.splitlines() if "LIGHT_HEADERS" in line]

    assert said(PLAIN + "at::TensorIterator iterator;") == [] and said(PLAIN + "py::class_<S>(m);") == []
    assert len(said(PLAIN)) == 1
    assert said(PLAIN) == []
