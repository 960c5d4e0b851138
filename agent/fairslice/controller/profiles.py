"""Teaches the memory from the nodes' reports, and keeps it in a ConfigMap."""

import asyncio
import logging
import time
from collections.abc import Callable

from fairslice.core.reports.profiles import Profile
from fairslice.core.scheduling.cache import SchedulerCache
from fairslice.core.scheduling.profile_store import DAY_S
from fairslice.kube.api import Api, ApiError, Object
from fairslice.kube.informer import Informer

log = logging.getLogger(__name__)

NAME = "fairslice-profiles"
KEY = "v1.json"  # each version has its own, so that a rollback spoils none
LOOK_INTERVAL_S, WRITE_INTERVAL_S = 5.0, 30.0


def _read(item: Object) -> str:
    return str(item.get("data", {}).get(KEY, ""))


class ProfileController:
    """Every replica learns, and takes in what is stored. Only the leader writes."""

    def __init__(self, cache: SchedulerCache, namespace: str) -> None:
        self._cache, self._path = cache, f"/api/v1/namespaces/{namespace}/configmaps"
        self._stored = Informer(
            self._path, _read, self._stored_changed, fieldSelector=f"metadata.name={NAME}"
        )
        self._taught: dict[str, set[tuple[str, str, Profile, int]]] = {}  # by node

    def learn_from(self, node: str, now_s: int) -> None:
        """A tenant teaches when its profile changes, and once a day. Were it at every report, replicas of a
        workload that differ would overwrite each other for ever."""
        cache, before = self._cache, self._taught.pop(node, set())
        for gpu in cache.reports[node].gpus if node in cache.reports else ():
            for tenant in gpu.tenants:
                if tenant.profile and tenant.container and (each := cache.pods.get(tenant.pod_uid or "")):
                    lesson = each.uid, tenant.container, tenant.profile, now_s // DAY_S
                    self._taught.setdefault(node, set()).add(lesson)
                    if lesson not in before:
                        cache.memory.learn(each.pod.namespace, each.family, *lesson[1:3], now_s)

    async def run(self, api: Api, may_act: Callable[[], bool]) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._stored.run(api))
            while True:
                await asyncio.sleep(LOOK_INTERVAL_S)
                self._cache.memory.trim(int(time.time()))
                if may_act() and await self._store(api):
                    await asyncio.sleep(WRITE_INTERVAL_S - LOOK_INTERVAL_S)

    async def _store(self, api: Api) -> bool:
        """Whether it tried. Nothing is written over what has not been read."""
        if not self._stored.synced or (text := self._cache.memory.text()) in self._stored.items.values():
            return False
        try:
            await api.patch(f"{self._path}/{NAME}", {"data": {KEY: text}})
        except ApiError as error:
            log.warning("cannot store profiles in the ConfigMap %s, and will try again: %s", NAME, error)
        return True

    def _stored_changed(self, old: str | None, new: str | None) -> None:
        try:
            if new:
                self._cache.memory.merge(new)
        except ValueError:
            log.warning("%s in the ConfigMap %s is damaged: profiles will be learnt anew", KEY, NAME)
