import pytest


@pytest.fixture(scope="session")
def vendor(request):
    return request.config.getoption("emulate")


def pytest_collection_modifyitems(config, items):
    vendor = config.getoption("emulate")
    items[:] = [item for item in items if all(mark.args == (vendor,) for mark in item.iter_markers("vendor"))]
