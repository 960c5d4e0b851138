"""From a program on the simulated GPU, through a real agent, to what the commands say."""

import contextlib
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from fairslice.core.units import GIB, MIB
from fairslice.sim.machine import Card
from hack.cluster.waiting import wait_until
from hack.harness.kubernetes_node import KubernetesNode
from hack.harness.standalone import WORKLOAD
from tests.core.explain.builders import as_json, fairslice

pytestmark = pytest.mark.slow

# As the CUDA runtime does, it releases its context on its way out.
TIDY_DEATH = """
from fairslice.sim.workload import Gpu
gpu = Gpu()
gpu.allocate(2 << 30)
gpu.call("cuDevicePrimaryCtxRelease_v2", 0)
"""


def explained(name, where, cause):
    """Waits until that is the first cause."""

    def attempt():
        if fairslice("explain", name, where).exit_code == 0:
            found = as_json("explain", name, where)
            return found["causes"][0]["name"] == cause and found
        return None

    return wait_until(f"{name} is explained by {cause}", attempt)


def test_a_standalone_agent_tells_a_limit_from_contention_and_from_a_command_that_died(node):
    where, busy = f"--agent=127.0.0.1:{node.port}", (*WORKLOAD, "--kernel-us=5000")
    node.tenant("--memory 1Gi --gpu 0 --time-limit 0.3 --name capped", *busy)
    for name, share in (("large", 0.6), ("small", 0.2)):
        node.tenant(f"--memory 1Gi --gpu 1 --time-share {share} --name {name}", *busy)
    assert node.tenant("--memory 1Gi --name greedy", sys.executable, "-c", TIDY_DEATH).wait() == 0

    explained("capped", where, "AtOwnLimit")
    explained("small", where, "FairContention")
    died = explained("greedy", where, "OutOfMemory")
    assert "of which CUDA contexts took 300Mi" in died["causes"][0]["summary"]
    assert died["suggestions"][0]["request"] == {"--memory": "2.75Gi"}

    def shown():
        return {line["pod"]: line for line in as_json("top", where)["containers"]}

    lines = wait_until("the dead command has left", lambda: len(lines := shown()) == 3 and lines)
    assert [(line["index"], line["time_share"], line["used_bytes"]) for line in lines.values()] == [
        (0, pytest.approx(4 / 63, abs=1e-6), 300 * MIB),
        (1, 0.6, 300 * MIB),
        (1, 0.2, 300 * MIB),
    ]
    wait_until("shares show", lambda: (now := shown())["large"]["busy"] > 2 * now["small"]["busy"] > 0)
    assert "did you mean 'small'?" in fairslice("explain", "smal", where).stderr

    def is_told_of_the_arbiter():
        with contextlib.suppress(ProcessLookupError, KeyError):
            os.kill(node.children()["arbiter"], signal.SIGKILL)
        return "arbiter is down" in fairslice("explain", "small", where).stdout

    wait_until("an arbiter that does not stay up is named", is_told_of_the_arbiter)


def test_the_figures_of_a_refusal_outlast_the_container_its_tenant_and_the_agent():
    with tempfile.TemporaryDirectory() as folder, KubernetesNode(Path(folder), [Card(16 * GIB)]) as node:
        node.start_agent()
        steps = (*WORKLOAD, "--hold-mib=512", "--fill-mib=1024")
        assert node.container(node.admit_pod("greedy", 8), node.machine.uuids[0], *steps).wait() == 0
        status = {"phase": "Failed", "containerStatuses": [{"name": "main", "state": {"terminated": {}}}]}
        node.api.put("pods", {"metadata": {"namespace": "default", "name": "greedy"}, "status": status})
        wait_until("its tenant is identified", lambda: node.api.objects("gpupods"))
        node.background.call(node.kubelet.held.clear)
        wait_until(
            "it is released", lambda: node.api.objects("gpupods")[0]["status"]["containers"][0]["ended"]
        )
        node.stop_agent()

        found = explained("greedy", f"--kubeconfig={node.api.kubeconfig}", "OutOfMemory")
        (gpu,) = found["containers"][0]["gpus"]
        held_bytes = (300 + 512 + 1024) * MIB
        assert (gpu["refusal"]["size_bytes"], gpu["refusal"]["used_bytes"]) == (GIB, held_bytes)
        assert (gpu["peak_bytes"], gpu["context_bytes"], gpu["quota_bytes"]) == (
            held_bytes,
            300 * MIB,
            2 * GIB,
        )
        (owner,) = node.api.objects("gpupods")[0]["metadata"]["ownerReferences"]
        assert owner["uid"] == node.api.objects("pods")[0]["metadata"]["uid"]
