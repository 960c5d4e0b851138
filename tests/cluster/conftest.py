import os

import pytest

from hack.cluster import tools


@pytest.fixture(scope="package", autouse=True)
def _machine_can_run_the_cluster():
    if obstacle := tools.obstacle():
        if os.environ.get("FAIRSLICE_REQUIRE_CLUSTER") == "1":
            pytest.fail(obstacle, pytrace=False)
        pytest.skip(obstacle)
