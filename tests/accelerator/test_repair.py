"""The documented auditwheel command leaves a GPU op on torch's runtime."""

import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from op_builder import ROCmOpBuilder, SYCLOpBuilder, options
from tests.support import REPO, kernel_op, require_toolchain


@pytest.mark.toolchains
@pytest.mark.parametrize(
    ("base", "file", "runtime"), [(ROCmOpBuilder, "op.hip", "libamdhip64"), (SYCLOpBuilder, "op.sycl", "libsycl")]
)
def test_no_second_runtime_is_bundled(tmp_path, base, file, runtime):
    require_toolchain(base._BACKEND)
    source = {
        "op.hip": "__global__ void k() {}\nvoid f(TensorView x) { k<<<1, 1>>>(); }",
        "op.sycl": "#include <op_builder/sycl.h>\nvoid f(TensorView x) { stream(x).wait(); }",
    }[file]
    with options.override(targets="gfx90a spir64"):
        library = kernel_op(source, "f(Tensor(a!) x) -> ()", base=base, file=file).build().read_bytes()
    assert runtime.encode() in library
    tag = f"py3-none-linux_{os.uname().machine}"
    members = {
        "op/op.so": library,
        "op-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: op\nVersion: 1\n",
        "op-1.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
    }
    members["op-1.dist-info/RECORD"] = "".join(f"{name},,\n" for name in [*members, "op-1.dist-info/RECORD"])
    with zipfile.ZipFile(wheel := tmp_path / f"op-1-{tag}.whl", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    documented = re.search(
        r"^auditwheel repair \*\.whl(.*)", (REPO / "docs/shipping.md").read_text().replace("\\\n", ""), re.M
    )
    subprocess.run(
        [sys.executable, "-m", "auditwheel", "repair", wheel, *shlex.split(documented[1])],
        cwd=tmp_path,
        env={**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("wheelhouse/*.whl"))) as repaired:
        assert not [name for name in repaired.namelist() if re.search("libamdhip|libhsa|libsycl|libur_", name)]
