"""docs/api.md has every public name, signature, argument and member, and nothing that is gone."""

import inspect
import re
from pathlib import Path

import pandas as pd
import pytest

import screenfit as sf

PAGE = (Path(__file__).parents[2] / "docs" / "api.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^##+ `?([\w ]+)`?\n(.*?)(?=^##|\Z)", PAGE, re.DOTALL | re.MULTILINE))


def listed(section, heading):
    """What is quoted in the first column of the section's table with this first heading."""
    table = "".join(re.findall(rf"^\| {heading} \|.*\n((?:\|.*\n)+)", SECTIONS[section], re.M))
    return {one for row in table.splitlines() for one in re.findall("`(.+?)`", row.split("|")[1])}


def call(name, function):
    """The signature as the page writes it. A table of numbers as a default is left out."""
    parameters = [
        one.replace(
            annotation=one.empty, default=... if type(one.default) is tuple else one.default
        )
        for one in inspect.signature(function).parameters.values()
    ]
    return name + str(inspect.Signature(parameters)).replace("'", '"').replace("Ellipsis", "...")


@pytest.fixture(scope="module")
def members():
    """For each class, an instance and the names of its members."""
    X, y, _ = sf.simulate(n=60, p=12)
    fit, selector = sf.ols(X[:, :2], y), sf.Screener().fit(pd.DataFrame(X).add_prefix("x"), y)
    results = [
        *(function(X, y) for function in (sf.screen, sf.count_tables, sf.scan, sf.screen_and_fit)),
        *(function(X, y, top=2) for function in (sf.screen, sf.scan_hits)),
        *(function(X, y) for function in (sf.screen_pairs, sf.markers)),
        *(fit, fit["x0"], fit.anova(), fit.predict(X[:, :2], "confidence")),
        sf.logit(X[:, -2:], y),
    ]
    fitted = [name for name in vars(selector) if name.endswith("_")]
    own = {name for name in vars(sf.Screener) if not name.startswith("set_")}
    return {type(one).__name__: (one, set(dir(one)) - {"assemble", "of"}) for one in results} | {
        "Screener": (selector, {*fitted, *own} - {"fit_transform"}),
        "FitStatus": (sf.FitStatus, sf.FitStatus.__members__),
        "ScreenfitWarning": (sf.ScreenfitWarning, vars(sf.ScreenfitWarning)),
    }


def test_every_public_name_has_a_section():
    assert set(re.findall(r"^### `(\w+)`", PAGE, re.MULTILINE)) == set(sf.__all__)


@pytest.mark.parametrize("name", [one for one in sf.__all__ if one.islower() or one == "Screener"])
def test_signatures_and_arguments(name):
    function = getattr(sf, name)
    (written,) = re.findall(r"```text\n(.*?)```", SECTIONS[name], re.DOTALL)
    assert " ".join(written.split()) == call(name, function)
    own, shared = listed(name, "Argument"), listed("Shared arguments", "Argument")
    assert own <= set(inspect.signature(function).parameters) <= own | shared


@pytest.mark.parametrize("name", [one for one in sf.__all__ if not one.islower()])
def test_members(members, name):
    instance, names = members[name]
    found = {one: getattr(instance, one) for one in names if not one.startswith("_")}
    expected = {call(key, one) if inspect.ismethod(one) else key for key, one in found.items()}
    assert listed(name, "Member") == expected
