"""From a pod's plan, through the agent and its records, to the arbiter."""

import tempfile
from pathlib import Path

import pytest

from fairslice.core.allocation.plans import Place, PodPlan
from fairslice.core.units import GIB
from fairslice.sim.machine import Card
from hack.harness.kubernetes_node import CONTAINER, KubernetesNode
from hack.harness.standalone import WORKLOAD
from tests.splits import assert_split_settles


@pytest.mark.slow
def test_a_plans_pool_weight_divides_the_gpu_even_after_a_restart_with_no_api_server():
    with (
        tempfile.TemporaryDirectory() as root,
        KubernetesNode(Path(root), [Card(16 * GIB)], mode="controller") as node,
    ):
        node.start_agent()
        gpu, programs = next(iter(node.kubelet.offered)).partition("::")[0], []
        for name, pool, weight in (("a", "crowd", 1), ("b", "crowd", 1), ("c", "lone", 4)):
            plan = PodPlan(
                places=(Place(containers=(CONTAINER,), gpus=(gpu,), slices=4),), pool=pool, pool_weight=weight
            )
            folder = node.admit_pod(name, 4, {"plan": plan.text(), "time-share": 0})
            programs.append(node.container(folder, gpu, *WORKLOAD, "--kernel-us=5000"))
        for program in programs:
            program.hear()

        def parts(seconds):
            return node.measure(seconds, [[program.pid] for program in programs])

        shares = [0.5, 0.5, 4]  # with no pools, they would be equal
        assert_split_settles(parts, shares, window_s=2)
        node.api.down()
        node.stop_agent()
        node.start_agent()
        assert_split_settles(parts, shares, window_s=2)
