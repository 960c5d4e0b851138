"""Keeps a Pool for each project that has a namespace."""

import asyncio
from collections.abc import Callable, Mapping

from fairslice.controller.cluster_cache import ClusterCache
from fairslice.core.openstack.entitlements import OWN_LIMITS, PROJECT, Answer, Change, Problem, changes
from fairslice.kube import events
from fairslice.kube.api import GROUP_VERSION, POOLS, Api, ApiError, Object
from fairslice.openstack import keystone
from fairslice.openstack.service import CloudError, Service

# A Pool's status is written often, so a write that names its version can lose, and is tried again.
ATTEMPTS, PAUSE_S = 5, 0.3

_NOT_ASKED = Problem("KeystoneUnavailable", "it has not been asked yet")


def read_tie(namespace: Object) -> tuple[str, str | None]:
    """Its name, and its project."""
    return namespace["metadata"]["name"], namespace["metadata"].get("labels", {}).get(PROJECT)


async def ask(service: Service, service_type: str, projects: Mapping[str, str]) -> Answer | Problem:
    try:
        async with service:
            return await keystone.read_limits(service, service_type, set(projects.values()))
    except CloudError as error:
        reason = {401: "CredentialRefused", 403: "TooLittleVisible"}.get(error.status, "KeystoneUnavailable")
        return Problem(reason, str(error))
    except (LookupError, TypeError) as error:
        return Problem("KeystoneUnavailable", f"the answer is not Keystone's ({error!r}): check auth_url")


class EntitlementSync:
    def __init__(
        self, api: Api, cluster: ClusterCache, connect: Callable[[], Service], service_type: str
    ) -> None:
        self._api, self._cluster, self._connect, self._service_type = api, cluster, connect, service_type
        self._told: set[tuple[str, str]] = set()  # namespaces and reasons

    async def sync(self, projects: Mapping[str, str]) -> list[str]:
        # Keystone may take long to fail, and a namespace has no limit until it has its Pool.
        await self._apply(projects, _NOT_ASKED)
        answer, cluster = await ask(self._connect(), self._service_type, projects), self._cluster
        found = await self._apply(projects, answer)
        cluster.sync_problems = {change.pool: change.problems for change in found if change.spec}
        cluster.awaits_keystone = False
        await self._tell_namespaces([change for change in found if not change.spec])
        problems = [answer] if isinstance(answer, Problem) else []
        return [each.message for each in problems + [each for change in found for each in change.problems]]

    async def _apply(self, projects: Mapping[str, str], answer: Answer | Problem) -> list[Change]:
        for _ in range(ATTEMPTS):
            found = changes(projects, self._cluster.pools.items.values(), answer)
            if all([await self._write(change) for change in found if change.verb]):
                break
            await asyncio.sleep(PAUSE_S)
        return found

    async def _write(self, change: Change) -> bool:
        """False if it should be tried again. The version keeps it from a Pool that is no longer ours."""
        path, metadata = f"{POOLS}/{change.pool}", {"annotations": {OWN_LIMITS: change.own_limits}}
        try:
            if not change.old:
                named = {**metadata, "name": change.pool, "labels": {PROJECT: change.project}}
                body = {"apiVersion": GROUP_VERSION, "kind": "Pool", "metadata": named, "spec": change.spec}
                await self._api.create(POOLS, body)
                return True
            version = {"resourceVersion": change.old["metadata"]["resourceVersion"]}
            if change.spec:
                await self._api.patch(path, {"metadata": metadata | version, "spec": change.spec})
            else:
                await self._api.delete(path, {"preconditions": version})
        except ApiError as error:
            change.problems.append(Problem("NotWritten", f"cannot {change.verb} pool {change.pool}: {error}"))
            return error.status not in (404, 409)
        return True

    async def _tell_namespaces(self, without_pool: list[Change]) -> None:
        """There is no Pool to bear a condition."""
        news = {
            (namespace, problem.reason): problem.message
            for change in without_pool
            for namespace in change.namespaces
            for problem in change.problems
        }
        for namespace, reason in news.keys() - self._told:
            about = {"apiVersion": "v1", "kind": "Namespace", "name": namespace}
            await events.write_event(self._api, about, reason, news[namespace, reason])
        self._told = set(news)
