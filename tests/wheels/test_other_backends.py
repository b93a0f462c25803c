"""`op-builder build --into`, under build back ends that are not setuptools."""

import json
import os
import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from op_builder.accelerator import nvrtc
from op_builder.cli import main
from tests.support import REPO, Project, needs_stable_abi, require
from tests.wheels.conftest import run

pytestmark = needs_stable_abi
BUILDERS = """import op_builder
class Value(op_builder.CPUOpBuilder):
    NAME = "value"
    def sources(self): return ["op.cpp"]
    def include_paths(self): return ["include"]
    def schemas(self): return ["value(Tensor(a!) out) -> ()"]
"""
CALL = """import torch, mypackage.builders
mypackage.builders.Value().load().value(out := torch.zeros(1, dtype=torch.int64))
print(out.item(), mypackage.builders.Value().explain())
"""
PROJECT = '[project]\nname = "mypackage"\nversion = "1"\n'


def documented(start):
    """The block of docs/shipping.md that starts so."""
    text = (REPO / "docs/shipping.md").read_text()
    return re.search(rf"^```\w+\n({re.escape(start)}.*?)^```", text, re.MULTILINE | re.DOTALL)[1]


@pytest.fixture
def source(tmp_path):
    made = Project(tmp_path / "source/src/mypackage", "kernel")
    made.write("__init__.py", "")
    made.write("builders.py", BUILDERS)
    return tmp_path / "source"


@pytest.mark.toolchains
@pytest.mark.parametrize("backend", ["scikit_build_core", "uv"])
def test_the_documented_recipes_give_a_wheel_that_needs_no_compiler(backend, source, tmp_path):
    require(find_spec(backend) and find_spec("wheel"), f"{backend} and wheel")
    variables = {"PYTHONPATH": str(REPO), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    if backend == "uv":
        (source / "pyproject.toml").write_text(
            f'{PROJECT}[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n'
        )
        run("sh", "-ec", documented("# With uv"), cwd=source, UV_OFFLINE="1", UV_NO_CACHE="1", **variables)
    else:
        (source / "pyproject.toml").write_text(PROJECT + documented("[build-system]"))
        (source / "CMakeLists.txt").write_text(documented("cmake_minimum_required"))
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-x", cwd=source, **variables)
    (wheel,) = source.glob("dist/*.whl")
    assert re.search(r"-py3-none-linux_\w+\.whl", wheel.name)
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    assert (tmp_path / "site/mypackage/include/value.h").exists()
    elsewhere = {"PYTHONPATH": f"{REPO}:{tmp_path}/site", "OP_BUILDER_CACHE_DIR": str(tmp_path / "empty"), "PATH": ""}
    shown = run(sys.executable, "-c", CALL, cwd=tmp_path, **elsewhere).stdout
    assert shown.startswith("11 ") and "comes from prebuilt" in shown


def test_a_second_run_replaces_the_binaries_and_a_wrong_folder_is_named(source, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    package = (source / "src/mypackage").rename(source / "src" / f"package_{os.urandom(4).hex()}")
    (package / "inner").mkdir()
    (package / "inner/__init__.py").write_text(BUILDERS + "    ROOT = '..'\n")
    command = ["build", f"{package}/inner/__init__.py:Value", "--json", "--into"]
    for number in (20, 30):
        (package / "include/value.h").write_text(f"constexpr long kHeader = {number};")
        assert main([*command, str(tmp_path / "out")]) == 0
    capsys.readouterr()
    main([*command, str(tmp_path / "out")])
    written = sorted(str(path) for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert json.loads(capsys.readouterr().out) == {"binaries": ["value cpu baseline"], "files": written}
    assert [re.sub(r".*/package_\w+/|\w{24}/", "", path) for path in written] == [
        "include/value.h",
        "inner/_prebuilt_ops/value/manifest.json",
        "inner/_prebuilt_ops/value/value.so",
        "op.cpp",
    ]
    for wrong, message in ((package, "is a package. Give the folder that"), (package / "op.cpp", "is not a folder")):
        assert main([*command, str(wrong)]) == 1 and message in capsys.readouterr().err


def test_a_device_op_is_laid_out_and_found_like_any_other(tmp_path, monkeypatch, capsys):
    require(nvrtc.locate(), "NVRTC")
    monkeypatch.setattr(sys, "path", list(sys.path))
    (package := tmp_path / f"package_{os.urandom(4).hex()}").mkdir()
    (package / "fill.cu").write_text("__global__ void fill(float* x) { *x = 1; }")
    (package / "__init__.py").write_text("""import op_builder
class Fill(op_builder.CUDAOpBuilder):
    NAME = "fill"
    def sources(self): return ["fill.cu"]
    def schemas(self): return ["fill(Tensor(a!) x) -> ()"]
    def device_kernels(self): return ["fill"]
    def launch(self, op, kernels, x): kernels.fill(x, grid=1, block=1)
""")
    named = [f"{package}/__init__.py:Fill", "--targets", "9.0"]
    assert main(["build", *named, "--into", str(tmp_path)]) == main(["explain", *named]) == 0
    assert f"comes from prebuilt: {package}/_prebuilt_ops/fill/" in capsys.readouterr().out
