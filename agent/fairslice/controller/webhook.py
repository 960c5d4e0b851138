"""The admission webhooks: between the API server's reviews and `core.scheduling.admission`."""

import base64
import json
from collections import Counter
from collections.abc import Callable

from aiohttp import web

from fairslice.controller.cluster_cache import ClusterCache
from fairslice.controller.config import ControllerConfig
from fairslice.core.errors import InputError
from fairslice.core.pools.stored import read_stored
from fairslice.core.requests.mutable_pod import DEFAULT_SCHEDULER, MutablePod
from fairslice.core.requests.request import POOL
from fairslice.core.scheduling.admission import admit, admit_beneath_kai
from fairslice.core.scheduling.profile_store import PROFILE, StoredProfiles
from fairslice.kube.api import Object
from fairslice.kube.objects import read_family
from fairslice.kube.pods import containers_of


class Webhook:
    def __init__(self, config: ControllerConfig, cluster: ClusterCache) -> None:
        self.reviews = Counter[tuple[str, bool]]()  # by resource and whether allowed
        self._config, self._cluster = config, cluster

    def routes(self) -> list[web.RouteDef]:
        return [self._route("pods", self._review_pod), self._route("pools", self._review_pool)]

    def _route(self, resource: str, review: Callable[[Object], Object]) -> web.RouteDef:
        async def handle(request: web.Request) -> web.Response:
            try:
                asked = (await request.json())["request"]
                answer = {"uid": asked["uid"], "allowed": True}
                answer |= review(asked)
            except InputError as error:
                answer |= {"allowed": False, "status": {"code": 400, "message": str(error)}}
            except (ValueError, LookupError, TypeError):
                raise web.HTTPBadRequest(text="this is not an AdmissionReview") from None
            self.reviews[resource, answer["allowed"]] += 1
            kind = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
            return web.json_response({**kind, "response": answer})

        return web.post(f"/{resource}", handle)

    def _review_pod(self, asked: Object) -> Object:
        config, spec = self._config, asked["object"]["spec"]
        draft = _read_draft(asked["namespace"], asked["object"])
        if config.mode == "kai":
            admit_beneath_kai(draft)
        elif admit(draft, config.translate, self._cluster.cache.cards, self._cluster.policy):
            self._open_gpu_nodes_to(spec)
            self._note_profiles(draft, read_family(asked["object"]["metadata"]))
        _write_spec(draft, spec)
        parts = {"/spec": spec, "/metadata/annotations": draft.annotations, "/metadata/labels": draft.labels}
        patch = json.dumps([{"op": "add", "path": path, "value": value} for path, value in parts.items()])
        return {
            "patchType": "JSONPatch",
            "patch": base64.b64encode(patch.encode()).decode(),
            "warnings": draft.warnings,
        }

    def _open_gpu_nodes_to(self, spec: Object) -> None:
        if self._config.runtime_class_name:
            spec.setdefault("runtimeClassName", self._config.runtime_class_name)
        for toleration in self._config.tolerations:
            wanted = toleration.model_dump(by_alias=True, exclude_none=True)
            if wanted not in spec.get("tolerations", []):
                spec.setdefault("tolerations", []).append(wanted)

    def _note_profiles(self, draft: MutablePod, family: str) -> None:
        """For `explain`, whose user may not read the memory."""
        recall = self._cluster.cache.memory.recall
        known = {name: found for name in draft.limits if (found := recall(draft.namespace, family, name))}
        draft.annotations.pop(PROFILE, None)
        if known:
            draft.annotations[PROFILE] = StoredProfiles(workload=family, containers=known).text()

    def _review_pool(self, asked: Object) -> Object:
        name = asked["object"]["metadata"].get("name", "")
        others = [each for each in self._cluster.pools.items.values() if each["metadata"]["name"] != name]
        policy, mistakes = read_stored([*others, asked["object"]])
        mistaken_before = {each.pool for each in self._cluster.mistakes}
        own = [str(each) for each in mistakes if each.place == len(others)]
        caused = [f"in pool {each.pool}, {each}" for each in mistakes if each.pool not in mistaken_before]
        if own or caused:
            raise InputError("; ".join(own or caused))
        return {"warnings": [str(doubt) for doubt in policy.doubts() if doubt.pool == name]}


def _read_draft(namespace: str, pod: Object) -> MutablePod:
    metadata, spec = pod["metadata"], pod["spec"]
    limits, kinds = {}, {}
    for container, kind in containers_of(spec):
        resources = container.get("resources", {})
        amounts = {**resources.get("requests", {}), **resources.get("limits", {})}
        limits[container["name"]] = {key: str(amount) for key, amount in amounts.items() if _is_gpu(key)}
        kinds[container["name"]] = kind
    scheduler, node = spec.get("schedulerName", DEFAULT_SCHEDULER), spec.get("nodeName", "")
    return MutablePod(
        namespace, metadata.get("annotations", {}), metadata.get("labels", {}), limits, kinds, scheduler, node
    )


def _write_spec(draft: MutablePod, spec: Object) -> None:
    for container, _ in containers_of(spec):
        resources = container.setdefault("resources", {})
        for group in ("requests", "limits"):  # for an extended resource they must be equal
            others = {key: amount for key, amount in resources.get(group, {}).items() if not _is_gpu(key)}
            resources[group] = others | draft.limits[container["name"]]
    spec["schedulerName"] = draft.scheduler
    if draft.gated and {"name": POOL} not in spec.get("schedulingGates", []):
        spec.setdefault("schedulingGates", []).append({"name": POOL})


def _is_gpu(resource: str) -> bool:
    return resource.startswith(("fairslice.io/", "nvidia.com/"))
