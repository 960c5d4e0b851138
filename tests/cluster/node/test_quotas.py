"""A container's memory quota holds, whoever its processes are and however they were started."""

import shlex

import pytest

from hack.cluster.waiting import wait_until
from tests.cluster.observe import metric, samples
from tests.cluster.pods import CONTEXT_MIB, PROGRAM, container, filled, fresh_namespace, pod

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("agent")]

FILL = shlex.join([*PROGRAM, "fill"])

NOTEBOOK = f"""
set -e
ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key
ssh-keygen -q -t ed25519 -N '' -f /root/key
install -D -m 644 /root/key.pub /home/guest/.ssh/authorized_keys
mkdir -p /run/sshd
/usr/sbin/sshd -o ListenAddress=127.0.0.1
exec {shlex.join(PROGRAM)} hold=512 wait
"""

LOGINS = {
    "env -i": f"env -i {FILL}",
    "su": f"su --login guest --command '{FILL}'",
    "sudo": f"su guest --command 'sudo {FILL}'",
    "ssh": f"ssh -q -i /root/key -o StrictHostKeyChecking=no guest@127.0.0.1 {FILL}",
}


@pytest.fixture(scope="module")
def notebook(cluster, agent):
    """A pod with 8 slices and an sshd, in which root holds 512 MiB."""
    with fresh_namespace(cluster, profile="baseline") as namespace:
        namespace.start(pod("notebook", container(8, "", command=["sh", "-c", NOTEBOOK], securityContext={})))
        namespace.report("notebook")
        yield namespace


@pytest.mark.parametrize("login", LOGINS)
def test_the_containers_one_quota_covers_a_process_started_through(notebook, login):
    report = notebook.execute("notebook", "sh", "-c", LOGINS[login])

    assert report == filled(8, others_mib=512 + CONTEXT_MIB)


def test_a_pods_own_variables_and_labels_change_neither_its_quota_nor_its_pool(agent, namespace):
    variables = {
        "LD_PRELOAD": "libz.so.1",
        "LD_LIBRARY_PATH": "/usr/local/nvidia/lib64",  # another way to the driver
        "FAIRSLICE_MEMORY": "16Gi",
        "FAIRSLICE_POOL": "research",
        "FAIRSLICE_ENFORCEMENT": "off",
        "NVIDIA_VISIBLE_DEVICES": "all",
    }
    env = [{"name": name, "value": value} for name, value in variables.items()]
    hopeful = pod("hopeful", container(4, "fill wait", env=env))
    hopeful["metadata"]["labels"] = {"fairslice.io/pool": "research"}
    namespace.start(hopeful)

    assert namespace.report("hopeful") == filled(4)
    (sample,) = wait_until(
        "the pod is in the metrics", lambda: samples(agent, namespace, "memory_limit_bytes")
    )
    assert sample.labels["pool"] == "default"


def test_a_pod_cannot_exempt_itself_by_an_annotation(namespace):
    namespace.start(pod("hopeful", container(4, "wait"), settings={"enforcement": "off"}))

    namespace.warning("hopeful", "unknown annotation", "enforcement")
    assert namespace.execute("hopeful", *PROGRAM, "fill") == filled(4)


def test_a_restricted_pod_is_given_nothing_writable_but_its_device_files(namespace):
    namespace.start(pod("pair", container(4, "look", name="tenant"), container(0, "look", name="plain")))

    tenant, plain = (namespace.report("pair", name)["mounts"] for name in ("tenant", "plain"))
    added = {path: access for path, access in tenant.items() if path not in plain}
    assert added["/etc/ld.so.preload"] == "ro"
    assert [path for path, access in added.items() if access != "ro" and "/dev/nvidia" not in path] == []


def test_a_refusal_shows_in_the_metrics_and_in_one_event(agent, namespace):
    namespace.start(pod("greedy", container(4, "fill wait")))

    wait_until(
        "the refusals are counted", lambda: metric(agent, namespace, "memory_refusals_total").get("greedy")
    )
    assert metric(agent, namespace, "memory_refusals_total")["greedy"] > 1
    assert len(namespace.warning("greedy", "quota")) == 1
