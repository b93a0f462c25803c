import shutil

import pytest

from op_builder import CompileError, Unavailable
from op_builder.accelerator import cpu, host
from tests.support import require, run_python

pytestmark = pytest.mark.core


@pytest.mark.parametrize(("variable", "cause"), [("/no/such/g++", "CXX is '/no/such/g..'"), ("", "not on PATH")])
def test_no_compiler(project, monkeypatch, cache, variable, cause):
    monkeypatch.setenv("CXX", variable)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(Unavailable, match=rf"no C\+\+ compiler.*{cause}.*apt install"):
        project.value()
    assert not list(cache.glob("ops/*")) and not list(cache.glob("tmp/*"))


def test_a_compiler_that_is_too_old_is_named_with_the_range(project, compiler):
    compiler.behave("probe", before=f'exec {compiler.real} -U__GNUC__ -D__GNUC__=7 "$@"')
    with pytest.raises(Unavailable, match=r"gcc 7\..* is too old.*gcc 9 or newer"):
        project.value()


def test_cxx_may_hold_arguments(project, monkeypatch):
    monkeypatch.setenv("CXX", "c++ -DEXTRA=100")
    assert project.value() == 111
    monkeypatch.setenv("CXX", "c++ -DEXTRA=200")
    assert project.value() == 211


def test_clang(project, monkeypatch):
    monkeypatch.setenv("CXX", require(shutil.which("clang++"), "clang"))
    assert project.builder().toolchain.host.family == "clang"
    assert project.value() == 11
    project.edit_header(20)
    assert project.value() == 21


def test_c_sources_get_cc_and_cflags(kernel, monkeypatch):
    kernel.write("extra.c", "int from_c(void) { int class = FROM_CFLAGS; return class; }")
    kernel.edit(1, 'extern "C" int from_c();\n#define EXTRA from_c()\n')
    monkeypatch.setenv("CFLAGS", "-DFROM_CFLAGS=300")
    assert kernel.value(sources=["op.cpp", "extra.c"], cxx_args=["-std=c++20"]) == 311
    monkeypatch.setenv("CC", "gcc -UFROM_CFLAGS -Dclass=1")
    with pytest.raises(CompileError):
        kernel.value(sources=["op.cpp", "extra.c"], cxx_args=["-std=c++20"])


def test_ninja_is_found_although_its_environment_is_not_activated(project, tmp_path):
    (tmp_path / "bin").mkdir()
    for tool in ("c++", "as", "ld"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    assert run_python(project.script(), PATH=tmp_path / "bin").stdout == "11"


@pytest.mark.skipif(cpu.ARCH != "x86_64", reason="x86 flags")
def test_the_features_that_flags_need_come_from_the_compiler():
    assert cpu.features_needed(host.cxx(), ["-O3"]) == []
    assert {"avx2", "fma", "bmi1"} <= set(cpu.features_needed(host.cxx(), ["-march=haswell"]))
    assert "avx512vnni" in cpu.features_needed(host.cxx(), ["-Xcompiler=-O2,-mavx512vnni"])
    assert set(cpu.features_needed(host.cxx(), ["-march=native"])) <= cpu.features()
