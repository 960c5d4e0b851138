"""Consumption, against a real Placement, with an application credential that has only the role `service`."""

import asyncio
import json
import secrets
import uuid

import pytest

from fairslice.core.openstack.consumption import GPU_MILLI, MEMORY_MIB, providers
from fairslice.openstack.placement import Tree
from fairslice.openstack.service import PLACEMENT, CloudError, Service
from tests.core.openstack.rig import add_node, add_pod, new_books

pytestmark = pytest.mark.slow


class Publisher:
    """Each namespace is in a project of its own."""

    def __init__(self, cloud):
        self.cluster, self.cache = secrets.token_hex(4), new_books()
        self.projects = {namespace: secrets.token_hex(16) for namespace in ("vision", "speech")}
        self._cloud, self._tree = cloud, Tree(self.cluster)

    def publish(self, user="service", before=lambda method, path: None):
        """Returns the methods of its requests."""
        methods = []

        class Watched(Service):
            async def call(self, method, path, **options):
                methods.append(method)
                before(method, path)
                return await super().call(method, path, **options)

        async def publish():
            async with Watched(PLACEMENT, self._cloud.clouds_file, user) as placement:
                await self._tree.publish(placement, providers(self.cache, self.projects))

        asyncio.run(publish())
        return methods

    def milli(self):
        usages = {namespace: self._cloud.usage(project) for namespace, project in self.projects.items()}
        return {namespace: usage[GPU_MILLI] for namespace, usage in usages.items() if usage}

    def paths(self):
        """By node."""
        listed = self._cloud.placement("GET", "/resource_providers")["resource_providers"]
        prefix = f"fairslice:{self.cluster}:"
        return {
            each["name"].removeprefix(prefix): f"/resource_providers/{each['uuid']}"
            for each in listed
            if each["name"].startswith(prefix)
        }


@pytest.fixture
def publisher(cloud):
    publisher = Publisher(cloud)
    add_node(publisher.cache, "a", gpus=2)
    add_pod(publisher.cache, "vision", "a", slices=16)
    return publisher


def test_usage_follows_the_pods_and_a_repeat_writes_nothing(cloud, publisher):
    add_node(publisher.cache, "b")
    add_pod(publisher.cache, "vision", "b", slices=32)
    ending = add_pod(publisher.cache, "speech", "b", slices=32)
    publisher.publish()
    assert cloud.usage(publisher.projects["vision"]) == {GPU_MILLI: 750, MEMORY_MIB: 48 * 256}
    path = publisher.paths()["a"]
    assert cloud.placement("GET", f"{path}/inventories")["inventories"][GPU_MILLI]["total"] == 2000
    assert cloud.placement("GET", f"{path}/traits")["traits"] == ["CUSTOM_FAIRSLICE_MODEL_NVIDIA_T4"]
    assert set(publisher.publish()) == {"GET"}
    assert publisher.publish() == ["GET"]

    publisher.cache.set_pod(ending, None)
    add_pod(publisher.cache, "vision", "b", slices=32)  # on a card that was full
    publisher.publish()
    assert publisher.milli() == {"vision": 1250}

    publisher.cache.set_report("b", None)
    publisher.publish()
    assert (publisher.milli(), set(publisher.paths())) == ({"vision": 250}, {"a"})


def test_placement_takes_charges_above_a_card_and_pods_on_a_faulty_one(publisher):
    add_node(publisher.cache, "b", healthy=False)
    add_pod(publisher.cache, "speech", "b", slices=56, time_ppm=100_000)
    add_pod(publisher.cache, "speech", "b", slices=8, time_ppm=900_000)
    publisher.publish()
    assert publisher.milli()["speech"] == 875 + 900


def test_a_write_that_meets_a_newer_generation_is_made_again(cloud, publisher):
    publisher.publish()
    path, pending = publisher.paths()["a"], {"inventories", "allocations"}
    (consumer,) = cloud.placement("GET", f"{path}/allocations")["allocations"]

    def interfere(method, target):
        if method != "GET" and (kind := target.rpartition("/")[2]) in pending:
            pending.remove(kind)
            held = cloud.placement("GET", f"/allocations/{consumer}")
            next(iter(held["allocations"].values()))["resources"][GPU_MILLI] += 1
            cloud.placement("PUT", f"/allocations/{consumer}", held)

    add_node(publisher.cache, "a", gpus=3)
    add_pod(publisher.cache, "vision", "a", slices=16)
    assert publisher.publish(before=interfere).count("POST") == 2
    assert (publisher.milli(), pending) == ({"vision": 500}, set())
    assert cloud.placement("GET", f"{path}/inventories")["inventories"][GPU_MILLI]["total"] == 3000


def test_withdrawing_leaves_novas_providers_and_other_clusters_alone(cloud, run, publisher):
    novas = cloud.placement("POST", "/resource_providers", {"name": "a", "uuid": str(uuid.uuid4())})
    other = Publisher(cloud)
    add_node(other.cache, "a")
    other.publish()
    publisher.publish()
    for removed in [f"fairslice:{publisher.cluster}", f"fairslice:{publisher.cluster}:a"], []:
        result = run("withdraw", f"--cluster={publisher.cluster}", "-o", "json", os_cloud="service")
        assert json.loads(result.output)["removed"] == removed
    assert publisher.cluster not in str(cloud.placement("GET", "/resource_providers"))
    assert (publisher.milli(), set(other.paths())) == ({}, {"a"})
    assert cloud.placement("GET", f"/resource_providers/{novas['uuid']}") == novas


def test_a_provider_that_is_refused_does_not_keep_back_the_others(cloud, publisher):
    cloud.placement("POST", "/resource_providers", {"name": f"fairslice:{publisher.cluster}:a"})
    add_node(publisher.cache, "b" * 253)
    add_pod(publisher.cache, "speech", "b" * 253, slices=64)
    with pytest.raises(CloudError, match="Conflicting resource provider name"):
        publisher.publish()
    assert publisher.milli() == {"speech": 1000}


def test_a_reader_may_not_publish(publisher):
    with pytest.raises(CloudError, match=r"Placement, as cloud 'reader'.*403"):
        publisher.publish("reader")
