"""The examples in the public docstrings run, and print what they show."""

import doctest

import pytest

import screenfit as sf


@pytest.mark.parametrize("name", sf.__all__)
def test_examples_print_what_they_show(name):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for examples in doctest.DocTestFinder().find(getattr(sf, name), name, globs={}):
        assert runner.run(examples).failed == 0
    assert runner.tries or not (name.islower() or name == "Screener")
