import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.faults.rig import Rig


@contextmanager
def _rig(card_count=1, **settings):
    # Not under tmp_path, which is too deep for the kubelet's sockets.
    with tempfile.TemporaryDirectory() as folder, Rig(Path(folder), card_count, **settings) as rig:
        yield rig
        log = rig.log_path.read_text()
    print(log)
    assert "Traceback" not in log


@pytest.fixture
def make_rig():
    """Its agent is not started."""
    with ExitStack() as stack:
        yield lambda *arguments, **settings: stack.enter_context(_rig(*arguments, **settings))


@pytest.fixture(scope="package")
def _shared_rig():
    with _rig(2, probationSeconds=1, scrapeIntervalSeconds=1) as rig:
        rig.start_agent()
        yield rig


@pytest.fixture
def rig(_shared_rig):
    """A running agent with two cards and no pods. Tests must leave it in good health."""
    yield _shared_rig
    _clear(_shared_rig)


def _clear(rig):
    rig.end_programs()
    for pod in rig.api.objects("pods"):
        rig.delete_pod(pod["metadata"]["name"])
    rig.see_metric("agent_tenants", 0)
    for event in rig.api.objects("events"):
        rig.api.remove("events", event["metadata"]["name"], event["metadata"]["namespace"])
