import pytest

from .backends import numpy_backend, strict_backend
from .fixtures import *  # noqa: F403


@pytest.fixture(scope="session", params=[numpy_backend, strict_backend], ids=["numpy", "strict"])
def backend(request):
    return request.param()
