"""Imports point one way, and the public API stays as it was released."""

import ast
import inspect
from pathlib import Path

import op_builder
from op_builder import options
from tests.support import REPO

# A module imports from its own package and from later lines.
LAYERS = [
    "__main__",
    "cli",
    "ops wheels",
    "tuning distributed deepspeed",
    "builders",
    "loader",
    "engines",
    "binding store",
    "plan",
    "accelerator",
    "files",
    "console options",
    "errors record",
]
DEPTH = {name: depth for depth, line in enumerate(LAYERS) for name in line.split()}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("op_builder"):
            yield from (f"{node.module}.{alias.name}".split(".")[1] for alias in node.names)


def test_imports_point_one_way():
    paths = [*(REPO / "op_builder").rglob("*.py"), *(REPO / "accelerator").glob("*.py")]
    upward = []
    for path in set(paths) - {REPO / "op_builder/__init__.py"}:
        own = str(path.relative_to(REPO)).removeprefix("op_builder/").split("/")[0].removesuffix(".py")
        upward += [(str(path), name) for name in imported(path) if name != own and DEPTH[name] <= DEPTH[own]]
    assert len(paths) > 80 and upward == []


def described(name, thing):
    if inspect.ismodule(thing):
        names = dir(thing) if thing is options else thing.__all__
        return [line for each in names for line in described(f"{name}.{each}", getattr(thing, each))]
    if inspect.isclass(thing):
        ours = [each for each in thing.__mro__ if each.__module__.startswith("op_builder")]
        members = sorted(m for m in vars(thing) if not m.startswith("_") or m == "__init__")
        bases = f"class {name}({', '.join(each.__name__ for each in ours[1:])})"
        return [bases, *(line for each in members for line in described(f"{name}.{each}", getattr(thing, each)))]
    if inspect.isfunction(thing):
        parameters = [each.replace(annotation=each.empty) for each in inspect.signature(thing).parameters.values()]
        return [f"{name}{inspect.Signature(parameters)}"]
    return [name]


def test_the_public_api_is_pinned():
    """A line may be added to api.txt. None may change or go: programs were written against each."""
    assert described("op_builder", op_builder) == Path(__file__).with_name("api.txt").read_text().splitlines()


def test_the_docs_name_all_of_it():
    docs = "".join(path.read_text() for path in (REPO / "docs").glob("*.md"))
    modules = op_builder, op_builder.ops, op_builder.tuning, op_builder.distributed, op_builder.deepspeed
    hooks = [name for name in dir(op_builder.SYCLOpBuilder) if not name.startswith("_")]
    names = [*dir(options), *hooks, *(name for module in modules for name in module.__all__)]
    assert [name for name in names if name not in docs] == []
