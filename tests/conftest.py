import os

import pytest
from hypothesis import HealthCheck, Phase, settings

from fairslice.core.units import GIB
from fairslice.sim.machine import Card
from hack.harness.api_server import ApiServer
from hack.harness.standalone import Node

# pytest shows the values of a failed assertion only in test modules, and in these.
pytest.register_assert_rewrite(*(f"tests.cluster.{name}" for name in ("explaining", "observe", "pods")))

# A command that a test gives no kubeconfig must find none, least of all somebody's real one.
os.environ["KUBECONFIG"] = "/nonexistent/kubeconfig"
os.environ.pop("KUBERNETES_SERVICE_HOST", None)
# It would choose among the simulated GPUs too.
os.environ.pop("CUDA_VISIBLE_DEVICES", None)

# Shrinking a failure through runs of the model would take minutes.
settings.register_profile(
    "seeded",
    phases=[Phase.explicit, Phase.generate],
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("in_full") and not item.config.getoption("--in-full"):
        pytest.skip("CI cannot afford it: use --in-full")


def pytest_addoption(parser):
    parser.addoption("--in-full", action="store_true", help="test at greater length than CI can afford")


@pytest.fixture
def in_full(request):
    return request.config.getoption("--in-full")


@pytest.fixture
def api(tmp_path):
    """A stand-in for the API server."""
    with ApiServer(tmp_path) as api:
        yield api


@pytest.fixture(scope="session")
def _shared_node(tmp_path_factory):
    with Node(tmp_path_factory.mktemp("node"), [Card(16 * GIB), Card(24 * GIB)]) as node:
        node.start_agent()
        yield node


@pytest.fixture
def node(_shared_node):
    """A running agent with cards of 16 and 24 GiB and no tenants. Tests must leave it in good health."""
    yield _shared_node
    _shared_node.end_programs()


@pytest.fixture
def make_node(tmp_path):
    """Makes a node of the test's own, to configure or to break. Its agent is not started."""
    made = []

    def make(*cards, **settings):
        folder = tmp_path / f"node{len(made)}"
        made.append(Node(folder, cards or [Card(16 * GIB)], **settings))
        return made[-1]

    yield make
    for each in made:
        each.__exit__()
