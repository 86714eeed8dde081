import pytest

from . import emulator


@pytest.fixture(scope="session")
def vendor(request):
    return request.config.getoption("emulate")


@pytest.fixture
def launches(backend):
    """Gives the launches since its last call."""
    emulator.take_launches(backend)
    return lambda: emulator.take_launches(backend)


@pytest.fixture
def real_chip(backend):
    """The multiprocessors of an H100 or an MI300X, which decide how work is split."""
    with emulator.chip_of(backend, {"cuda": 132, "hip": 304}[backend]):
        yield
