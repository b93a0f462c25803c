"""What `load` tells the compilers, against what the installed torch's own `load` does."""

import os
import re
import shlex
import subprocess
from functools import partial
from unittest import mock

import pytest
from torch.utils import cpp_extension

import op_builder
from op_builder.accelerator import backend
from op_builder.build.ninja import runner
from tests.support import require_cuda_torch, unique_name

pytestmark = pytest.mark.core

ONLY_OURS = {
    r"-DOP_BUILDER_(NAMESPACE=.*|CUDA)": "macros of our own",
    r"-I (generated|.*/csrc/include)": "our own headers, which come after the author's folders",
    r"-include empty\.h": "keeps a stray .gch from hiding an edit",
    r"-O0": "the compiler's default, stated",
    r"-fno-gnu-unique": "an edited op must not get the statics of its earlier version",
    r"-march=(x86-64|armv8-a)": "the compiler's usual default, stated so that the binary can be shared",
    r"-isystem light/\w+": "light headers",
    r"-fvisibility-inlines-hidden": "no other library may take light headers' inline functions for torch's",
    r"-Wfatal-errors": "a try on light headers stops at the first error",
    r"-ccbin .*": "nvcc's host compiler is the one of the other sources, which torch says only if CC is set",
    r"-isystem .*/(nvidia|cuda).*/include(/cccl)?": "the toolkit's headers, wherever pip has put some",
}
ONLY_TORCHS = {
    r"-isystem .*/torch/include.*": "light headers stand in for them",
    r"-isystem .*/cuda[^/]*/include": "nvcc searches it by itself",
    r"-DPYBIND11_\w+=.*": "torch 2.8 reads these from its own build; pybind11 sets the same",
}
# They name one file, or the list of what it read.
_OF_A_FILE = r"-c|-o .*|-MM?D|-MF .*|--generate-dependencies-with-compile|--dependency-output .*"
_WITH_VALUE = "-I -isystem -include -o -MF -ccbin --dependency-output -Xcompiler --compiler-options -gencode"


def flags(command):
    found, words = set(), iter(shlex.split(command)[1:])
    for word in words:
        word = f"{word} {next(words)}" if word in _WITH_VALUE.split() else re.sub(r"^(-I|-gencode)=?", r"\1 ", word)
        passed_on = re.fullmatch(r"(?:-Xcompiler|--compiler-options)[ =]'?(.*?)'?", word)
        found.update(passed_on[1].split(",") if passed_on else [word])
    return {flag for flag in found if flag.startswith("-") and not re.fullmatch(_OF_A_FILE, flag)}


def unexplained(found, reasons):
    return sorted(flag for flag in found if not any(re.fullmatch(pattern, flag) for pattern in reasons))


@pytest.mark.parametrize("light", [True, False])
@pytest.mark.parametrize("suffix", ["cpp", "cu"])
def test_each_difference_from_torchs_command_has_its_reason(suffix, light, tmp_path, monkeypatch, cache):
    if suffix == "cu":
        require_cuda_torch()
        monkeypatch.setattr(cpp_extension, "CUDA_HOME", backend("cuda").toolchain().root)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0+PTX")
    monkeypatch.setenv("PATH", os.path.dirname(runner.executable()), prepend=os.pathsep)
    monkeypatch.setenv("OP_BUILDER_LIGHT_HEADERS", str(light))
    source, name = tmp_path / f"op.{suffix}", unique_name()
    source.write_text('#include "absent.h"\n#include <c10/macros/Macros.h>\n')
    own = {"extra_cflags": ["-DHOST"], "extra_cuda_cflags": ["-DDEVICE"], "extra_include_paths": [str(tmp_path)]}

    with pytest.raises(RuntimeError, match=r"absent\.h"):
        cpp_extension.load(name, [str(source)], build_directory=str(tmp_path), **own)
    listed = subprocess.check_output([runner.executable(), "-t", "commands"], cwd=tmp_path, text=True)
    with pytest.raises(op_builder.CompileError, match=r"absent\.h"):
        op_builder.load(name, [source], **own)
    logged = "".join(log.read_text() for log in cache.rglob("build.log"))

    torchs = flags(listed.splitlines()[0])
    ours = flags(re.search(r"^\[\d+/\d+\] (?:\w+=\S+ )*(.* -c .*); exit$", logged, re.MULTILINE)[1])
    assert {"-fPIC", "-DHOST" if suffix == "cpp" else "-DDEVICE"} <= ours & torchs
    assert unexplained(ours - torchs, ONLY_OURS) == [] == unexplained(torchs - ours, ONLY_TORCHS)
    assert light or not any("torch/include" in flag for flag in torchs - ours)


def test_edits_of_torchs_list_of_nvcc_flags_count_until_they_are_undone(monkeypatch):
    require_cuda_torch()
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    source = """#if defined(__CUDA_NO_HALF_OPERATORS__) || !defined(__CUDA_NO_HALF2_OPERATORS__) || ADDED != 3
    #error these are torch's usual flags
    #endif"""
    build = partial(op_builder.load_inline, unique_name(), [], source, no_implicit_headers=True, build_only=True)
    edited = [flag for flag in cpp_extension.COMMON_NVCC_FLAGS if flag != "-D__CUDA_NO_HALF_OPERATORS__"]
    with mock.patch.object(cpp_extension, "COMMON_NVCC_FLAGS", [*edited, "-DADDED=3"]):
        build()
    with pytest.raises(op_builder.CompileError, match="usual flags"):
        build()
