"""Pods of several containers: each has its own quota, whatever its kind and its place in the list."""

import re
from itertools import permutations, starmap

import pytest

from hack.cluster.waiting import wait_until
from tests.cluster.observe import Ledger, assert_metric_becomes, metric
from tests.cluster.pods import MIB, SLICE_MIB, container, filled, pod

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("agent")]


def quotas_bytes(sizes):
    return {name: slices * SLICE_MIB * MIB for name, slices in sizes.items()}


def test_slices_that_an_init_container_passes_on_carry_no_stale_quota(agent, namespace):
    # The slices of the init container, and of each container after it.
    shapes = {
        "smaller": (2, {"app": 6}),
        "equal": (4, {"app": 4}),
        "larger": (8, {"app": 3}),
        "feeds-two": (8, {"first": 3, "second": 5}),
    }
    namespace.start(
        *(
            pod(
                name,
                *(container(slices, "fill wait", name=app) for app, slices in apps.items()),
                initContainers=[container(init_slices, "fill", name="init")],
            )
            for name, (init_slices, apps) in shapes.items()
        )
    )

    for name, (init_slices, apps) in shapes.items():
        for each, slices in {"init": init_slices, **apps}.items():
            assert namespace.report(name, each) == filled(slices), f"{name}/{each}"
    running = {f"{name}/{app}": slices for name, (_, apps) in shapes.items() for app, slices in apps.items()}
    assert_metric_becomes(agent, namespace, "memory_limit_bytes", quotas_bytes(running))


def test_an_init_container_and_its_app_book_the_larger_of_their_requests_not_the_sum(agent, namespace):
    namespace.start(
        pod("staged", container(50, "fill wait"), initContainers=[container(40, "fill", name="init")])
    )
    namespace.start(pod("rest", container(13, "fill wait")))

    assert (namespace.report("staged"), namespace.report("rest")) == (filled(50), filled(13))
    assert Ledger(agent, namespace).memory_mib(0) == {"staged": 50 * SLICE_MIB, "rest": 13 * SLICE_MIB}


def test_a_running_init_container_gets_its_pods_settings_and_name(agent, namespace):
    init = container(4, "hold=2 spin", name="init")
    namespace.kubectl.apply(
        pod("slow", container(6, "wait"), initContainers=[init], settings={"time-limit": "0.3"})
    )
    namespace.report("slow", "init")
    wait_until("its status shows it", namespace.container_ids)

    Ledger(agent, namespace).assert_limits({"slow/init": 0.3})
    assert metric(agent, namespace, "memory_limit_bytes")["slow/init"] == 4 * SLICE_MIB * MIB


def test_a_sidecar_keeps_a_quota_of_its_own_beside_the_app(agent, namespace):
    sidecar = container(3, "fill wait", name="sidecar", restartPolicy="Always")
    namespace.start(pod("pair", container(5, "fill wait"), initContainers=[sidecar]))

    assert (namespace.report("pair", "sidecar"), namespace.report("pair")) == (filled(3), filled(5))
    assert Ledger(agent, namespace).memory_mib() == {"pair/sidecar": 3 * SLICE_MIB, "pair": 5 * SLICE_MIB}
    assert_metric_becomes(
        agent, namespace, "memory_limit_bytes", quotas_bytes({"pair/sidecar": 3, "pair": 5})
    )


def test_in_any_order_gpu_containers_get_their_own_quotas_and_plain_ones_nothing(agent, namespace):
    orders = {"-".join(map(str, order)): order for order in set(permutations([2, 5, 0, 0]))}

    def member(place, slices):
        return container(slices, "fill wait" if slices else "look", name=f"c{place}")

    namespace.start(*(pod(name, *starmap(member, enumerate(order))) for name, order in orders.items()))

    sizes = {}
    for name, order in orders.items():
        for place, slices in enumerate(order):
            report = namespace.report(name, f"c{place}")
            if slices:
                assert report == filled(slices), name
                sizes[f"{name}/c{place}"] = slices
            else:
                assert not report["intercepted"]
                assert not [path for path in report["mounts"] if re.search("cuda|nvidia|fairslice", path)]
    assert_metric_becomes(agent, namespace, "memory_limit_bytes", quotas_bytes(sizes))
