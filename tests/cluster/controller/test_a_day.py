"""Three teams on two sizes of card: a gang, a rollout, a notebook and a preemption, and then the report."""

import json
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from click.testing import CliRunner

from fairslice.cli import main
from fairslice.core.units import GIB, SECOND
from fairslice.sim.machine import Card
from hack.cluster.waiting import wait_until
from hack.harness.prometheus import Prometheus
from tests.cluster.pods import container, fresh_namespace, pod
from tests.core.pools.objects import pool

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

CARDS = (Card(16 * GIB, name="Simulated T4"), Card(80 * GIB, name="Simulated H100"))
SCRAPING = {"scrapeIntervalSeconds": 1}
VALUES = {"controller": {"replicas": 1, "config": SCRAPING | {"pools": {"minimumRunSeconds": 0}}}}


@contextmanager
def relayed(cluster, pod_name, port):
    """A port on this side of the cluster's sandbox, for Prometheus."""
    path = f"/api/v1/namespaces/fairslice/pods/{pod_name}:{port}/proxy/metrics"

    class Relay(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/plain; version=0.0.4\r\n\r\n")
            self.wfile.write(cluster.kubectl.read(path))

    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def owned(kind, item, labels, **spec):
    name, version = item["metadata"].pop("name"), "batch/v1" if kind == "Job" else "apps/v1"
    template = {"metadata": item["metadata"] | {"labels": labels}, "spec": item["spec"]}
    return {
        "apiVersion": version,
        "kind": kind,
        "metadata": {"name": name},
        "spec": {"template": template, **spec},
    }


def work_through_the_day(serving, batch, research):
    server = pod(
        "server", container(32, "spin=20=1 wait"), priorityClassName="fairslice-high", restartPolicy="Always"
    )
    serving.kubectl.apply(owned("Deployment", server, {"app": "s"}, selector={"matchLabels": {"app": "s"}}))
    serving.kubectl("rollout", "status", "deployment/server", "--timeout=90s")
    member = pod(
        "gang", container(128, "spin=20=2"), settings={"gang-size": "2"}, priorityClassName="fairslice-low"
    )
    batch.kubectl.apply(
        owned("Job", member, {"fairslice.io/gang": "g"}, parallelism=2, completions=2, backoffLimit=0)
    )
    wait_until("the gang runs", lambda: len(batch.undisturbed()) == 2, 90)

    research.start(pod("notebook", container(280, "hold=1024 spin=20=1")))
    serving.kubectl("rollout", "restart", "deployment/server")
    serving.kubectl("rollout", "status", "deployment/server", "--timeout=90s")
    batch.kubectl("wait", "--for=condition=Complete", "job/gang", "--timeout=90s")
    assert len(batch.warned("Preempted")) == 2
    assert research.kubectl.get("pod", "notebook")["status"]["phase"] == "Succeeded"
    serving.kubectl("delete", "deployment", "server")
    wait_until("the server has gone", lambda: not serving.kubectl.list("pods"))


@pytest.mark.in_full
def test_all_the_work_finishes_and_the_report_adds_up(cluster, agent_on, tmp_path):
    agent = agent_on(CARDS, mode="controller", config=SCRAPING, values=VALUES)
    with ExitStack() as stack:
        teams = {
            name: stack.enter_context(fresh_namespace(cluster)) for name in ("serving", "batch", "research")
        }
        stack.callback(cluster.kubectl, "delete", "pools", "--all")
        figures = {"serving": {"T4": {"guarantee": 0.6}}, "batch": {}, "research": {"H100": {"guarantee": 1}}}
        cluster.kubectl.apply(
            *(pool(name, namespaces=[teams[name].name], models=each) for name, each in figures.items())
        )
        wait_until(
            "the teams see their pools",
            lambda: len(cluster.kubectl.list("poolviews", "--all-namespaces")) >= 3,
        )
        names = [each["metadata"]["name"] for each in agent.kubectl.list("pods")]
        ports = {
            name: stack.enter_context(relayed(cluster, name, 9411 if "controller" in name else 9410))
            for name in names
        }
        prometheus = stack.enter_context(Prometheus(tmp_path, ports, []))
        prometheus.wait_for("sum(up) == 2")

        work_through_the_day(**teams)
        prometheus.wait_for("max_over_time(fairslice_agent_tenants[3s]) == 0")

        def report(by):
            words = [
                "report",
                f"--prometheus={prometheus.address}",
                "--from=1h",
                f"--by={by}",
                "--output=json",
            ]
            return json.loads(CliRunner().invoke(main, words).stdout)

        by_pool, by_workload = report("pool"), report("workload")
    print(by_workload["lines"], [agent.machine().snapshot(gpu).busy_ns / SECOND for gpu in range(2)])
    for gpu, card in enumerate(CARDS):
        used_s = 3600 * sum(line["used_gpu_hours"] for line in by_pool["lines"] if line["model"] == card.name)
        assert used_s == pytest.approx(agent.machine().snapshot(gpu).busy_ns / SECOND, rel=0.02)
    assert {line["workload"] for line in by_workload["lines"]} == {
        "Deployment/server",
        "Job/gang",
        "Pod/notebook",
    }
    for item in "reserved", "used", "borrowed", "wasted":
        total = pytest.approx(by_pool["total"][f"{item}_gpu_hours"])
        assert sum(line[f"{item}_gpu_hours"] for line in by_pool["lines"]) == total
    borrowers = {line["pool"] for line in by_pool["lines"] if line["borrowed_gpu_hours"]}
    assert borrowers == {"batch", "serving"}
