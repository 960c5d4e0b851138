import pytest

from hack.harness.api_server import ApiServer


@pytest.fixture
def api(tmp_path):
    with ApiServer(tmp_path) as server:
        yield server
