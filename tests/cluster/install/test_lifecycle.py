"""An operator's way from nothing to nothing, by the very commands of the manual."""

import json
from contextlib import suppress

import pytest

from hack.cluster import images
from hack.cluster.agent import SLICES, STATE_DIR, Agent
from hack.cluster.control_plane import KUBECONFIG
from hack.cluster.waiting import wait_until
from tests import manual
from tests.cluster import explaining
from tests.cluster.observe import Ledger
from tests.cluster.pods import CONTEXT_MIB, PROGRAM, container, filled, pod

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

IMAGE = "registry.example.com/fairslice"
INSTALL, UPGRADE = "docs/how-to/install.md", "docs/how-to/upgrade-or-remove.md"
OLD, NEW = "0.1.0", "0.1.1"

# Out of proportion to their memory, so that the split shows that the plans are still obeyed.
SHARES = {"small": 0.2, "large": 0.6}


@pytest.fixture
def agent(cluster, installer):
    """Of a cluster that has no fairslice yet."""
    installer.remove()
    for version in (OLD, NEW):
        cluster.node.name_image(images.AGENT, f"{IMAGE}:{version}")
    yield Agent(cluster)
    cluster.kubectl("delete", "pod", "first-pod", "--ignore-not-found")
    installer.remove()


def follow(cluster, page, heading, version=OLD):
    variables = {"KUBECONFIG": KUBECONFIG, "IMAGE": IMAGE, "VERSION": version}
    script = f"cd {manual.CHECKOUT}\n{manual.script(page, heading)}"
    return cluster.sandbox.run("bash", "-euc", script, env=variables, timeout_s=280)


@pytest.mark.timeout(600)
def test_install_use_upgrade_roll_back_and_remove(cluster, agent, namespace):
    untouched = node_metadata(cluster)

    follow(cluster, INSTALL, "Install")
    assert follow(cluster, INSTALL, "A first pod").endswith("This GPU has 4096 MiB\n")
    wait_until("the node is labelled", lambda: "nvidia.com/gpu.count" in node_metadata(cluster)["labels"])

    explaining.doctor_finds_all_well(cluster)
    explaining.tenant_learns_each_cause(cluster, agent, namespace)

    namespace.start(pod("whole-card", container(63, "wait")))  # so that the next two share the other
    namespace.start(
        *(
            pod(name, container(8, "hold=512 spin"), settings={"time-share": str(share)})
            for name, share in SHARES.items()
        )
    )
    tenants, ledger = namespace.container_ids(), Ledger(agent, namespace)
    ledger.assert_split(SHARES)

    for heading, version in [("Upgrade", NEW), ("Roll back", OLD)]:
        follow(cluster, UPGRADE, heading, NEW)
        wait_for_version(agent, version)
        ledger.assert_split(SHARES)
        namespace.start(pod(f"after-{version}", container(4, "fill")))
        assert namespace.report(f"after-{version}") == filled(4)
        assert namespace.container_ids().items() >= tenants.items()
    assert "/Pod/rival-1/main" in explaining.remembered(cluster)

    leave_two_pods_waiting(namespace)
    follow(cluster, UPGRADE, "Remove")

    for name in ("unplaced", "gated"):
        waiter = namespace.kubectl.get("pod", name)
        assert (waiter["status"]["reason"], waiter["spec"].get("schedulingGates")) == (
            "FairsliceRemoved",
            None,
        )
    wait_until("the agent and its offer are gone", agent.is_gone)
    ledger.assert_split(dict.fromkeys(SHARES, 0.5))
    assert namespace.execute("small", *PROGRAM, "fill") == filled(8, others_mib=512 + CONTEXT_MIB)
    assert namespace.container_ids() == tenants
    namespace.start(pod("plain", container(0, "look"), settings={"time-limit": "0.5"}))
    assert_only_the_documented_remains(cluster, untouched)


def node_metadata(cluster):
    metadata = cluster.kubectl.get("node", cluster.node.name)["metadata"]
    return {key: metadata[key] for key in ("labels", "annotations")}


def wait_for_version(agent, version):
    def images_in_use():
        return {each["spec"]["containers"][0]["image"] for each in agent.kubectl.list("pods")}

    wait_until(f"only {version} runs", lambda: images_in_use() == {f"{IMAGE}:{version}"})
    agent.wait_until_serving()


def leave_two_pods_waiting(namespace):
    gated = pod("gated", container(4, "wait"), settings={"gang-size": "2"})
    gated["metadata"]["labels"] = {"fairslice.io/gang": "incomplete"}
    namespace.kubectl.apply(gated, pod("unplaced", container(4, "wait"), nodeSelector={"no": "node"}))
    assert namespace.kubectl.get("pod", "gated")["spec"]["schedulingGates"]


def objects_that_name_fairslice(cluster):
    """Users' pods, and what was said about them, are the users' own."""
    kinds = set(cluster.kubectl("api-resources", "--verbs=list", "--output=name").split())
    kinds -= {"pods", "events", "events.events.k8s.io"}
    found = cluster.kubectl.list(",".join(kinds), "--all-namespaces")
    return {
        f"{each['kind']}/{each['metadata']['name']}"
        for each in found
        if "fairslice" in json.dumps(each["metadata"])
    }


def assert_only_the_documented_remains(cluster, untouched):
    wait_until("the last of its pods is gone", lambda: not cluster.kubectl.within("fairslice").list("pods"))
    kept = {"Namespace/fairslice", "ServiceAccount/default", "ConfigMap/kube-root-ca.crt"}
    kept |= {"CustomResourceDefinition/pools.fairslice.io", "ConfigMap/fairslice-profiles"}
    kept.add("APIService/v1alpha1.fairslice.io")  # the API server keeps one for each group that has a CRD
    with suppress(TimeoutError):
        wait_until("the garbage is collected", lambda: objects_that_name_fairslice(cluster) == kept)
    assert objects_that_name_fairslice(cluster) == kept

    assert node_metadata(cluster) == untouched
    assert cluster.kubectl.get("node", cluster.node.name)["status"]["allocatable"].get(SLICES, "0") == "0"
    folders = ("/var/lib", "/var/lib/kubelet/device-plugins", "/run")
    assert cluster.node.sandbox.run("find", *folders, "-maxdepth", "1", "-name", "*fairslice*").split() == [
        STATE_DIR
    ]
