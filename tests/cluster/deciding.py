"""The controller and its scheduler as plain processes, on a control plane whose nodes are only objects.

Nothing runs there, so a cluster of a hundred GPUs costs no more than one of two.
"""

import json
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import count

import yaml

from hack.cluster import control_plane
from hack.cluster.agent import SLICES
from hack.cluster.kubectl import listing
from hack.cluster.sandbox import CommandError
from hack.cluster.waiting import wait_until

CARD_SLICES = 64
PLAN = "fairslice.io/plan"

_numbers = count(1)


def gpu_node(name, gpus, model="NVIDIA T4", slices=CARD_SLICES, injection="own-cdi", **spec):
    room = {"cpu": "64", "memory": "256Gi", "pods": "500", SLICES: str(gpus * slices)}
    cards = [{"uuid": f"GPU-{name}-{number}", "model": model, "slices": slices} for number in range(gpus)]
    metadata, now = {"name": name, "labels": {"host": name}}, datetime.now(UTC).isoformat()
    status = {"capacity": room, "allocatable": room}
    report = {"reportedAt": now, "gpus": cards, "injection": injection}
    return [
        {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec, "status": status},
        {"apiVersion": "fairslice.io/v1alpha1", "kind": "GPUNode", "metadata": metadata, "status": report},
    ]


def ours(keys):
    return {key if "/" in key else f"fairslice.io/{key}": str(value) for key, value in keys.items()}


def pod(name, limits=None, settings=None, labels=None, namespace="default", **spec):
    """With no grace period, a deleted pod goes although it has no kubelet."""
    main = {"name": "main", "image": "none", "resources": {"limits": ours(limits or {})}}
    metadata = {"annotations": ours(settings or {}), "labels": ours(labels or {})}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, **metadata},
        "spec": {"containers": [main], "terminationGracePeriodSeconds": 0, **spec},
    }


def plan_of(pod):
    return json.loads(pod["metadata"]["annotations"][PLAN])


def condition(pod, kind):
    return next((each for each in pod["status"].get("conditions", []) if each["type"] == kind), {})


class Replica:
    """One pod of the Deployment. It has a host name of its own, which is how the Lease names it."""

    def __init__(self, plane, config):
        self._plane, self._number = plane, next(_numbers)
        self.name = f"replica-{self._number}"
        self.webhook_port, self._extender, self._metrics = (
            base + self._number for base in (9500, 9600, 9700)
        )
        self._kubeconfig = plane.kubeconfig("fairslice-controller")
        self._config = plane.sandbox.write(f"/run/{self.name}.yaml", yaml.safe_dump({"version": 1, **config}))
        self.start_controller()
        self.start_scheduler()

    def start_controller(self):
        self.controller = self._start(
            "controller",
            *(sys.executable, "-m", "fairslice", "controller"),
            f"--config={self._config}",
            f"--kubeconfig={self._kubeconfig}",
            f"--webhook-address={control_plane.API_ADDRESS}:{self.webhook_port}",
            f"--extender-address=127.0.0.1:{self._extender}",
            f"--metrics-address=127.0.0.1:{self._metrics}",
        )

    def start_scheduler(self):
        text = self._plane.kubectl.get("configmap", "fairslice-controller")["data"]["scheduler.yaml"]
        config = yaml.safe_load(text.replace(":9412", f":{self._extender}"))
        config["clientConnection"] = {**config.get("clientConnection", {}), "kubeconfig": self._kubeconfig}
        path = self._plane.sandbox.write(f"/run/{self.name}-scheduler.yaml", yaml.safe_dump(config))
        self.scheduler = self._start(
            "scheduler",
            "kube-scheduler",
            f"--config={path}",
            "--secure-port=0",
            "--feature-gates=DRAConsumableCapacity=true",
        )

    def _start(self, part, *command):
        named = ["--uts", "sh", "-c", 'hostname "$0" && exec "$@"', self.name, *command]
        return self._plane.sandbox.start("unshare", *named, name=f"{self.name}-{part}")

    def kill(self, *daemons):
        for daemon in daemons or (self.controller, self.scheduler):
            if self._plane.sandbox.daemons.pop(daemon.name, None):
                self._plane.sandbox.run("bash", "-c", f"kill -KILL {daemon.inner_pid}")
                daemon.process.wait()

    def leads(self):
        fetch = (
            f"import urllib.request as r; print(r.urlopen('http://127.0.0.1:{self._metrics}/metrics').read())"
        )
        with suppress(CommandError):
            return "controller_leader 1.0" in self._plane.sandbox.run(sys.executable, "-S", "-c", fetch)
        return False


