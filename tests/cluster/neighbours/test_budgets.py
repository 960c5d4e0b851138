"""A tenant's disruption budget, under the real Eviction API."""

import pytest

from hack.cluster.waiting import wait_until
from tests.cluster.deciding import deciding, gpu_node, pod
from tests.core.pools.objects import pool

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


def test_a_budget_keeps_borrowed_gpus_from_their_owner_only_for_a_while(control_plane):
    with deciding(control_plane, pools={"minimumRunSeconds": 0, "budgetPatienceSeconds": 10}) as plane:
        plane.add_nodes(gpu_node("n", 1))
        plane.create(
            pool("borrower", namespaces=["default"]), pool("owner", namespaces=["default"], guarantee=1)
        )
        guarded = pod("guarded", {"slices": 64}, labels={"pool": "borrower", "app/x": "x"})
        wait_until("the pools are known", lambda: "schedulingGates" in plane.dry_run(guarded)[0]["spec"])
        plane.create(guarded)
        plane.kubectl("create", "poddisruptionbudget", "x", "--selector=app/x=x", "--min-available=1")
        plane.wait_for_bound({"guarded": 1})

        plane.create(
            pod("firm", {"slices": 64}, labels={"pool": "owner"}, priorityClassName="fairslice-normal")
        )
        plane.wait_for_condition("firm", "fairslice.io/Admitted", "NoRoom")
        plane.wait_for_bound({"firm": 1})
        (event,) = wait_until("it is told", lambda: plane.events("Preempted"))
        assert "disruption budget" in event["message"]
