"""The chart on OpenStack: real Keystone and Placement, inside the cluster's network."""

import ctypes
import json
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner

from fairslice.cli import main
from fairslice.core.openstack.consumption import GPU_MILLI, MEMORY_MIB
from hack.cluster.control_plane import API_ADDRESS
from hack.cluster.waiting import wait_until
from hack.openstack.cloud import Cloud, obstacle
from tests.cluster import deciding
from tests.cluster.deciding import condition
from tests.cluster.pods import container, pod
from tests.core.pools.objects import pool
from tests.native.tools import unavailable

pytestmark = pytest.mark.cluster

CLONE_NEWNET = 0x40000000


@contextmanager
def in_network_of(sandbox):
    """For this thread, and for the threads and processes that it starts."""

    def enter(network):
        assert ctypes.CDLL(None).setns(network.fileno(), CLONE_NEWNET) == 0

    with Path("/proc/thread-self/ns/net").open() as own, Path(f"/proc/{sandbox.pid}/ns/net").open() as inner:
        enter(inner)
        try:
            yield
        finally:
            enter(own)


@pytest.fixture
def cloud(cluster, tmp_path):
    if reason := obstacle():
        unavailable(reason)
    with in_network_of(cluster.node.sandbox), Cloud(tmp_path, API_ADDRESS) as cloud:
        yield cloud


@pytest.fixture
def project(cluster, cloud, agent_on, namespace):
    """That of the namespace and of the node's instance. The credentials have the least roles that will do."""
    project, instance = cloud.add_project(), str(uuid.uuid4())
    register = ["openstack", "register", f"--clouds-file={cloud.clouds_file}", "--os-cloud=admin"]
    assert CliRunner().invoke(main, register).exit_code == 0
    cloud.set_limits(project, gpu_guarantee_milli=0, gpu_maximum_milli=500)
    cloud.add_user("keystone", "reader", system_scope="all")
    cloud.add_application_credential("placement", "service", cloud.add_project())
    cloud.add_application_credential("nova", "reader", project)
    cloud.compute.add_server(instance, project, "host-1", "g2", {"pci_passthrough:alias": "gpu:2"})
    drive = "/var/lib/config-drive"
    cluster.node.sandbox.write(f"{drive}/openstack/latest/meta_data.json", json.dumps({"uuid": instance}))

    clouds = {name: name for name in ("keystone", "placement", "nova")}
    openstack = {"clouds": clouds, "cluster": "test", "intervalSeconds": 2}
    kubectl, secret = cluster.kubectl.within("fairslice"), {"clouds.yaml": cloud.clouds_file.read_text()}
    kubectl.apply(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "fairslice"}},
        {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": "fairslice-openstack"},
            "stringData": secret,
        },
    )
    values = {"controller": {"replicas": 1, "config": {"openstack": openstack}}}
    agent = agent_on("1x16Gi", mode="controller", config={"configDrive": drive}, values=values)
    kubectl("label", "namespace", namespace.name, f"fairslice.io/openstack-project={project}")
    yield project
    namespace.delete()
    agent.remove()
    kubectl("delete", "pools", "--all")
    kubectl("delete", "secret", "fairslice-openstack")


