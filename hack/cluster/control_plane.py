"""etcd, the API server, the scheduler and the controller manager, with their keys and network."""

import json
import secrets
import subprocess

from hack.cluster.sandbox import ENVIRONMENT, Sandbox
from hack.cluster.waiting import wait_until

# The sandbox has no route to the outside, so these cannot clash with the host's networks.
BRIDGE = "cluster0"
API_ADDRESS = "10.240.0.1"
SERVICE_RANGE = "10.96.0.0/24"
API_SERVICE_ADDRESS = "10.96.0.1"

FOLDER = "/run/kubernetes"
KUBECONFIG = f"{FOLDER}/kubeconfig"
CERTIFICATE = f"{FOLDER}/server.crt"
KEY = f"{FOLDER}/server.key"
PROXY_SOCKET = f"{FOLDER}/proxy.sock"
TOKENS = f"{FOLDER}/tokens.csv"
# They are on by default from Kubernetes 1.36.
DRA_GATES = ("DRAConsumableCapacity", "DRAExtendedResource", "ResourceHealthStatus")
_GATES = "--feature-gates=" + ",".join(f"{gate}=true" for gate in DRA_GATES)


def start(sandbox: Sandbox, *, kubelets: bool = True) -> None:
    """Returns once the API server is ready. The other two programs catch up by themselves.

    Where there will be no kubelets, nothing taints a Node or evicts its pods for want of one.
    """
    _make_network(sandbox)
    _make_credentials(sandbox)
    sandbox.start("etcd", "--data-dir=/var/lib/etcd", "--logger=zap")
    sandbox.start(
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        f"--advertise-address={API_ADDRESS}",
        "--secure-port=443",
        f"--tls-cert-file={CERTIFICATE}",
        f"--tls-private-key-file={KEY}",
        f"--token-auth-file={TOKENS}",
        "--authorization-mode=RBAC",
        f"--service-cluster-ip-range={SERVICE_RANGE}",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--service-account-key-file={KEY}",
        f"--service-account-signing-key-file={KEY}",
        "--kubelet-preferred-address-types=InternalIP",
        "--allow-privileged",
        _GATES,
        # There is no kube-proxy, so it must call a webhook at its pods' addresses.
        "--enable-aggregator-routing",
        *([] if kubelets else ["--disable-admission-plugins=TaintNodesByCondition"]),
    )

    def is_ready() -> bool:
        sandbox.check_daemons()
        return sandbox.succeeds("kubectl", f"--kubeconfig={KUBECONFIG}", "get", "--raw=/readyz")

    wait_until("the API server is ready", is_ready)
    sandbox.start("kubectl", f"--kubeconfig={KUBECONFIG}", "proxy", f"--unix-socket={PROXY_SOCKET}")
    alone = [f"--kubeconfig={KUBECONFIG}", "--leader-elect=false", "--secure-port=0", _GATES]
    sandbox.start("kube-scheduler", *alone)
    sandbox.start(
        "kube-controller-manager",
        *alone,
        f"--root-ca-file={CERTIFICATE}",
        f"--service-account-private-key-file={KEY}",
        "--flex-volume-plugin-dir=/var/lib/flex-volumes",
        *([] if kubelets else ["--controllers=*,-node-lifecycle-controller"]),
    )


def _make_network(sandbox: Sandbox) -> None:
    sandbox.run("ip", "link", "add", BRIDGE, "up", "type", "bridge")
    sandbox.run("ip", "address", "add", f"{API_ADDRESS}/24", "dev", BRIDGE)
    # There is no kube-proxy. Pods find the API server because it really has its Service's address.
    sandbox.run("ip", "address", "add", f"{API_SERVICE_ADDRESS}/32", "dev", BRIDGE)


def _make_credentials(sandbox: Sandbox) -> None:
    """One self-signed key, and one administrator's token for the tests and all the cluster's programs."""
    token = secrets.token_hex(16)
    sandbox.write(TOKENS, f"{token},admin,admin,system:masters\n")
    sandbox.run(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-subj", "/CN=fairslice-test"),
        *("-addext", f"subjectAltName=IP:{API_ADDRESS},IP:{API_SERVICE_ADDRESS}"),
        *("-keyout", KEY, "-out", CERTIFICATE),
    )
    sandbox.write(KUBECONFIG, kubeconfig(token))


def kubeconfig(token: str) -> str:
    server = {"server": f"https://{API_ADDRESS}", "certificate-authority": CERTIFICATE}
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
    )


def connect(sandbox: Sandbox, machine: Sandbox, address: str, pod_range: str) -> None:
    """Plugs another sandbox into the control plane's bridge, and gives it the credentials."""
    cable = f"to{machine.pid}"
    # With the host's view of PIDs, in which both sandboxes can be named.
    link = ["ip", "link", "add", cable, "up", "master", BRIDGE, "type", "veth", "peer", "eth0", "netns"]
    enter = ["nsenter", f"--target={sandbox.pid}", "--net"]
    subprocess.run([*enter, *link, str(machine.pid)], env=ENVIRONMENT, check=True)
    machine.run("ip", "address", "add", f"{address}/24", "dev", "eth0")
    machine.run("ip", "link", "set", "eth0", "up")
    machine.run("ip", "route", "add", "default", "via", API_ADDRESS)
    sandbox.run("ip", "route", "replace", pod_range, "via", address)
    sandbox.run("ip", "neighbour", "flush", "to", address)  # an earlier machine may have had the address
    for file in (KUBECONFIG, CERTIFICATE):
        machine.write(file, sandbox.path(file).read_text())
