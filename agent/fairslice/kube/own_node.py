"""The agent's own Node and GPUNode, and the GPUPods of its pods."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from fairslice.core.reports.node_reports import NodeReport
from fairslice.core.reports.pod_reports import PodReport
from fairslice.core.requests.request import PREFIX, RESOURCE
from fairslice.kube.api import GROUP_VERSION, Api, ApiError, Object
from fairslice.kube.informer import Informer
from fairslice.kube.own_slices import OwnSlices

GPU_NODES = f"/apis/{GROUP_VERSION}/gpunodes"
# The labels that we set, so that we change and remove no others.
OUR_LABELS = PREFIX + "labels"
# With these annotations, Cluster Autoscaler and Karpenter leave a node alone. The last lists those we set.
KEEP_NODE = ("cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt")
OUR_KEEPS = PREFIX + "annotations"


def gpu_pods_path(namespace: str | None) -> str:
    """None stands for all namespaces."""
    return f"/apis/{GROUP_VERSION}{f'/namespaces/{namespace}' if namespace else ''}/gpupods"


@dataclass(frozen=True)
class NodeFacts:
    uid: str
    labels: Mapping[str, str]
    annotations: Mapping[str, str]  # those under our prefix
    unschedulable: bool = False
    keeps: frozenset[str] = frozenset()  # those of KEEP_NODE that it has, whoever set them
    lists_slices: bool = False  # among its resources, if only with a count of 0

    @classmethod
    def read(cls, item: Object) -> "NodeFacts":
        metadata = item["metadata"]
        ours = {key: text for key, text in metadata.get("annotations", {}).items() if key.startswith(PREFIX)}
        keeps = frozenset(KEEP_NODE).intersection(metadata.get("annotations", {}))
        unschedulable = item.get("spec", {}).get("unschedulable", False)
        lists_slices = RESOURCE in item.get("status", {}).get("capacity", {})
        return cls(metadata["uid"], metadata.get("labels", {}), ours, unschedulable, keeps, lists_slices)

    @property
    def our_keeps(self) -> set[str]:
        return set(KEEP_NODE).intersection(self.annotations.get(OUR_KEEPS, "").split(","))

    @property
    def our_labels(self) -> dict[str, str]:
        try:
            return dict(json.loads(self.annotations.get(OUR_LABELS, "{}")))
        except (ValueError, TypeError):
            return {}


class OwnNode:
    def __init__(self, api: Api, name: str) -> None:
        self._api, self.name = api, name
        self.slices = OwnSlices(api, name)
        self._on_change: Callable[[], None] = lambda: None
        self._informer = Informer(
            "/api/v1/nodes",
            NodeFacts.read,
            lambda *_: self._on_change(),
            fieldSelector=f"metadata.name={name}",
        )

    @property
    def facts(self) -> NodeFacts | None:
        """As last seen."""
        return next(iter(self._informer.items.values()), None)

    async def run(self, on_change: Callable[[], None] = lambda: None) -> None:
        self._on_change = on_change
        await self._informer.run(self._api)

    async def annotate(self, key: str, text: str) -> None:
        await self._api.patch(f"/api/v1/nodes/{self.name}", {"metadata": {"annotations": {key: text}}})

    async def keep(self, facts: NodeFacts, is_busy: bool) -> None:
        """Keeps autoscalers from a busy node. What an administrator has set stays as it is."""
        changes: dict[str, str | None]
        if is_busy and (missing := set(KEEP_NODE) - facts.keeps):
            changes = {
                **dict.fromkeys(missing, "true"),
                OUR_KEEPS: ",".join(sorted(missing | facts.our_keeps)),
            }
        elif not is_busy and facts.our_keeps:
            changes = dict.fromkeys([*facts.our_keeps, OUR_KEEPS])
        else:
            return
        await self._api.patch(f"/api/v1/nodes/{self.name}", {"metadata": {"annotations": changes}})

    async def unlist_slices(self) -> None:
        """A kubelet never takes a resource off its Node by itself."""
        status = {key: {RESOURCE: None} for key in ("capacity", "allocatable")}
        await self._api.patch(f"/api/v1/nodes/{self.name}/status", {"status": status})

    async def set_labels(self, labels: Mapping[str, str]) -> None:
        metadata = {"labels": labels, "annotations": {OUR_LABELS: json.dumps(labels)}}
        await self._api.patch(f"/api/v1/nodes/{self.name}", {"metadata": metadata})

    async def publish(self, report: NodeReport, node_uid: str) -> None:
        metadata = {"name": self.name, "ownerReferences": [_owner("Node", self.name, node_uid)]}
        status = report.model_dump(mode="json", exclude_none=True) | {"summary": report.summary()}
        await self._write(GPU_NODES, {"kind": "GPUNode", "metadata": metadata, "status": status})

    async def publish_pod(self, report: PodReport) -> None:
        metadata = {"namespace": report.namespace, "name": report.name}
        owners = [_owner("Pod", report.name, report.pod_uid)]
        status = report.model_dump(mode="json", exclude_none=True, exclude=set(metadata))
        body = {
            "kind": "GPUPod",
            "metadata": {**metadata, "ownerReferences": owners},
            "status": status | {"summary": report.summary()},
        }
        await self._write(gpu_pods_path(report.namespace), body)

    async def _write(self, collection: str, body: Object) -> None:
        body = {"apiVersion": GROUP_VERSION, **body}
        try:
            await self._api.patch(f"{collection}/{body['metadata']['name']}", body)
        except ApiError as error:
            if error.status != 404:
                raise
            await self._api.create(collection, body)


def _owner(kind: str, name: str, uid: str) -> Object:
    return {"apiVersion": "v1", "kind": kind, "name": name, "uid": uid}
