"""MPS and MIG, as the chart installs them."""

import pytest

from hack.cluster.waiting import wait_until
from tests.cluster.observe import Ledger
from tests.cluster.pods import SLICE_MIB, container, filled, pod

pytestmark = pytest.mark.cluster


@pytest.mark.in_full
def test_pods_get_mps_ceilings_and_mig_instances_and_outlive_the_agents_pod(agent_on, namespace):
    # GPU 0 has 13 slices beside its MPS server. The instances have 20 and 80.
    agent = agent_on("4Gi,40Gi:1g.5Gi+3g.20Gi", config={"mig": True, "mps": "all"})
    wait_until("the MPS server runs", lambda: 'fairslice_agent_up{part="mps"} 1' in agent.scrape())
    greedy = [
        {"name": "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "value": "100"},
        {"name": "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "value": "0=16G"},
        {"name": "CUDA_MPS_PIPE_DIRECTORY", "value": "/nowhere"},
    ]
    namespace.start(
        pod("greedy", container(4, "fill describe spin", env=greedy)),
        pod("plain", container(8, "fill describe spin")),
        pod("instance", container(80, "fill describe wait")),
    )
    assert [namespace.report(name) for name in ("greedy", "plain", "instance")] == list(
        map(filled, (4, 8, 80))
    )
    assert namespace.report("greedy", number=1) == {"devices": 1, "mps": 1, "multiprocessors": 31}
    assert namespace.report("plain", number=1) == {"devices": 1, "mps": 1, "multiprocessors": 62}
    assert namespace.report("instance", number=1) == {"devices": 1, "mps": 0, "multiprocessors": 42}
    ledger = Ledger(agent, namespace)
    assert ledger.memory_mib(gpu=3) == {"instance": 80 * SLICE_MIB}

    agent.kubectl("delete", "pod", agent.pod()["metadata"]["name"])
    agent.wait_until_serving()
    wait_until("narrow kernels still run side by side", lambda: sum(ledger.time_parts(0.5).values()) > 1.2)
    assert namespace.undisturbed() == {"greedy", "plain", "instance"}
    assert not namespace.warned("MPSMissed")
