"""The test cluster leaves the host as it found it, however it ends."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from hack.cluster import images, tools
from hack.cluster.sandbox import CommandError, Sandbox
from hack.cluster.waiting import wait_until

pytestmark = pytest.mark.cluster

# Each owner starts something, prints where it is, and then does as its standard input says.
REPORT_AND_OBEY = """
    print(json.dumps({"pid": sandbox.pid, "cgroup": str(sandbox.cgroup)}), flush=True)
    if input() == "raise":
        raise RuntimeError
"""

SANDBOX_OWNER = f"""
import json
from hack.cluster.sandbox import Sandbox
with Sandbox() as sandbox:
    sandbox.start("sleep", "infinity")
    sandbox.run("mkdir", "-p", "/sys/fs/cgroup/kubepods/nested", "/var/lib/kubelet")
    {REPORT_AND_OBEY}
"""

CLUSTER_OWNER = f"""
import json, sys
from hack.cluster.cluster import running_cluster
with running_cluster(sys.argv[1]) as cluster:
    sandbox = cluster.sandbox
    cluster.kubectl("run", "sleeper", "--image={images.BASE}")
    cluster.kubectl("wait", "--for=condition=Ready", "--timeout=90s", "pod/sleeper")
    {REPORT_AND_OBEY}
"""

SYSCTLS = [
    *("vm/overcommit_memory", "vm/panic_on_oom", "kernel/panic", "kernel/panic_on_oops"),
    *("kernel/keys/root_maxkeys", "kernel/keys/root_maxbytes", "net/ipv4/ip_forward"),
]
USUAL_FILES = [
    *("/var/lib/kubelet", "/var/lib/containerd", "/var/lib/etcd", "/var/lib/cni", "/var/log/pods"),
    *("/run/containerd", "/run/kubernetes", "/opt/containerd", "/usr/libexec/kubernetes", "~/.kube"),
]


def host_state():
    cgroups = (Path(folder) for folder, _, _ in os.walk("/sys/fs/cgroup"))
    return {
        "sysctls": {name: Path("/proc/sys", name).read_text() for name in SYSCTLS},
        "mounts": Path("/proc/self/mountinfo").read_text(),
        "links": socket.if_nameindex(),
        "files": [name for name in USUAL_FILES if Path(name).expanduser().exists()],
        # Other cgroups come and go on a live machine; these are the names that Kubernetes would leave.
        "cgroups": {str(cgroup) for cgroup in cgroups if cgroup.name.startswith(("kube", "k8s"))},
    }


def processes_in(cgroup):
    return [int(pid) for listing in cgroup.rglob("cgroup.procs") for pid in listing.read_text().split()]


def is_alive(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    return False


@contextmanager
def leaving_no_trace(program, *arguments):
    """Yields the running owner, for the test to end, and then looks for what is left."""
    before = host_state()
    with subprocess.Popen(
        [sys.executable, "-c", program, *arguments],
        cwd=tools.CHECKOUT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
        # A shell starts background jobs, and so perhaps this test run, with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as owner:
        place = json.loads(owner.stdout.readline())
        cgroup = Path(place["cgroup"])
        processes = processes_in(cgroup)
        assert place["pid"] in processes
        yield owner
        owner.wait(timeout=60)

    wait_until("the cgroup is removed", lambda: not cgroup.exists())
    wait_until("every process has ended", lambda: not any(map(is_alive, processes)))
    assert host_state() == before


ENDINGS = {
    "a normal end": lambda owner: owner.communicate("return\n"),
    "an exception": lambda owner: owner.communicate("raise\n"),
    "Ctrl-C": lambda owner: os.killpg(owner.pid, signal.SIGINT),
    "SIGKILL": lambda owner: os.killpg(owner.pid, signal.SIGKILL),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_sandbox_leaves_nothing_behind_after(ending):
    with leaving_no_trace(SANDBOX_OWNER) as owner:
        ENDINGS[ending](owner)


def test_a_cluster_with_a_running_pod_leaves_nothing_behind_when_its_owner_is_killed(in_full):
    if not in_full:
        pytest.skip("it starts one more cluster: use --in-full")
    with leaving_no_trace(CLUSTER_OWNER, images.build()) as owner:
        owner.kill()


def test_a_sandbox_cannot_write_to_the_hosts_root_file_system():
    with Sandbox() as sandbox:
        assert os.statvfs(sandbox.path("/")).f_flag & os.ST_RDONLY


def test_a_sandbox_has_no_route_out():
    with Sandbox() as sandbox:
        assert [link["ifname"] for link in json.loads(sandbox.run("ip", "-json", "link", "show", "up"))] == [
            "lo"
        ]


def test_the_machines_own_kubeconfig_is_never_used(monkeypatch, tmp_path):
    decoy = tmp_path / ".kube/config"
    decoy.parent.mkdir()
    decoy.write_text("{apiVersion: v1, kind: Config, current-context: production}")
    monkeypatch.setenv("KUBECONFIG", str(decoy))
    monkeypatch.setenv("HOME", str(tmp_path))

    with Sandbox() as sandbox, pytest.raises(CommandError, match="current-context is not set"):
        sandbox.run("kubectl", "config", "current-context")
