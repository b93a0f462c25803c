"""A name or path that torch's loader takes is taken, or refused with its spelling."""

import os
from pathlib import Path

import pytest

import op_builder
from tests.support import Project, run_python, unique_name


@pytest.mark.parametrize(
    ("file", "folder"),
    [
        ("-a#%.cpp", "-include"),
        ("@a:b|c.cpp", "=i n:c "),
        ("~/[a]*\t\udcff.cpp", "~"),
        ("x" * 251 + ".cpp", "$SYSROOT"),
    ],
    ids=range(4),
)
def test_paths_that_tools_could_misread(tmp_path, monkeypatch, file, folder):
    project = Project(tmp_path, "aten")
    monkeypatch.chdir(tmp_path)
    os.renames("op.cpp", file), os.rename("include", "headers"), os.makedirs(folder, exist_ok=True)
    os.rename("headers/value.h", f"{folder}/value.h")
    ops = op_builder.load(unique_name(), [os.fsencode(file)], extra_include_paths=[Path(folder)])
    assert project.call(ops) == 11


@pytest.mark.parametrize("name", ["my-op", "package.op", "1op", "é", "x" * 200], ids=range(5))
def test_a_name_that_is_no_identifier_is_refused_by_name(name):
    with pytest.raises(op_builder.OpBuilderError, match=f"is '{name}'; expected up to 128 letters"):
        op_builder.load_inline(name, "int x;", is_python_module=False)


def test_on_windows_the_calls_import_and_go_to_torch():
    code = """
    import os, sys, types
    for name in ("register_at_fork", "fork", "uname", "geteuid", "killpg", "confstr", "RTLD_NOW"):
        delattr(os, name)
    sys.modules.update(fcntl=None, pwd=None, torch=types.ModuleType("torch"))
    theirs = types.SimpleNamespace(load=lambda name, sources: sources, load_inline=lambda name, cpp_sources: name)
    sys.modules["torch.utils"] = types.SimpleNamespace(cpp_extension=theirs)
    import inspect, pathlib
    sys.platform = "win32"
    from op_builder import OpBuilderError, load, load_inline
    print(load("a", sources="a.cpp", schemas=None), load_inline("b", "int x;"))
    try:
        load("a", "a.cpp", schemas=["f() -> ()"])
    except OpBuilderError as error:
        print(error)
    """
    assert run_python(code).stdout == "a.cpp b\nkernel ops (schemas=) need Linux."