class Deciding:
    def __init__(self, plane, config):
        self.plane, self.kubectl, self._config = plane, plane.kubectl.within("default"), config
        self.replicas, self._cleared_at = [], self._version()

    def add_replica(self):
        self.replicas.append(Replica(self.plane, self._config))
        return self.replicas[-1]

    def serve_from(self, replica):
        self.plane.route_webhooks(replica.webhook_port)
        wait_until(
            "the webhook answers", lambda: "no container asks" in self.refusal(pod("p", settings={"gpus": 1}))
        )

    def end_term(self):
        """Spares a test the 15 s in which the Lease of a dead leader runs out."""
        self.plane.kubectl("patch", "lease", "fairslice", '--patch={"spec": {"holderIdentity": ""}}')

    def create(self, *objects):
        # Not `self.kubectl`, whose namespace must match each object's.
        options = [f"--kubeconfig={control_plane.KUBECONFIG}", "--validate=false", "--filename=-"]
        self.plane.sandbox.run("kubectl", "create", *options, stdin=listing(objects))

    def add_nodes(self, *nodes):
        self.create(*(each for node in nodes for each in node))

    def define(self, *pools):
        self.create(*pools)
        wait_until("the pools have a status", lambda: all("status" in p for p in self.kubectl.list("pools")))

    def dry_run(self, item):
        """The object as it would be stored, and the warnings that its author would see."""
        script = 'kubectl "$@" 2>/run/warnings && cat /run/warnings'
        options = [
            f"--kubeconfig={control_plane.KUBECONFIG}",
            "--dry-run=server",
            "--output=json",
            "--filename=-",
        ]
        try:
            text = self.plane.sandbox.run("sh", "-c", script, "-", "create", *options, stdin=json.dumps(item))
        except CommandError:
            raise CommandError(self.plane.sandbox.path("/run/warnings").read_text()) from None
        stored, end = json.JSONDecoder().raw_decode(text)
        return stored, text[end:].strip()

    def refusal(self, item):
        try:
            self.dry_run(item)
        except CommandError as error:
            return str(error)
        return ""

    def pods(self):
        return {each["metadata"]["name"]: each for each in self.kubectl.list("pods", "--all-namespaces")}

    def bound(self):
        return {name: each for name, each in self.pods().items() if "nodeName" in each["spec"]}

    def wait_for_bound(self, expected):
        """Until the bound pods are these many, by the part of their names before the last dash."""

        def counts():
            return Counter(name.rpartition("-")[0] or name for name in self.bound())

        with suppress(TimeoutError):
            wait_until("the pods are bound", lambda: counts() == Counter(expected), 60)
        assert counts() == Counter(expected)

    def wait_for_condition(self, name, kind, phrase):
        def found():
            each = condition(self.pods()[name], kind)
            return each if phrase in f"{each.get('reason')}: {each.get('message')}" else None

        return wait_until(f"{name} says {phrase!r}", found)

    def events(self, reason):
        """Those since the last `clear`. Deleting hundreds of Events would take longer than a test."""
        found = self.kubectl.list("events", "--all-namespaces", f"--field-selector=reason={reason}")
        return [each for each in found if int(each["metadata"]["resourceVersion"]) > self._cleared_at]

    def delete_all(self, *resources):
        """One request for each collection: kubectl would send one for each object, at a limited rate."""
        for resource in resources:
            listed = self.kubectl.list(resource, "--all-namespaces")
            for version, namespace in {(e["apiVersion"], e["metadata"].get("namespace")) for e in listed}:
                root = "/api/v1" if version == "v1" else f"/apis/{version}"
                scope = f"/namespaces/{namespace}" if namespace else ""
                self.kubectl("delete", f"--raw={root}{scope}/{resource}?gracePeriodSeconds=0")

    def clear(self):
        self.delete_all("pools", "pods", "poddisruptionbudgets", "gpunodes", "nodes")
        self._cleared_at = self._version()

    def _version(self):
        return int(
            json.loads(self.kubectl("get", "--raw=/api/v1/events?limit=1"))["metadata"]["resourceVersion"]
        )

    def logs(self):
        return "\n".join(replica.controller.log_tail(10_000) for replica in self.replicas)


@contextmanager
def deciding(plane, **config):
    """With `dra`, the chart is told of agents that use it, and sets that key itself."""
    stated = {key: value for key, value in config.items() if key != "dra"}
    api = "dra" if config.get("dra") else "device-plugin"
    plane.install({"controller": {"config": stated}, "agent": {"config": {"api": api}}})
    cluster = Deciding(plane, config)
    try:
        with plane.sandbox.last_words_on_timeout():
            cluster.end_term()
            replica = cluster.add_replica()
            cluster.serve_from(replica)
            wait_until("the replica leads", replica.leads)
        yield cluster
    finally:
        for replica in cluster.replicas:
            replica.kill()
        plane.install({})
        cluster.clear()
