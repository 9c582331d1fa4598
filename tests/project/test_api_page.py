"""docs/api.md is up to date, and the docstrings that it is made from leave nothing out."""

import inspect
import re

import pytest

import screenfit as sf
from docs import write_api


def test_the_page_is_what_the_docstrings_give():
    assert write_api.PAGE.read_text(encoding="utf-8") == write_api.page(), "Run docs/write_api.py"
    assert sorted(" ".join(write_api.GROUPS.values()).split()) == sorted(sf.__all__)


@pytest.mark.parametrize("name", sf.__all__)
def test_every_argument_and_member_is_described(name):
    public = getattr(sf, name)
    if name.islower() or name == "Screener":
        wanted, text = set(inspect.signature(public).parameters), public.__doc__
    else:
        owners = [one for one in public.__mro__ if one.__module__.startswith("screenfit")]
        wanted = {key for one in owners for key in (*vars(one), *inspect.get_annotations(one))}
        wanted = {key for key in wanted if key[0] != "_"} - {"assemble", "of", "device"}
        text = write_api.section(name)
    assert wanted <= set(re.findall(r"\w+", text))
