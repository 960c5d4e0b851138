"""Fetches a pod's owners, its PodGroup and the priority classes.

Nothing is watched, so a cluster needs none of these kinds until a pod names one.
"""

import re

from fairslice.core.ecosystem.related import Reference, Related
from fairslice.core.requests.mutable_pod import PriorityClass
from fairslice.kube.api import Api, ApiError, Object

PRIORITY_CLASSES = "/apis/scheduling.k8s.io/v1/priorityclasses"
MOST_OWNERS = 6
# A pod's author writes these, and they become a path.
_REFERENCE = re.compile(r"([a-z0-9][-a-z0-9.]*/)?v[a-z0-9]+ [A-Za-z0-9]+ [A-Za-z0-9][-\w.:]*", re.ASCII)


class RelatedObjects:
    """It asks for each object once, so make one for each moment."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._found: dict[str, Object | None] = {}
        self._forbidden: set[str] = set()

    async def of(self, namespace: str, pod: Object, pod_group: Reference | None) -> Related:
        owners: list[Object] = []
        unread, item = [], pod
        while len(owners) < MOST_OWNERS and (reference := _owner(item)):
            path = _path(namespace, reference)
            if not (found := await self._find(path)):
                found = {"apiVersion": reference.api_version, "kind": reference.kind, "metadata": {}}
                unread += [reference] * (path in self._forbidden)
            owners.insert(0, item := found)
        group = await self._find(_path(namespace, pod_group), must_read=True) if pod_group else None
        listed = await self._find(PRIORITY_CLASSES, must_read=True) or {"items": []}
        classes = map(read_priority_class, listed["items"])
        return Related(owners, group, {each.name: each for each in classes}, unread)

    async def _find(self, path: str, must_read: bool = False) -> Object | None:
        if path and path not in self._found:
            try:
                self._found[path] = await self._api.get(path)
            except ApiError as error:
                if error.status != 404 and (must_read or error.status != 403):
                    raise
                self._found[path] = None
                self._forbidden.update([path] * (error.status == 403))
        return self._found.get(path)


def read_priority_class(item: Object) -> PriorityClass:
    return PriorityClass(
        item["metadata"]["name"], item["value"], item.get("preemptionPolicy", "PreemptLowerPriority")
    )


def _owner(item: Object) -> Reference | None:
    """Its controller, or else the first, as for KAI."""
    owners = sorted(item["metadata"].get("ownerReferences", ()), key=lambda each: not each.get("controller"))
    return Reference(*(owners[0].get(key, "") for key in ("apiVersion", "kind", "name"))) if owners else None


def _path(namespace: str, reference: Reference) -> str:
    """Empty if no object could have that reference."""
    if not _REFERENCE.fullmatch(" ".join(reference)):
        return ""
    root = "apis" if "/" in reference.api_version else "api"
    plural = re.sub("(?<![aeiou])y$", "ie", re.sub("s$", "se", reference.kind.lower())) + "s"
    return f"/{root}/{reference.api_version}/namespaces/{namespace}/{plural}/{reference.name}"
