"""The admission webhooks: between the API server's reviews and `core.scheduling.admission`."""

import base64
import json
from collections import Counter
from collections.abc import Awaitable, Callable

from aiohttp import web

from fairslice.controller.claim_reader import read_specs
from fairslice.controller.cluster_cache import ClusterCache
from fairslice.controller.config import ControllerConfig
from fairslice.controller.translator import Translator
from fairslice.core.devices.injection import NO_DEVICES, VISIBLE_DEVICES
from fairslice.core.dra import requests
from fairslice.core.errors import InputError
from fairslice.core.pool_specs.stored import read_stored
from fairslice.core.requests.mutable_pod import NVIDIA_GPU, MutablePod
from fairslice.core.requests.request import CLAIMS, GPU_POD, RESOURCE, TICKET
from fairslice.core.scheduling import access
from fairslice.core.scheduling.admission import admit, admit_beneath_kai, to_slices
from fairslice.core.scheduling.claim_admission import admit_claims
from fairslice.core.scheduling.profile_store import PROFILE, StoredProfiles
from fairslice.kube.api import Api, Object
from fairslice.kube.pod_drafts import read_draft, restore_spec, restrict_ephemeral_containers, write_spec
from fairslice.kube.pods import claims_named_by, containers_of, read_family


class Webhook:
    def __init__(self, api: Api, config: ControllerConfig, cluster: ClusterCache) -> None:
        self.reviews = Counter[tuple[str, bool]]()  # by resource and whether allowed
        self._api, self._config, self._cluster = api, config, cluster
        self._translator, self._tolerations = Translator(api, config, cluster), config.added_tolerations

    def routes(self) -> list[web.RouteDef]:
        reviews = {
            "pods": self._review_pod,
            "final-pods": self._check_pod,
            "pod-updates": self._review_update,
            "pools": self._review_pool,
        }
        return [self._route(resource, review) for resource, review in reviews.items()]

    def _route(self, resource: str, review: Callable[[Object], Awaitable[Object]]) -> web.RouteDef:
        async def handle(request: web.Request) -> web.Response:
            try:
                asked = (await request.json())["request"]
                answer = {"uid": asked["uid"], "allowed": True}
                answer |= await review(asked)
            except InputError as error:
                answer |= {"allowed": False, "status": {"code": 400, "message": str(error)}}
            except (ValueError, LookupError, TypeError):
                raise web.HTTPBadRequest(text="this is not an AdmissionReview") from None
            self.reviews[resource, answer["allowed"]] += 1
            kind = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
            return web.json_response({**kind, "response": answer})

        return web.post(f"/{resource}", handle)

    async def _review_pod(self, asked: Object) -> Object:
        pod = asked["object"]
        draft = read_draft(asked["namespace"], pod)
        if await self._admit(draft, pod, is_final=False) and self._config.mode != "kai":
            self._open_gpu_nodes_to(pod["spec"])
            self._note_profiles(draft, read_family(pod["metadata"]))
        write_spec(draft, pod["spec"])
        return _patch(draft, pod["spec"])

    async def _admit(self, draft: MutablePod, pod: Object, is_final: bool) -> bool:
        """Returns whether the pod asks for a GPU."""
        config, cluster = self._config, self._cluster
        draft.annotations.pop(CLAIMS, None)
        specs = await read_specs(self._api, draft, pod) if config.dra else {}
        uses = {each["name"]: claims_named_by(each) for each, _ in containers_of(pod["spec"])}
        if specs and (claimed := requests.translate(draft, uses, specs)):
            if not await self._translator.translate(draft, pod, is_final):
                raise InputError(f"the pod has a claim for a GPU, and asks for {NVIDIA_GPU} too: use one way")
            admit_claims(draft, claimed, specs, cluster.cache, cluster.policy, config.take_over_schedulers)
            return True
        if config.mode == "kai":
            admit_beneath_kai(draft)
            asks = any(TICKET in limits for limits in draft.limits.values())
        elif not await self._translator.translate(draft, pod, is_final):
            return False
        else:
            draft.has_quota = draft.namespace in cluster.quotas.items.values()
            asks = admit(draft, cluster.cache.cards, cluster.policy, config.take_over_schedulers)
            if asks and draft.node in cluster.cache.dra_nodes:
                raise InputError(
                    f"node {draft.node} uses DRA, so with spec.nodeName nobody would give the pod its GPU: "
                    "use a nodeSelector"
                )
        if asks:
            access.restrict(draft, cluster.cache.injections)
        return asks

    async def _check_pod(self, asked: Object) -> Object:
        """Sees the pod after every mutation. The API server calls us again only if it called us at first."""
        final, draft = (read_draft(asked["namespace"], asked["object"]) for _ in range(2))
        await self._admit(draft, asked["object"], is_final=True)
        due, found = ((each.limits, each.scheduler, each.annotations.get(CLAIMS)) for each in (draft, final))
        if due != found or draft.gated > final.gated:
            raise InputError(
                "another webhook added to this pod's GPU request after fairslice's had run, so it would go "
                "round the pools and the scheduler: write the request in the pod, or give the pod the "
                f"label {GPU_POD}=true, so that fairslice reviews it again"
            )
        for name in (name for name in draft.access if draft.access[name] != final.access[name]):
            raise InputError(
                f"another webhook added or changed container {name} after fairslice's had run, so it could "
                f"see every GPU: set {VISIBLE_DEVICES}={NO_DEVICES} in a container that needs none, and "
                "leave it out in others"
            )
        return {}

    async def _review_update(self, asked: Object) -> Object:
        """`kubectl apply` sends again what the first review rewrote, and a pod's spec may not change."""
        pod, stored = asked["object"], asked["oldObject"]
        draft, before = read_draft(asked["namespace"], pod), read_draft(asked["namespace"], stored)
        if asked.get("subResource"):
            restrict_ephemeral_containers(pod["spec"], stored["spec"])
            return _patch(draft, pod["spec"])
        try:
            draft.exists, draft.chosen = True, _with_fraction(before)
            if self._config.mode != "kai" and CLAIMS not in before.annotations:
                self._translator.translate_again(draft, before)
                to_slices(draft, self._cluster.cache.cards)
        except InputError:
            return {}  # the API server refuses a change of the spec, and the node reports a bad setting
        restore_spec(draft, pod["spec"], stored["spec"], self._tolerations)
        return _patch(draft, pod["spec"])

    def _open_gpu_nodes_to(self, spec: Object) -> None:
        if self._config.runtime_class_name:
            spec.setdefault("runtimeClassName", self._config.runtime_class_name)
        own = spec.setdefault("tolerations", [])
        own += [each for each in self._tolerations if each not in own]

    def _note_profiles(self, draft: MutablePod, family: str) -> None:
        """For `explain`, whose user may not read the memory."""
        recall = self._cluster.cache.memory.recall
        known = {name: found for name in draft.limits if (found := recall(draft.namespace, family, name))}
        draft.annotations.pop(PROFILE, None)
        if known:
            draft.annotations[PROFILE] = StoredProfiles(workload=family, containers=known).text()

    async def _review_pool(self, asked: Object) -> Object:
        name = asked["object"]["metadata"].get("name", "")
        others = [each for each in self._cluster.pools.items.values() if each["metadata"]["name"] != name]
        policy, mistakes = read_stored([*others, asked["object"]])
        mistaken_before = {each.pool for each in self._cluster.mistakes}
        own = [str(each) for each in mistakes if each.place == len(others)]
        caused = [f"in pool {each.pool}, {each}" for each in mistakes if each.pool not in mistaken_before]
        if own or caused:
            raise InputError("; ".join(own or caused))
        return {"warnings": [str(doubt) for doubt in policy.doubts() if doubt.pool == name]}


def _with_fraction(stored: MutablePod) -> str:
    """The container that was given the pod's fraction, where it is not the one that we would choose now."""
    apps = [name for name, kind in stored.kinds.items() if kind == "app" and RESOURCE in stored.limits[name]]
    if stored.main_container in apps:
        return ""
    return next((name for name in apps if "fraction" in stored.values(name)), next(iter(apps), ""))


def _patch(draft: MutablePod, spec: Object) -> Object:
    parts = {"/spec": spec, "/metadata/annotations": draft.annotations, "/metadata/labels": draft.labels}
    patch = json.dumps([{"op": "add", "path": path, "value": value} for path, value in parts.items()])
    return {
        "patchType": "JSONPatch",
        "patch": base64.b64encode(patch.encode()).decode(),
        "warnings": draft.warnings,
    }
