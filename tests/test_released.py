"""Programs that were written against a release run unchanged. They are read from git, so they cannot be edited."""

import inspect
import io
import subprocess
import sys
import tarfile

import pytest

import op_builder
from tests.support import REPO, needs_stable_abi, require
from tests.test_docs import run_snippets
from tests.test_layout import described

RELEASES = ["c7c1d60"]
pytestmark = needs_stable_abi
# These compile torch's own headers, or build a wheel.
slow = pytest.mark.slow


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    paths = ["README.md", "docs", "examples", "tests/api.txt"]
    archive = subprocess.run(["git", "archive", request.param, *paths], cwd=REPO, capture_output=True)
    require(not archive.returncode, f"a clone with the commit {request.param}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def parameters(line):
    scope = {}
    exec(f"def function({line.partition('(')[2]}: pass", scope)
    return list(inspect.signature(scope["function"]).parameters.values())


def test_every_name_is_still_there_and_takes_what_it_took(release):
    now = {line.partition("(")[0]: line for line in described("op_builder", op_builder)}
    for line in (release / "tests/api.txt").read_text().splitlines():
        if (current := now[line.partition("(")[0]]) == line:
            continue
        assert not line.startswith("class "), f"{line} is now {current}"
        old, new = parameters(line), parameters(current)
        positional = [each for each in old if each.kind != each.KEYWORD_ONLY]
        assert [each.name for each in new[: len(positional)]] == [each.name for each in positional]
        by_name = {each.name: each for each in new}
        assert all(each.default in (each.empty, by_name[each.name].default) for each in old), current
        assert all(each.default is not each.empty for each in new if each.name not in [p.name for p in old]), current


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/reference.md",
        "docs/clusters.md",
        "docs/moving-from-cpp-extension.md",
        *(
            pytest.param(f"docs/{name}.md", marks=slow)
            for name in ("first-op", "tuning", "shipping", "moving-from-deepspeed")
        ),
    ],
)
def test_the_manuals_programs_run(release, page, tmp_path):
    run_snippets(release / page, tmp_path)


def run(*arguments, cwd):
    done = subprocess.run(
        ["env", f"PYTHONPATH={REPO}", sys.executable, *arguments], cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("example", "shown"),
    [
        ("kernel_op/axpy.py", "[1.0, 3.0, 5.0]"),
        pytest.param("demo.py", "gave [1.0, 3.0, 5.0]", marks=slow),
        pytest.param("stable_op/axpy.py", "[1.0, 3.0, 5.0]", marks=slow),
        pytest.param("aten_op/axpy.py", "[1.0, 3.0, 5.0]", marks=slow),
        pytest.param("constrained_decoding.py", "the same", marks=slow),
    ],
)
def test_the_examples_run(release, example, shown):
    assert shown in run(example, cwd=release / "examples")


def test_the_example_package_runs_with_its_registered_backward(release):
    code = """import torch
from fastsilu.functional import silu
x = torch.randn(9, requires_grad=True)
torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (silu, torch.nn.functional.silu)))
print("equal")"""
    assert run("-W", "error::UserWarning", "-c", code, cwd=release / "examples/package") == "equal\n"
