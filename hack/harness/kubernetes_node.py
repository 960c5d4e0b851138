"""The real agent in its Kubernetes mode, on a simulated machine, with stand-ins for kubelet and API server.

A container is a process that preloads the library from the folder that the Allocate reply would mount.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from fairslice.core.allocation.slices import count_by_gpu, slice_ids
from fairslice.core.requests.request import PREFIX, RESOURCE
from fairslice.core.tenants.tenant import Owner
from fairslice.kubelet.channel import KubeletError
from fairslice.node.state import store
from fairslice.sim.kubelet import Kubelet
from fairslice.sim.machine import Card
from hack.cluster.waiting import wait_until
from hack.harness import claims
from hack.harness.api_server import ApiServer, Object
from hack.harness.background import Background
from hack.harness.standalone import Node, Program

NODE_NAME, NAMESPACE, CONTAINER = "stand-in", "default", "main"


def owner_of(pod: str) -> Owner:
    return Owner(NAMESPACE, pod, CONTAINER)


class KubernetesNode(Node):
    """`folder` must be short, as the kubelet's sockets are under it."""

    def __init__(self, folder: Path, cards: Sequence[Card], **settings: object) -> None:
        self.kubelet_root, self.cdi_dir = folder / "k", folder / "cdi"
        super().__init__(folder, cards, **settings)
        self._stack = ExitStack()
        self.api = self._stack.enter_context(ApiServer(folder))
        self.api.put("nodes", {"metadata": {"name": NODE_NAME}})
        self.background = self._stack.enter_context(closing(Background()))
        self.kubelet = Kubelet(self.kubelet_root)
        self.dra = claims.DraManager(self.kubelet_root, self.cdi_dir)
        self.claims: dict[str, Object] = {}  # by the pod's name
        self.start_kubelet()
        self._stack.callback(self.stop_kubelet)
        self.agent_options = [f"--kubeconfig={self.api.kubeconfig}"]
        self.agent_environment["NODE_NAME"] = NODE_NAME

    def __exit__(self, *_: object) -> None:
        with self._stack:
            super().__exit__()

    def configure(self, **settings: object) -> None:
        self.uses_dra = settings.get("api") == "dra"
        if self.uses_dra:  # there is no runtime on which to try CDI
            settings.setdefault("injection", "host-paths")
        super().configure(kubeletRoot=str(self.kubelet_root), cdiDir=str(self.cdi_dir), **settings)

    @property
    def offered(self) -> Mapping[str, bool]:
        """Health by slice ID. Under DRA the IDs are made up, from the amounts on offer."""
        if not self.uses_dra:
            return self.kubelet.offered
        counts, reports = claims.offered_slices(self.api), self.api.objects("gpunodes")
        gpus = reports[0]["status"]["gpus"] if reports and counts else ()
        return {
            slice_id: number < counts.get(gpu["uuid"], 0)
            for gpu in gpus
            for number, slice_id in enumerate(slice_ids(gpu["uuid"], gpu["slices"]))
        }

    def start_agent(self) -> None:
        super().start_agent()
        wait_until("the kubelet has the slices", lambda: self.offered)

    def start_kubelet(self) -> None:
        for item in self.api.objects("resourceslices"):
            self.api.remove("resourceslices", item["metadata"]["name"])
        self.background.run(self.kubelet.start())
        self.background.run(self.dra.start())

    def stop_kubelet(self) -> None:
        self.background.run(self.kubelet.stop())
        self.background.run(self.dra.stop())

    def create_pod(self, name: str, slice_count: int, settings: Mapping[str, object] = {}) -> str:
        """Returns its UID. `settings` are its annotations, without our prefix."""
        container = {"name": CONTAINER, "resources": {"limits": {RESOURCE: str(slice_count)}}}
        return str(self._put_pod(name, {"containers": [container]}, settings)["metadata"]["uid"])

    def _put_pod(self, name: str, spec: Object, settings: Mapping[str, object]) -> Object:
        annotations = {PREFIX + key: str(value) for key, value in settings.items()}
        metadata = {"namespace": NAMESPACE, "name": name, "annotations": annotations}
        return self.api.put("pods", {"metadata": metadata, "spec": {"nodeName": NODE_NAME, **spec}})

    def create_claim(
        self,
        name: str,
        slices_by_gpu: Mapping[str, int],
        settings: Mapping[str, object] = {},
        **consumed: str,
    ) -> Object:
        """A pod, and its allocated claim."""
        pod = self._put_pod(name, claims.with_claim({"containers": [{"name": CONTAINER}]}), settings)
        self.claims[name] = self.api.put(
            "resourceclaims", claims.allocated_claim(pod, slices_by_gpu, **consumed)
        )
        return self.claims[name]

    def admit_pod(
        self, name: str, slice_count: int, settings: Mapping[str, object] = {}, gpu: str | None = None
    ) -> Path:
        """Returns its tenant's folder, or raises KubeletError and leaves the pod to be deleted."""
        booked = count_by_gpu(each for ids in self.kubelet.held.values() for each in ids)
        if not self.uses_dra:
            uid = self.create_pod(name, slice_count, settings)
            if not gpu:
                return self.background.run(self.kubelet.admit(owner_of(name), slice_count, uid))
            ids = slice_ids(gpu, booked[gpu] + slice_count)[-slice_count:]
            return self.background.run(self.kubelet.allocate(owner_of(name), ids, uid))
        fitting = (
            each
            for each, count in claims.offered_slices(self.api).items()
            if booked[each] + slice_count <= count and each != self.kubelet.avoided_gpu
        )
        if not (gpu := gpu or next(fitting, None)):
            raise KubeletError("no GPU has room")
        folder = self.background.run(self.dra.prepare(self.create_claim(name, {gpu: slice_count}, settings)))
        self.kubelet.held[owner_of(name)] = slice_ids(gpu, slice_count)
        return folder

    def delete_pod(self, name: str) -> None:
        self.background.call(self.kubelet.held.pop, owner_of(name), None)
        if claim := self.claims.pop(name, None):
            self.dra.to_unprepare.append(claim)
            self.api.remove("resourceclaims", claim["metadata"]["name"], NAMESPACE)
        self.api.remove("pods", name, NAMESPACE)

    def container(self, folder: Path, gpu: str, *command: str) -> Program:
        library = Path((folder / store.PRELOAD).read_text().strip()).name or store.LIBRARY
        return self.bare(*command, LD_PRELOAD=str(folder / library), CUDA_VISIBLE_DEVICES=gpu)
