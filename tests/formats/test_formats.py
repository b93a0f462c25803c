"""What each release stored must open in every later one. A new format adds a folder; none is ever edited."""

import json
import shutil
from pathlib import Path

import pytest

from op_builder.accelerator import cpu
from op_builder.tuning import log
from tests.support import needs_stable_abi, run_python

pytestmark = [pytest.mark.core, needs_stable_abi, pytest.mark.skipif(cpu.ARCH != "x86_64", reason="x86-64 binaries")]
HERE = Path(__file__).parent
HARDWARE = {"device": "sample", "device_capa": [1, 0], "shared_memory": 1}
# Size 4 has a stored winner, size 40 only the heuristic, and size 100,000 neither.
CALLS = f"""
import torch, sample
sample.Sample()._accelerator().hardware = lambda device: {HARDWARE}
ops = sample.Sample().load()
for size in (4, 40, 100_000):
    ops.mark(x := torch.zeros(size))
    print(int(x[0]))
print(sample.Sample().explain())
"""


@pytest.mark.parametrize("origin", ["prebuilt", "bundle"])
def test_a_wheel_and_a_bundle_of_format_1_with_their_winners_and_heuristic(origin, tmp_path):
    if origin == "prebuilt":
        shutil.unpack_archive(HERE / "1/sample-1-py3-none-linux_x86_64.whl", tmp_path, "zip")
    else:
        shutil.copy(HERE / "sample.py", tmp_path)
        run_python(f"from op_builder.cli import main; assert not main(['cache', 'import', '{HERE}/1/bundle.tar.xz'])")
    shown = run_python(CALLS, cwd=tmp_path, OP_BUILDER_JIT=0).stdout
    assert shown.split()[:3] == ["2", "2", "1"] and f"comes from {origin}" in shown
    assert all(f"served by {each}" in shown for each in ("stored winner", "learned heuristic", "default"))


def test_a_log_of_format_1():
    found = log.read(str(HERE / "1/log.csv"))
    assert found.metadata == json.loads((HERE / "1/log.csv").read_text().splitlines()[0])
    assert (len(found.rows), found.rows[1]) == (24, ({"size": 10}, "MARK=2", 1))
