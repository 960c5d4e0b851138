"""A control plane with no kubelet, in which the controller can run as a plain process."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import yaml

from hack.cluster import control_plane, helm
from hack.cluster.kubectl import Kubectl, Object
from hack.cluster.sandbox import CommandError, Daemon, Sandbox
from hack.cluster.waiting import wait_until

LEFT_OUT = ("DaemonSet", "Deployment", "Service")


class BareControlPlane:
    """It has all of the chart but its pods. Until `route_webhooks`, the webhooks are called for no object.

    Nodes are only objects, which nothing taints. A bound pod stays Pending, and goes only by `--force`.
    """

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.kubectl = Kubectl(sandbox).within(helm.NAMESPACE)
        self._objects: list[Object] = []

    def install(self, values: helm.Values) -> None:
        """Applies the chart with these values. It deletes nothing."""
        self._objects = helm.render(values, "--no-hooks")
        self.kubectl.apply(*(each for each in self._objects if each["kind"] not in LEFT_OUT))
        self.unroute_webhooks()

    def kubeconfig(self, account: str, *token_options: str) -> str:
        """The path, in the sandbox, of a kubeconfig for one of the chart's service accounts."""
        token = self.kubectl("create", "token", account, *token_options).strip()
        return self.sandbox.write(f"{control_plane.FOLDER}/{account}.json", control_plane.kubeconfig(token))

    def start_scheduler(self) -> Daemon:
        """The stock scheduler, with the chart's configuration and rights. It holds the Lease as this host."""
        files = self.kubectl.get("configmap", "fairslice-controller")["data"]
        config = yaml.safe_load(files["scheduler.yaml"])
        config["clientConnection"] = {"kubeconfig": self.kubeconfig("fairslice-controller")}
        path = self.sandbox.write(f"{control_plane.FOLDER}/scheduler.yaml", yaml.safe_dump(config))
        return self.sandbox.start(
            "kube-scheduler", f"--config={path}", "--secure-port=0", name="second-scheduler"
        )

    def route_webhooks(self, port: int = 9443) -> None:
        """Has the API server call the webhooks at this port of the sandbox, on all of its addresses."""
        metadata = {"name": "fairslice-webhook"}
        subset = {
            "addresses": [{"ip": control_plane.API_ADDRESS}],
            "ports": [{"name": "webhook", "port": port}],
        }
        service = {"ports": [{"name": "webhook", "port": 443}]}
        self.kubectl.apply(
            {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
            {"apiVersion": "v1", "kind": "Endpoints", "metadata": metadata, "subsets": [subset]},
        )
        self._select_objects({})

    def unroute_webhooks(self) -> None:
        self._select_objects({"matchLabels": {"no-object": "has-this"}})

    def _select_objects(self, selector: Object) -> None:
        for each in self._objects:
            if "webhooks" in each:
                paths = (f"/webhooks/{at}/objectSelector" for at in range(len(each["webhooks"])))
                change = [{"op": "replace", "path": path, "value": selector} for path in paths]
                self.kubectl(
                    "patch", each["kind"], "fairslice", "--type=json", f"--patch={json.dumps(change)}"
                )

    def policies_hold(self) -> bool:
        """The API server takes a second or two to compile them."""
        forgery = ["run", "forgery", "--image=none", "--annotations=fairslice.io/plan=", "--dry-run=server"]
        try:
            self.kubectl(*forgery)
        except CommandError as error:
            return "fairslice-plan" in str(error)
        return False


@contextmanager
def running_control_plane() -> Iterator[BareControlPlane]:
    with Sandbox() as sandbox:
        plane = BareControlPlane(sandbox)
        with sandbox.last_words_on_timeout():
            control_plane.start(sandbox, kubelets=False)
            plane.kubectl("create", "namespace", helm.NAMESPACE)
            plane.install({})
            wait_until("the admission policies hold", plane.policies_hold)
        yield plane
