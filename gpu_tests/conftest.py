import os

import pytest

from screenfit._backend.devices import CPU, choose_device
from tests.backends import Backend
from tests.fixtures import *  # noqa: F403


@pytest.fixture(scope="session")
def backend():
    try:
        device = choose_device("cuda", CPU)
    except RuntimeError as error:
        stop = pytest.fail if os.environ.get("SCREENFIT_REQUIRE_GPU") == "1" else pytest.skip
        stop(f"no working GPU ({error.__cause__})")
    if os.environ.get("SCREENFIT_NO_POOL") == "1":  # for compute-sanitizer
        import cupy

        cupy.cuda.set_allocator(None)
    return Backend(device)


@pytest.fixture(scope="session")
def cupy(backend):
    import cupy

    return cupy
