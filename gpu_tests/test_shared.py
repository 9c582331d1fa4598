"""Every test in tests/ that takes the `backend` fixture, run here on CuPy."""

import inspect
import pkgutil
from importlib import import_module

import tests


def _as_class(module):
    """A test class with the module's backend tests, which keeps same-named tests apart."""
    members = {}
    for name, member in vars(module).items():
        if name.startswith("test_") and "backend" in inspect.signature(member).parameters:
            members[name] = staticmethod(member)
    return type(module.__name__, (), members)


for _found in pkgutil.walk_packages(tests.__path__, "tests."):
    if ".test_" in _found.name:
        _module = import_module(_found.name)
        _words = _found.name.removeprefix("tests.").replace(".test_", "_")
        globals()["Test" + _words.title().replace("_", "")] = _as_class(_module)
        for _name, _member in vars(_module).items():
            if type(_member).__name__ == "FixtureFunctionDefinition":
                # Fixtures land in one namespace here, so a clash would swap them in silence.
                assert globals().setdefault(_name, _member) is _member, f"rename fixture {_name}"
