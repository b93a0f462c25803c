"""Imports point one way, and the public API stays as it was released."""

import ast
import graphlib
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
    "live",
    "loader",
    "engines",
    "light",
    "binding store device",
    "spec",
    "plan",
    "accelerator",
    "files",
    "console options",
    "errors record shapes handle",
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


def modules_imported(path):
    """Wherever in the file, and also if only for annotations."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("op_builder"):
            yield from (name for alias in node.names for name in (node.module, f"{node.module}.{alias.name}"))


def test_no_imports_go_in_a_circle():
    paths = [*(REPO / "op_builder").rglob("*.py"), *(REPO / "op_builder/accelerator").glob("*.py")]
    # A package's __init__ runs before any of its modules, whatever they import.
    modules = {".".join(p.relative_to(REPO).with_suffix("").parts): p for p in paths if p.name != "__init__.py"}
    graph = {name: set(modules_imported(path)) & set(modules) for name, path in modules.items()}
    assert "op_builder.live.op" in graph["op_builder.live.registry"]
    graphlib.TopologicalSorter(graph).prepare()


def test_nothing_below_the_builders_names_one():
    below = [name for name in DEPTH if DEPTH[name] > DEPTH["builders"]]
    paths = [path for name in below for path in (REPO / "op_builder").glob(f"{name}/*.py")]
    nodes = [(path.name, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    assert len(paths) > 40
    assert [name for name, node in nodes if getattr(node, "arg", getattr(node, "id", None)) == "builder"] == []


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
