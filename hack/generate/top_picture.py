"""Draws docs/images/top.svg from a run of `fairslice top` on the test cluster, with simulated GPUs.

sudo .venv/bin/python -m hack.generate.top_picture
"""

import io
import json
import re
import sys
import time

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from hack.cluster import helm, images, tools
from hack.cluster.agent import Agent, Setup
from hack.cluster.cluster import Cluster, running_cluster
from hack.cluster.control_plane import KUBECONFIG
from hack.cluster.kubectl import Object
from hack.cluster.waiting import wait_until

PICTURE = tools.CHECKOUT / "docs/images/top.svg"
COLUMNS = 120
SETTLE_S = 40

POOLS = {"research": 0.75, "serving": 1}  # their guarantees; each has the namespace of its name
BUSY = "--kernel-us=10000 --hold-mib="
PODS = [  # namespace, name, memory, settings, and the workload's options
    ("research", "trainer", "10Gi", {"time-share": "0.6"}, BUSY + "8800"),
    ("research", "finetune", "5Gi", {"time-share": "0.2"}, BUSY + "4200"),
    ("research", "notebook", "6Gi", {}, "--hold-mib=600 --seconds=3600"),
    ("serving", "llm", "7Gi", {"time-share": "0.4"}, BUSY + "6300"),
    ("serving", "embed", "2Gi", {"time-share": "0.1", "time-limit": "0.15"}, BUSY + "1100"),
]


def pod(namespace: str, name: str, memory: str, settings: dict[str, str], options: str) -> Object:
    container = {
        "name": "main",
        "image": images.AGENT,
        "command": ["python3", "-m", "fairslice.sim.workload", *options.split()],
        "resources": {"limits": {"fairslice.io/gpu-memory": memory}},
    }
    annotations = {f"fairslice.io/{key}": value for key, value in settings.items()}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"namespace": namespace, "name": name, "annotations": annotations},
        "spec": {"containers": [container], "priorityClassName": "fairslice-low"},
    }


def start_pods(cluster: Cluster) -> None:
    for name, guarantee in POOLS.items():
        spec, metadata = {"namespaces": [name], "guarantee": guarantee}, {"name": name}
        cluster.kubectl.within(name).apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata},
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}},
            {"apiVersion": "fairslice.io/v1alpha1", "kind": "Pool", "metadata": metadata, "spec": spec},
        )
    for each in PODS:
        kubectl = cluster.kubectl.within(each[0])
        kubectl.apply(pod(*each))
        kubectl("wait", f"pod/{each[1]}", "--for=condition=Ready", "--timeout=100s")
    wait_until("all are measured", lambda: len(cluster.kubectl.list("gpupods", "-A")) == len(PODS))
    time.sleep(SETTLE_S)


def refresh_reports(cluster: Cluster, agent: Agent) -> None:
    """The agent rewrites a GPUPod only for a change of five points, so neighbours' figures are of different
    moments and may add up to over 100%. This writes those that it has now."""
    name = agent.pod()["metadata"]["name"]
    report = agent.kubectl("get", f"--raw=/api/v1/namespaces/{helm.NAMESPACE}/pods/{name}:9410/proxy/report")
    for each in json.loads(report)["pods"]:
        kubectl, pod_name = cluster.kubectl.within(each.pop("namespace")), each.pop("name")
        kubectl("patch", "gpupod", pod_name, "--type=merge", f"--patch={json.dumps({'status': each})}")


def run_top(cluster: Cluster) -> str:
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": str(COLUMNS), "KUBECONFIG": KUBECONFIG}
    return cluster.sandbox.run(sys.executable, "-m", "fairslice", "top", "-A", "--once", env=terminal)


def draw(output: str) -> str:
    console = Console(file=io.StringIO(), record=True, width=COLUMNS)
    console.print(Text.from_ansi(output.rstrip("\n")))
    picture = console.export_svg(
        title="kubectl fairslice top -A (simulated GPUs)", theme=MONOKAI, unique_id="top"
    )
    # It must fetch no font: the reader's own monospace will do.
    return re.sub(r"@font-face \{.*?\}\s*", "", picture, flags=re.DOTALL).replace("arial", "monospace")


if __name__ == "__main__":
    with running_cluster(images.build(*images.ALL)) as cluster:
        agent = Agent(cluster)
        agent.ensure(Setup("2x16Gi", mode="controller", values={"controller": {"replicas": 1}}))
        start_pods(cluster)
        refresh_reports(cluster, agent)
        PICTURE.write_text(draw(run_top(cluster)))
