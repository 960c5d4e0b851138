"""One cluster serves all these tests. Each test has a namespace of its own."""

import os

import pytest

from hack.cluster import images, tools
from hack.cluster.agent import Agent, Setup, published
from hack.cluster.cluster import running_cluster
from tests.cluster.pods import Namespace, fresh_namespace

# 63 and 95 slices. A pod goes to the fullest card that has room, so the first fills up first.
USUAL_CARDS = "1x16Gi,1x24Gi"


@pytest.fixture(scope="package", autouse=True)
def _machine_can_run_the_cluster():
    if obstacle := tools.obstacle():
        if os.environ.get("FAIRSLICE_REQUIRE_TOOLS") == "1":
            pytest.fail(obstacle, pytrace=False)
        pytest.skip(obstacle)


@pytest.fixture(scope="package")
def image_archive():
    return images.build(images.AGENT, images.TENANT)


@pytest.fixture(scope="package")
def cluster(image_archive):
    with running_cluster(image_archive) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def agent_on(cluster):
    """Returns the agent, installed anew if its `Setup` is not the one asked for."""
    agent = Agent(cluster)

    def on(cards, **differences):
        setup = Setup(cards, **differences)
        if setup != agent.setup:
            if agent.setup:
                agent.stop()
                agent.erase_state()
            agent.install(setup)
        return agent

    return on


@pytest.fixture(scope="module")
def agent(agent_on):
    return agent_on(USUAL_CARDS)


@pytest.fixture
def namespace(cluster):
    with fresh_namespace(cluster) as namespace:
        yield namespace


@pytest.fixture
def right_to_evict(cluster):
    objects = published("eviction.yaml")
    cluster.kubectl.apply(*objects)
    yield
    cluster.kubectl("delete", *(f"{each['kind']}/{each['metadata']['name']}" for each in objects))


@pytest.fixture(autouse=True)
def _agent_logs_no_traceback(request):
    """The kubelet replaces a crashed agent so quickly that a test could miss it."""
    if "cluster" not in request.fixturenames:
        yield
        return
    agent = Agent(request.getfixturevalue("cluster"))
    before = agent.log()
    yield
    assert "Traceback" not in agent.log().removeprefix(before)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Adds to a failure what the cluster has to say, before the test's pods are deleted."""
    report = yield
    fixtures = getattr(item, "funcargs", {})
    if report.failed and report.when == "call" and "cluster" in fixtures:
        report.sections.append(("agent's log", Agent(fixtures["cluster"]).log()[-8000:]))
        for value in fixtures.values():
            if isinstance(value, Namespace):
                report.sections.append((f"namespace {value.name}", value.describe()))
    return report
