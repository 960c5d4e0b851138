"""Writes a pod's plan into ResourceClaims, just before the pod is bound to a DRA node.

The scheduler would take the first GPU that fits. A pod with limits gets a claim through its status, as
Kubernetes does for an extended resource, so it need not be known at its creation which API will serve it.
"""

import asyncio
import functools
import uuid
from collections.abc import Mapping

from fairslice.core.allocation.plans import PodPlan
from fairslice.core.dra import allocation, claims, preparation
from fairslice.core.dra.requests import read_requests
from fairslice.core.errors import InputError
from fairslice.core.requests.pods import Pod
from fairslice.core.requests.selectors import Json
from fairslice.core.scheduling.cache import SchedulerCache
from fairslice.kube.api import RESOURCE_API, Api, ApiError, Object, claims_path, pod_path
from fairslice.kube.pods import read_pod
from fairslice.kube.writer import RateLimitedWriter

# With this, Kubernetes frees a claim when its pod ends. Version 1.34 overlooks those that stand for limits,
# which the finalizer would then keep for ever, so we delete them ourselves.
FINALIZER = "resource.kubernetes.io/delete-protection"
_IS_EXTENDED = {"resource.kubernetes.io/extended-resource-claim": "true"}
_STATUS_KEY = "extendedResourceClaimStatus"
MADE_S, LOOK_AGAIN_S = 5.0, 0.1  # for the claims of templates


class ClaimAllocator:
    """Each call may raise ApiError or InputError."""

    def __init__(self, api: Api, cache: SchedulerCache) -> None:
        self.writer = RateLimitedWriter(2, 0.05)
        self._api, self._cache = api, cache

    def catch_up(self, may_act: bool) -> None:
        uids = self._cache.index.ended_with_claims if may_act else ()
        self.writer.want(
            [(uid, None, functools.partial(self._delete_claim_of, self._cache.pods[uid].pod)) for uid in uids]
        )

    async def _delete_claim_of(self, pod: Pod) -> None:
        try:
            await self._api.delete(f"{claims_path(pod.namespace)}/{pod.extended_claim}")
        except ApiError as error:
            if error.status != 404:
                raise
        self._cache.index.ended_with_claims.discard(pod.uid)

    async def allocate(self, pod: Pod, plan: PodPlan, node: str, sizes: Mapping[str, int] | None) -> None:
        """`sizes` has the slices of each of the node's GPUs, if the node uses DRA."""
        if not (pod.extended_claim or (plan.places and sizes is not None)):
            return
        item = await self._unbound(pod)
        pod = read_pod(item)
        if pod.extended_claim:  # from a bind that failed
            await self._set_extended_status(pod, None)
            await self._delete_claim_of(pod)
        elif _STATUS_KEY in item["status"] and not pod.is_claimed:
            raise InputError(
                "another extended resource of the pod comes through DRA: ask for the GPU by a claim"
            )
        if sizes is not None and pod.is_claimed:
            await self._allocate_own(pod, plan, node, sizes)
        elif sizes is not None:
            await self._allocate_extended(pod, plan, node, sizes)

    async def free(self, pod: Pod) -> None:
        """After a bind that failed. The scheduler would offer the pod no node but that of its allocation."""
        for name in read_pod(await self._unbound(pod)).claim_names:
            claim = await self._claim(pod, name)
            if read_requests(name, claim["spec"]):
                await self._free(claim, pod)

    async def _unbound(self, pod: Pod) -> Object:
        """As it is now, once each of its claims has been made."""
        for _ in range(round(MADE_S / LOOK_AGAIN_S)):
            item = await self._api.get(pod_path(pod.namespace, pod.name))
            if item["metadata"]["uid"] != pod.uid or item["spec"].get("nodeName"):
                raise InputError("the pod is gone, or bound already")
            templates = [
                each for each in item["spec"].get("resourceClaims", ()) if "resourceClaimName" not in each
            ]
            if len(item["status"].get("resourceClaimStatuses", ())) >= len(templates):
                return item
            await asyncio.sleep(LOOK_AGAIN_S)
        raise InputError("Kubernetes has not made the pod's ResourceClaims: see its Events")

    async def _claim(self, pod: Pod, name: str) -> Object:
        return await self._api.get(f"{claims_path(pod.namespace)}/{name}")

    async def _allocate_own(self, pod: Pod, plan: PodPlan, node: str, sizes: Mapping[str, int]) -> None:
        items = {name: await self._claim(pod, name) for name in sorted(pod.claim_names)}
        specs = {name: each["spec"] for name, each in items.items()}
        for name, bookings in allocation.bookings_of_claims(pod, plan, specs, sizes).items():
            claim = await self._free(items[name], pod)
            if FINALIZER not in (finalizers := claim["metadata"].get("finalizers", [])):
                claim = await self._patch(claim, {"metadata": {"finalizers": [*finalizers, FINALIZER]}})
            await self._write_status(
                claim, allocation.claim_status(specs[name], bookings, pod, node, uuid.uuid4)
            )

    async def _allocate_extended(self, pod: Pod, plan: PodPlan, node: str, sizes: Mapping[str, int]) -> None:
        spec, mappings, bookings = allocation.extended_claim(plan, sizes)
        owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid, "controller": True}
        metadata = {
            "generateName": f"{pod.name[:50].rstrip('.-')}-gpu-",
            "annotations": _IS_EXTENDED,
            "ownerReferences": [owner],
        }
        kind = {"apiVersion": RESOURCE_API.removeprefix("/apis/"), "kind": "ResourceClaim"}
        claim = await self._api.create(
            claims_path(pod.namespace), {**kind, "metadata": metadata, "spec": spec}
        )
        status = {"resourceClaimName": claim["metadata"]["name"], "requestMappings": mappings}
        try:
            if not read_pod(await self._set_extended_status(pod, status)).extended_claim:
                raise InputError(
                    f"node {node} uses DRA, where a pod with limits needs the feature gate "
                    "DRAExtendedResource"
                )
        except (InputError, ApiError):  # or each try would leave another claim
            await self._api.delete(f"{claims_path(pod.namespace)}/{claim['metadata']['name']}")
            raise
        await self._write_status(claim, allocation.claim_status(spec, bookings, pod, node, uuid.uuid4))

    async def _set_extended_status(self, pod: Pod, status: Json | None) -> Object:
        body = {"metadata": {"uid": pod.uid}, "status": {_STATUS_KEY: status}}
        return await self._api.patch(f"{pod_path(pod.namespace, pod.name)}/status", body)

    async def _free(self, claim: Object, pod: Pod) -> Object:
        """An allocation can be cleared, but not changed."""
        for uid, name in preparation.consumers(claim).items():
            if uid != pod.uid:
                raise claims.shared_claim(claim["metadata"]["name"], (name, pod.name))
        if "allocation" not in claim.get("status", {}):
            return claim
        return await self._write_status(claim, {"allocation": None, "reservedFor": None})

    async def _write_status(self, claim: Object, status: Json) -> Object:
        return await self._patch(claim, {"status": status}, "/status")

    async def _patch(self, claim: Object, change: Object, subresource: str = "") -> Object:
        """It fails if the claim has changed since it was read."""
        metadata = claim["metadata"]
        same = {**change.get("metadata", {}), "resourceVersion": metadata["resourceVersion"]}
        path = f"{claims_path(metadata['namespace'])}/{metadata['name']}{subresource}"
        return await self._api.patch(path, {**change, "metadata": same})
