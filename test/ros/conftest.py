import pytest
from node_support import plan_flight


@pytest.fixture(scope="session")
def frames(landscape, written_survey):
    return list(plan_flight(landscape, written_survey))
