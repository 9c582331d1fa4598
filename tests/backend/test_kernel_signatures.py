"""A kernel is found by name and called by position, so it must keep its definition's arguments.

The files are parsed, since those for the GPU cannot be imported without CuPy.
"""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "src" / "screenfit"


def functions(path):
    body = ast.parse(path.read_text(encoding="utf-8")).body
    return [node for node in body if isinstance(node, ast.FunctionDef)]


def arguments(function):
    """The names in order, with a star before one that gathers the rest."""
    given = function.args
    assert not (given.kwonlyargs or given.kwarg or given.defaults), function.name
    rest = [f"*{given.vararg.arg}"] if given.vararg else []
    return [one.arg for one in (*given.posonlyargs, *given.args)] + rest


def definitions():
    """The @fusable functions, by the module of their kernels and their name."""
    return {
        (decorator.args[0].value, function.name): function
        for path in PACKAGE.rglob("*.py")
        for function in functions(path)
        for decorator in function.decorator_list
        if isinstance(decorator, ast.Call) and getattr(decorator.func, "id", None) == "fusable"
    }


def kernels_in(package):
    paths = (PACKAGE / "_backend" / package).glob("*.py")
    return {(path.stem, one.name): one for path in paths for one in functions(path)}


@pytest.mark.parametrize("package", ["cpu", "cuda"])
def test_kernels_take_the_arguments_of_their_definitions(package):
    defined, kernels = definitions(), kernels_in(package)
    twins = defined.keys() & kernels.keys()
    assert twins
    for key in twins:
        found, expected = arguments(kernels[key]), arguments(defined[key])
        # A CPU kernel may pass the rest on, since the other tests run it.
        if package == "cpu" and found[-1].startswith("*"):
            found[-1:] = expected[len(found) - 1 :]
        assert found == expected, key


def test_every_definition_has_a_kernel():
    assert not definitions().keys() - kernels_in("cpu").keys() - kernels_in("cuda").keys()


def test_no_gpu_kernel_has_lost_its_definition():
    """Renaming a definition would leave its kernel unused, and only the speed would show it."""
    plumbing = {"device", "int8_scan", "tensor_cores"}
    kernels = {key for key in kernels_in("cuda") if key[0] not in plumbing and key[1][0] != "_"}
    assert not kernels - definitions().keys()
