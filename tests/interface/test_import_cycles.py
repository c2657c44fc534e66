"""No module imports itself through other modules, at module level or inside a function."""

import ast
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[2]


def find_modules():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for package in config["tool"]["importlinter"]["root_packages"]
        for path in (ROOT / package).rglob("*.py")
    }


def list_imports(path, modules):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in modules else node.module


def test_import_graph_is_acyclic():
    modules = find_modules()
    graph = {name: set(list_imports(path, modules)) for name, path in modules.items()}
    assert "store.run" in graph["store"]
    TopologicalSorter(graph).prepare()  # Raises CycleError, which lists the modules.
