"""Gives the translation of a pod what it needs to know of the cluster."""

import asyncio
from dataclasses import replace

from fairslice.controller.cluster_cache import ClusterCache
from fairslice.controller.config import ControllerConfig
from fairslice.core.ecosystem import translation
from fairslice.core.ecosystem.related import Related
from fairslice.core.ecosystem.translation import Destination
from fairslice.core.errors import InputError
from fairslice.core.requests.mutable_pod import MutablePod
from fairslice.core.requests.request import RESOURCE, SERVED_BY
from fairslice.core.scheduling import plain_pods
from fairslice.kube.api import Api, ApiError, Object
from fairslice.kube.objects import read_pod_info
from fairslice.kube.related import RelatedObjects

LOOKUP_S = 7  # the API server waits 10 s for a review


class Translator:
    def __init__(self, api: Api, config: ControllerConfig, cluster: ClusterCache) -> None:
        self._api, self._config, self._cluster = api, config, cluster

    async def translate(self, draft: MutablePod, pod: Object, is_final: bool) -> bool:
        """Returns False if the pod is left to NVIDIA's plugin. The final review keeps an earlier one's
        choice."""
        system, side = translation.system_of(draft, self._config.translate), None
        is_plain = system in ("nvidia", "hkube") and not translation.needs_related(draft, system)
        if is_plain and plain_pods.is_plain(draft):
            if is_final and draft.labels.get(SERVED_BY) == "nvidia":
                return False
            side = None if is_final else self._choose_side(draft, pod)
        if system:
            draft.labels.pop(SERVED_BY, None)
        if side == "nvidia":
            draft.labels[SERVED_BY] = side
            return False
        choice = dict(draft.node_selector), repr(draft.node_terms)
        translation.translate(draft, self._target(system), await self._related(draft, pod, system))
        # Only if its selectors are as they were can we tell later which of NVIDIA's nodes would do.
        if side and choice == (draft.node_selector, repr(draft.node_terms)):
            draft.labels[SERVED_BY] = side
        return True

    def translate_again(self, draft: MutablePod, stored: MutablePod) -> None:
        """For a manifest that is applied again. It reaches what the first review did, whatever has
        changed."""
        system = translation.system_of(draft, self._config.translate)
        was_translated = any(RESOURCE in limits for limits in stored.limits.values())
        if was_translated or (
            translation.needs_related(draft, system) and draft.scheduler != stored.scheduler
        ):
            rules = [each for term in stored.node_terms for each in term.get("matchExpressions", ())]
            kept = {*stored.node_selector, *(each["key"] for each in rules)}
            target = replace(self._target(None), node_labels=kept)
            translation.translate(draft, target, Related())

    def _choose_side(self, draft: MutablePod, pod: Object) -> plain_pods.Side | None:
        cache = self._cluster.cache
        if not plain_pods.has_nvidia_nodes(cache):
            return None
        ask = plain_pods.ask_of(draft, read_pod_info(_unbound(pod)))
        return plain_pods.Room(cache, self._config.added_tolerations).choose(ask)

    def _target(self, system: str | None) -> Destination:
        config, cache = self._config, self._cluster.cache
        ours = [cache.hosts[name] for name in cache.injections if name in cache.hosts] if system else []
        labels = {key for host in ours for key in host.labels} if ours else None
        return Destination(config.translate, cache.cards, self._cluster.policy, config.policy, labels)

    async def _related(self, draft: MutablePod, pod: Object, system: str | None) -> Related:
        if not (system and translation.needs_related(draft, system)):
            return Related()
        try:
            async with asyncio.timeout(LOOKUP_S):
                return await RelatedObjects(self._api).of(
                    draft.namespace, pod, translation.pod_group_of(draft, system)
                )
        except (ApiError, TimeoutError) as error:
            cause = str(error) or "the API server is slow"
            raise InputError(
                f"the pod's owners, PodGroup or priority cannot be read ({cause}): try again"
            ) from None


def _unbound(pod: Object) -> Object:
    """A pod under review may have no name or UID yet."""
    return {
        "metadata": dict.fromkeys(("namespace", "name", "uid"), ""),
        "spec": pod["spec"] | {"nodeName": ""},
    }
