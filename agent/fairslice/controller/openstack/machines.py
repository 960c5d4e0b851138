"""Records on each GPUNode which machine it is."""

from collections.abc import Callable, Collection

from fairslice.core.openstack.machines import describe, instance_id, missing_gpus
from fairslice.core.reports.node_reports import OpenStackMachine
from fairslice.core.scheduling.cache import SchedulerCache
from fairslice.kube import events
from fairslice.kube.api import Api, ApiError
from fairslice.kube.own_node import GPU_NODES
from fairslice.openstack.machines import find_nodes, find_servers
from fairslice.openstack.service import Json, Service

Connect = Callable[[], Service] | None


class MachineSync:
    def __init__(
        self, api: Api, cache: SchedulerCache, nova: Connect, ironic: Connect, gpu_aliases: Collection[str]
    ) -> None:
        self._api, self._cache, self._gpu_aliases = api, cache, gpu_aliases
        self._sources = (nova, find_servers), (ironic, find_nodes)

    async def sync(self) -> list[str]:
        """A record that cannot be renewed stays. A node that names no instance is not on OpenStack."""
        cache = self._cache
        instances = {
            name: instance
            for name, host in cache.hosts.items()
            if name in cache.reports and (instance := instance_id(host.provider_id, host.announced_instance))
        }
        records: list[dict[str, Json]] = [{}, {}]
        for index, (connect, find) in enumerate(self._sources):
            if connect and instances:
                async with connect() as service:
                    records[index] = await find(service, set(instances.values()))
        problems = []
        for name, instance in instances.items():
            server, node = (each.get(instance) for each in records)
            if server or node:
                await self._record(name, describe(server, node, self._gpu_aliases))
            else:
                problems.append(f"node {name} is instance {instance}, which is gone or hidden from the token")
        return problems

    async def _record(self, name: str, machine: OpenStackMachine) -> None:
        if not (report := self._cache.reports.get(name)):
            return
        machine = machine.model_copy(update={"missing_gpus": missing_gpus(machine, report)})
        if machine == report.machine:
            return
        try:
            await self._api.patch(f"{GPU_NODES}/{name}", {"status": {"machine": machine.model_dump()}})
        except ApiError as error:
            if error.status != 404:
                raise
        if machine.missing_gpus:
            promised, shown = machine.promised_gpus, machine.promised_gpus - machine.missing_gpus
            message = f"flavor {machine.flavor} promises {promised} GPUs, and NVML shows {shown}"
            await events.write_event(self._api, events.about_node(name), "GPUsMissing", message)