def test_limits_decide_what_runs_and_placement_shows_it_and_an_outage_changes_nothing(
    cluster, cloud, project, namespace
):
    def synced():
        return [
            condition(each, "Synced").get("reason")
            for each in cluster.kubectl.list("pools")
            if "status" in each and each["metadata"]["name"] == f"openstack-{project}"
        ]

    def written_by_hand():
        """A spec's every change raises its generation."""
        return {
            each["metadata"]["name"]: [
                each["metadata"].get(key) for key in ("uid", "generation", "labels", "annotations")
            ]
            for each in cluster.kubectl.list("pools")
            if each["metadata"]["name"] != f"openstack-{project}"
        }

    def third_of_the_card(name):
        return pod(name, container(21, "wait"))

    def is_held_back(name):
        return (
            condition(namespace.kubectl.get("pod", name), "fairslice.io/Admitted").get("reason")
            == "OverMaximum"
        )

    def placement_shows(pods):
        usage = {GPU_MILLI: 333 * pods, MEMORY_MIB: 21 * 256 * pods} if pods else {}
        wait_until(f"Placement shows {pods} pods", lambda: cloud.usage(project) == usage)

    ours = cluster.kubectl.within("fairslice")
    mounts_it = {
        kind: any("fairslice-openstack" in json.dumps(each["spec"]) for each in ours.list(kind))
        for kind in ("deployments", "daemonsets")
    }
    assert mounts_it == {"deployments": True, "daemonsets": False}

    wait_until("the project has a Pool", lambda: synced() == ["Synced"])
    # An administrator's: one has our label, and one a name like ours. Neither has a namespace to keep it.
    copy = pool("a-copy", maximum=7)
    copy["metadata"]["labels"] = {"fairslice.io/openstack-project": project}
    cluster.kubectl.apply(copy, pool("openstack-mine", maximum=7))
    theirs = written_by_hand()
    assert len(theirs) == 2
    namespace.start(third_of_the_card("first"))
    namespace.kubectl.apply(third_of_the_card("second"))
    wait_until("the second pod is over the limit", lambda: is_held_back("second"))
    placement_shows(1)

    cloud.set_limits(project, gpu_maximum_milli=700)
    wait_until("the second pod runs", lambda: namespace.undisturbed() == {"first", "second"})
    placement_shows(2)
    namespace.delete()
    placement_shows(0)

    machine = cluster.kubectl.get("gpunode", cluster.node.name)["status"]["machine"]
    assert (machine["flavor"], machine["zone"], machine["missingGpus"]) == ("g2", "zone-a", 1)
    assert cluster.kubectl.within("default").list("events", "--field-selector=reason=GPUsMissing")

    namespace.start(third_of_the_card("before"))
    running = namespace.container_ids()
    cloud.stop("keystone")
    wait_until("the Pool tells of the outage", lambda: synced() == ["KeystoneUnavailable"])
    namespace.start(third_of_the_card("during"))
    namespace.kubectl.apply(third_of_the_card("beyond"))
    wait_until("the last good limit holds", lambda: is_held_back("beyond"))
    assert namespace.undisturbed() == {"before", "during"}
    assert running.items() <= namespace.container_ids().items()

    cluster.kubectl("label", "namespace", namespace.name, "fairslice.io/openstack-project-")
    wait_until("the Pool goes with its last namespace", lambda: not synced())
    assert written_by_hand() == theirs


@pytest.mark.in_full
def test_spread_puts_a_burst_of_replicas_on_different_physical_hosts(control_plane):
    with deciding.deciding(control_plane, policy="spread") as cluster:
        for name in ("a1", "a2", "a3", "b1", "b2", "c1"):
            # By their room alone, the nodes of host a would take all three.
            node, gpu_node = deciding.gpu_node(name, gpus=1, slices=128 if name[0] == "a" else 64)
            gpu_node["status"]["machine"] = {"host": name[0]}
            cluster.add_nodes([node, gpu_node])
        cluster.create(deciding.pod("first", {"slices": 1}, nodeSelector={"host": "c1"}))
        cluster.wait_for_bound({"first": 1})
        uid = cluster.kubectl.get("node", "c1")["metadata"]["uid"]  # any object will do for an owner
        owner = {"apiVersion": "v1", "kind": "Node", "name": "c1", "uid": uid, "controller": True}
        replicas = [deciding.pod(f"web-{number}", {"slices": 16}) for number in range(3)]
        for replica in replicas:
            replica["metadata"]["ownerReferences"] = [owner]
        cluster.create(*replicas)
        cluster.wait_for_bound({"first": 1, "web": 3})
        assert {each["spec"]["nodeName"][0] for name, each in cluster.bound().items() if "web" in name} == {
            *"abc"
        }
