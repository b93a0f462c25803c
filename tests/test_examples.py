"""`examples/package` runs in the wheels' tests."""

import json
import os
import runpy
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

import op_builder
from tests.support import REPO, needs_stable_abi, require


def run(name):
    search = os.pathsep.join(filter(None, [str(REPO), os.environ.get("PYTHONPATH")]))
    command = ["env", f"PYTHONPATH={search}", sys.executable, REPO / "examples" / name]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize(
    "kind", [*(pytest.param(k, marks=[needs_stable_abi, pytest.mark.core]) for k in ("kernel", "stable")), "aten"]
)
def test_one_op_of_each_kind(kind):
    assert run(f"{kind}_op/axpy.py") == ["[1.0, 3.0, 5.0]"]


@needs_stable_abi
@pytest.mark.parametrize(
    "name", ["selection/above", "specialized/softmax", pytest.param("cublas/linear", marks=pytest.mark.gpu, id="gpu")]
)
def test_an_example_that_checks_itself(name, capsys):
    with op_builder.options.override(name_suffix="_script"):  # other tests import it under its own name
        runpy.run_path(str(REPO / "examples" / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith("agrees with torch on")


def test_the_demo():
    assert [(line[:4], line.partition("gave ")[2]) for line in run("demo.py")] == [
        (start, "[1.0, 3.0, 5.0]") for start in ("cold", "warm")
    ]


@pytest.mark.slow
def test_constrained_decoding_gives_xgrammars_tokens():
    require(find_spec("xgrammar") and find_spec("transformers"), "xgrammar and transformers")
    text, verdict = run("constrained_decoding.py")
    assert set(json.loads(text)) == {"city", "is_capital"} and verdict.startswith("the same")


@pytest.mark.gpu
def test_the_gpu_examples(monkeypatch, recwarn):
    assert run("kernel_op/axpy.py") == ["[1.0, 3.0, 5.0]"]
    monkeypatch.syspath_prepend(REPO / "examples/package")
    from fastsilu.functional import silu

    x = torch.randn(1000, device="cuda", requires_grad=True)
    for result in (lambda f: f(x), lambda f: torch.autograd.grad(f(x).sum(), x)):
        torch.testing.assert_close(result(torch.compile(silu, fullgraph=True)), result(torch.nn.functional.silu))
    assert "fallback" not in str([each.message for each in recwarn])
