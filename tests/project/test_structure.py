"""The rules of docs/architecture.md, checked on the source files without importing them."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "src" / "screenfit"
FOLDERS = [
    *("_backend", "_data", "_blocks", "_stats", "_linear", "_report"),
    *("_ols", "_scan", "_screen", "_workflows"),
]
BACKEND_ONLY = re.compile(r"(cupyx?|numba|llvmlite|scipy\.(sparse|special))\b")
TREES = {
    path.relative_to(PACKAGE).with_suffix("").parts: ast.parse(path.read_text(encoding="utf-8"))
    for path in PACKAGE.glob("*/**/*.py")
}


def module_at(parts):
    return next((one for one in (parts, (*parts, "__init__")) if one in TREES), None)


def own_imports(module, nodes):
    """Each import from this package, as the module that it comes from and the name."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.level:
            base = (*module[: -node.level], *filter(None, (node.module or "").split(".")))
            yield from ((base, alias.name) for alias in node.names)


def test_every_folder_has_its_place():
    assert {module[0] for module in TREES} == set(FOLDERS)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_what_those_below_it_export(folder):
    for module in (one for one in TREES if one[0] == folder):
        for base, name in own_imports(module, ast.walk(TREES[module])):
            if base[0] == folder:
                continue
            assert FOLDERS.index(base[0]) < FOLDERS.index(folder), (module, base)
            door = module_at(base)
            assert door[-1] == "__init__", (module, base)
            exported = {one for _, one in own_imports(door, TREES[door].body)}
            assert name in exported or module_at((*base, name)), (module, base, name)


def test_modules_have_no_import_cycles():
    """Imports inside a function or for type checking run after every module has loaded."""
    needs = {
        module: {
            module_at((*base, name)) or module_at(base)
            for base, name in own_imports(module, tree.body)
        }
        for module, tree in TREES.items()
    }
    assert len(list(TopologicalSorter(needs).static_order())) == len(TREES)


def test_only_the_backend_imports_kernel_and_sparse_libraries():
    for module, tree in TREES.items():
        for node in ast.walk(tree) if module[0] != "_backend" else ():
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                for alias in node.names:
                    name = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                    assert not BACKEND_ONLY.match(name), (module, name)


def test_no_two_classes_share_a_name():
    nodes = (node for tree in TREES.values() for node in tree.body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1]
