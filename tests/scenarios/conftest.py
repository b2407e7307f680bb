import gc

import pytest

pytest.register_assert_rewrite("tests.scenarios.twins")

from tests.scenarios.twins import Twins  # noqa: E402


@pytest.fixture(scope="package", autouse=True)
def quick_garbage_collection():
    """Otherwise each full collection walks all that the libraries have imported, which takes half a second."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(params=[16, 8])
def bits(request):
    return request.param


@pytest.fixture
def twins(device, bits):
    """SD 1.x pipelines, of which one is compiled and has its graphs."""
    return Twins(device, bits).compile()
