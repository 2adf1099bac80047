import pytest
from flight_support import SyntheticFlight


@pytest.fixture(scope="session")
def flight(landscape):
    return SyntheticFlight(landscape)
