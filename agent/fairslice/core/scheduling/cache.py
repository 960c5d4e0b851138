"""The controller's account of the cluster: which pod has which GPUs.

All of it follows from the API's objects, whatever order they arrive in, but for what we have decided and
not yet seen there: a bind under way, and a place that is held.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from fairslice.core.allocation.granted import Granted
from fairslice.core.allocation.plans import Place, PodPlan
from fairslice.core.errors import InputError
from fairslice.core.placement.model import WHOLE_PPM, GpuCapacity, GpuType, Node, Placement, Request
from fairslice.core.placement.placer import Placer
from fairslice.core.reports.node_reports import GpuReport, NodeReport
from fairslice.core.reports.profiles import Profile
from fairslice.core.scheduling import resizes
from fairslice.core.scheduling.demand import Demand, demand_of
from fairslice.core.scheduling.gang_successes import GangSuccesses
from fairslice.core.scheduling.loads import Expected, loads
from fairslice.core.scheduling.objects import CHANGING_API, STAND_IN, NodeInfo, PodInfo
from fairslice.core.scheduling.pod_index import ClaimUsers, PodIndex
from fairslice.core.scheduling.profile_store import ProfileStore
from fairslice.core.scheduling.replicas import Replicas
from fairslice.core.units import SECOND

Placements = tuple[Placement, ...]


class SchedulerCache:
    """Pods are by UID, and nodes by name."""

    def __init__(self, placer: Placer) -> None:
        self.placer = placer
        self.pods: dict[str, PodInfo] = {}
        self.hosts: dict[str, NodeInfo] = {}
        self.reports: dict[str, NodeReport] = {}
        self.nodes: dict[str, Node] = {}  # with the GPUs that take new pods
        self.cards = Counter[GpuType]()  # all that are reported
        self.injections: dict[str, str] = {}  # by node that has GPUs
        self.nvlink_domains: dict[str, str] = {}  # by node that is in one
        self.dra_nodes: set[str] = set()
        self.changing_api: set[str] = set()  # the nodes that take claims, but no pod with limits yet
        self.plans: dict[str, PodPlan] = {}  # of the pods that are bound, or being bound
        self.placements: dict[str, Placements] = {}  # the same; of pods with no plan too
        self.unseen_grants: dict[str, Granted] = {}  # that are booked, and not yet seen on their pods
        self.healthy_ppm = Counter[str]()  # by model
        self.index, self.claim_users = PodIndex(), ClaimUsers()
        # What has changed since `Snapshots` last emptied these.
        self.changed_pods: set[str] = set()
        self.changed_reports: set[str] = set()
        self.changed_hosts: set[str] = set()
        self.replicas = Replicas()
        self.gang_successes = GangSuccesses()
        self.memory = ProfileStore()
        self.withheld: dict[str, Placements] = {}  # by node
        self._held: dict[str, Placements] = {}
        self._booked: dict[str, int] = {}  # how many reservations each key has
        self._gpu_pods_on: dict[str, set[str]] = defaultdict(set)
        self._demands: dict[str, Demand] = {}
        self._expected: dict[str, dict[str, list[Expected]]] = {}  # by node, then by UID

    # What the API says

    def set_host(self, name: str, host: NodeInfo | None) -> None:
        self.changed_hosts.add(name)
        self.dra_nodes.discard(name)
        self.changing_api.discard(name)
        if host and host.uses_dra:
            self.dra_nodes.add(name)
        if host and CHANGING_API in host.taints:
            self.changing_api.add(name)
        if host:
            self.hosts[name] = host
        else:
            self.hosts.pop(name, None)
        self._update_node(name)

    def set_report(self, name: str, report: NodeReport | None) -> None:
        kinds, former = set(self.cards), self.reports.pop(name, None)
        self.cards -= Counter(type_of(gpu) for gpu in (former.gpus if former else ()))
        self.changed_reports.add(name)
        self.healthy_ppm -= _healthy_ppm(former)
        self.healthy_ppm += _healthy_ppm(report)
        if report:
            self.reports[name] = report
            self.cards += Counter(type_of(gpu) for gpu in report.gpus if gpu.slices)
        self.injections.pop(name, None)
        if report and any(gpu.healthy for gpu in report.gpus):
            self.injections[name] = report.injection
        self.nvlink_domains.pop(name, None)
        for gpu in report.gpus if report else ():
            if gpu.links.nvlink_domain:
                self.nvlink_domains[name] = gpu.links.nvlink_domain
        if kinds != self.cards.keys():
            self._demands.clear()
        self.replicas.set_host(name, report.machine.host if report and report.machine else None)
        self._update_node(name)
        if report and [gpu.facts() for gpu in report.gpus] != [
            gpu.facts() for gpu in (former.gpus if former else ())
        ]:
            for uid in self._gpu_pods_on.get(name, ()):
                self._book_bound(self.pods[uid])

    def set_pod(self, uid: str, workload: PodInfo | None) -> None:
        former = self.pods.pop(uid, None)
        self._demands.pop(uid, None)
        self.index.note(uid, workload)
        self.changed_pods.add(uid)
        self.changed_pods |= self.claim_users.note(uid, former, workload)
        if former and former.node in self._gpu_pods_on:
            self._gpu_pods_on[former.node].discard(uid)
            if not self._gpu_pods_on[former.node]:
                del self._gpu_pods_on[former.node]
        if workload:
            self.pods[uid] = workload
        if former and not workload:
            self.replicas.set_node(former, None)
            self.gang_successes.was_deleted(former)
        elif workload and workload.node:
            self.replicas.set_node(workload, workload.node)
        unseen = self.unseen_grants.get(uid)
        if unseen and (not workload or workload.pod.ended or unseen == Granted.of(workload.pod)):
            del self.unseen_grants[uid]
        if not workload or workload.pod.ended:
            self._held.pop(uid, None)
            self.gang_successes.stopped(uid)
            self.unbind(uid)
            return
        if workload.node:
            self._held.pop(uid, None)
            self._book_bound(workload)
            self.gang_successes.runs(workload, self.plans.get(uid))
            if workload.may_use_gpu:
                self._gpu_pods_on[workload.node].add(uid)
        if not former and workload.uses_gpu and STAND_IN not in workload.pod.labels:
            with contextlib.suppress(InputError):
                for part in self.demand(uid).parts:
                    self.placer.observe(part)

    def demand(self, uid: str) -> Demand:
        """Raises InputError for a request that cannot be read."""
        if uid not in self._demands:
            each = self.pods[uid]
            self._demands[uid] = demand_of(each.pod, self.cards, each.cpu_milli, each.host_memory_mib)
        return self._demands[uid]

    @property
    def gpus_by_model(self) -> dict[str, float]:
        """An agent's restart changes nothing here, and so moves no pool's figures."""
        return {model: amount_ppm / WHOLE_PPM for model, amount_ppm in self.healthy_ppm.items()}

    def gpu_pods_on(self, node: str) -> Iterable[str]:
        return self._gpu_pods_on.get(node, ())

    def stated_free_slices(self, node: str) -> int:
        """What an autoscaler takes for free: the node's total, less the limits of its pods."""
        stated = sum(
            self.pods[uid].stated_slices for uid in self._gpu_pods_on.get(node, ()) if uid in self.placements
        )
        return self.hosts[node].slices - stated

    def recall(self, uid: str, containers: Iterable[str]) -> Profile | None:
        """Of those that share a place, the last that is remembered: init containers come first."""
        each = self.pods[uid]
        known = [self.memory.recall(each.pod.namespace, each.family, name) for name in containers]
        return next(filter(None, reversed(known)), None)

    # What we have decided

    def bind(self, uid: str, placements: Placements, plan: PodPlan) -> None:
        """It lasts until the pod is seen bound or gone, or until `unbind`."""
        self.placements[uid], self.plans[uid] = placements, plan
        self.changed_pods.add(uid)
        self._book(uid)
        self._expect(uid, placements[0].node, plan.places)

    def unbind(self, uid: str) -> None:
        if placements := self.placements.get(uid):
            self._expect(uid, placements[0].node, ())
        self._release(uid)

    def granted(self, uid: str) -> Granted:
        return self.unseen_grants.get(uid) or Granted.of(self.pods[uid].pod)

    def grant(self, uid: str, granted: Granted | None) -> None:
        """It lasts until the pod is seen with it. None goes back to what the pod says."""
        self.unseen_grants.pop(uid, None)
        if granted and granted != Granted.of(self.pods[uid].pod):
            self.unseen_grants[uid] = granted
        self._book_bound(self.pods[uid])

    def places_of(self, uid: str, with_growth: bool = True) -> Sequence[Place]:
        """Of a bound pod that asks for GPUs."""
        workload = self.pods[uid]
        places = self._places(workload, self.plans.get(uid))
        if not with_growth:
            return places
        return resizes.with_growth(workload.pod, places, self.granted(uid), self.reports.get(workload.node))

    def hold(self, key: str, placements: Placements) -> None:
        """Keeps places from all but the pod whose UID is `key`, in place of those held before."""
        if placements:
            self._held[key] = placements
        else:
            self._held.pop(key, None)
        self._book(key)

    @contextlib.contextmanager
    def without(self, uid: str) -> Iterator[None]:
        """The place held for a pod is free when that pod is the one that asks."""
        held = self._held.get(uid, ())
        self.hold(uid, ())
        try:
            yield
        finally:
            self.hold(uid, held)

    def _release(self, uid: str) -> None:
        self.changed_pods.add(uid)
        self.placements.pop(uid, None)
        self.plans.pop(uid, None)
        self._book(uid)

    def _book(self, key: str) -> None:
        cluster, placements = self.placer.cluster, self.placements.get(key) or self._held.get(key, ())
        for index in range(self._booked.pop(key, 0)):
            cluster.release((key, index))
        workload = self.pods.get(key)
        # A DaemonSet's pod is on its node from the start, and no more will follow it.
        by_another = bool(workload and not workload.ours and workload.owner_kind not in ("DaemonSet", "Node"))
        for index, placement in enumerate(placements):
            cluster.reserve((key, index), placement, by_another)
            self._booked[key] = index + 1

    def _update_node(self, name: str) -> None:
        cluster, host, report = self.placer.cluster, self.hosts.get(name), self.reports.get(name)
        reported = report.gpus if report else ()
        withheld = tuple(
            Placement(Request(slices=gpu.withheld_slices, time_ppm=0), name, (gpu.uuid,))
            for gpu in reported
            if gpu.withheld_slices
        )
        self.hold(f"withheld on {name}", withheld)
        self.withheld.pop(name, None)
        if withheld:
            self.withheld[name] = withheld
        if not host:
            self.nodes.pop(name, None)
            cluster.remove_node(name)
            return
        gpus = tuple(
            GpuCapacity(gpu.uuid, *type_of(gpu), gpu.links) for gpu in reported if gpu.healthy and gpu.slices
        )
        # A pod that the kubelet refuses has failed for good. So while the kubelet has fewer slices than the
        # report says, as when the agent is down, the node takes none.
        if not host.uses_dra and host.slices < sum(gpu.offered_slices for gpu in reported):
            gpus = ()
        if report and host.uses_dra != (report.api == "dra"):
            gpus = ()
        node = Node(name, host.cpu_milli, host.host_memory_mib, gpus)
        if node != self.nodes.get(name):
            self.nodes[name] = node
            cluster.set_node(node)
        if report:
            at_ns = int(report.reported_at.timestamp() * SECOND)
            cluster.report(name, {gpu.uuid: gpu.busy for gpu in reported}, at_ns)
        self._update_loads(name)

    def _expect(self, uid: str, node: str, places: Iterable[Place]) -> None:
        """A pod counts from its bind, or a workload's replicas would all take one GPU for a quiet one."""
        on_node = self._expected.pop(node, {})
        before = on_node.pop(uid, [])
        expected = [
            Expected(uid, place.containers[-1], place.gpus, profile)
            for place in places
            if (profile := self.recall(uid, place.containers))
        ]
        if expected:
            on_node[uid] = expected
        if on_node:
            self._expected[node] = on_node
        if expected != before:
            self._update_loads(node)

    def _update_loads(self, node: str) -> None:
        if report := self.reports.get(node):
            expected = chain.from_iterable(self._expected.get(node, {}).values())
            self.placer.cluster.expect(node, loads(report, expected))

    def _book_bound(self, workload: PodInfo) -> None:
        uid, node = workload.uid, workload.node
        plan = PodPlan.of(workload.pod)
        if (former := self.placements.get(uid)) and former[0].node != node:
            self._expect(uid, former[0].node, ())
        self._release(uid)  # not `unbind`, which would add up the node's loads twice for each of its pods
        if plan:
            self.plans[uid] = plan
        places = self.places_of(uid) if workload.uses_gpu else self._reported_places(workload)
        placements = [Placement(_request_of(place), node, place.gpus) for place in places]
        first, *rest = placements or [Placement(Request(gpus=0), node, ())]
        request = first.request._replace(
            cpu_milli=workload.cpu_milli, host_memory_mib=workload.host_memory_mib
        )
        self.placements[uid] = (first._replace(request=request), *rest)
        self._book(uid)
        self._expect(uid, node, places)

    def _places(self, workload: PodInfo, plan: PodPlan | None) -> Sequence[Place]:
        """A node's own word on where a container is counts for more than a plan, or than our guess."""
        report, found = self.reports.get(workload.node), defaultdict[str | None, list[str]](list)
        for gpu in report.gpus if report else ():
            for tenant in gpu.tenants:
                if tenant.pod_uid == workload.uid:
                    found[tenant.container].append(gpu.uuid)
        places = []
        for place in plan.places if plan else self._guess(workload):
            gpus = tuple(dict.fromkeys(gpu for name in place.containers for gpu in found[name]))
            places.append(place.model_copy(update={"gpus": gpus}) if gpus else place)
        return places

    def _reported_places(self, workload: PodInfo) -> Sequence[Place]:
        """For a claim that was allocated before there was a controller."""
        report = self.reports.get(workload.node) if workload.may_use_gpu else None
        return [
            Place(
                containers=(tenant.container or "",),
                gpus=(gpu.uuid,),
                slices=tenant.slices,
                time_ppm=round(tenant.time_share * WHOLE_PPM),
            )
            for gpu in (report.gpus if report else ())
            for tenant in gpu.tenants
            if tenant.pod_uid == workload.uid
        ]

    def _guess(self, workload: PodInfo) -> Sequence[Place]:
        """For a pod that came round us: its node heeds only the slices, and takes the best fit."""
        bare = replace(workload.pod, annotations={})
        try:
            demand = demand_of(bare, self.cards)
        except InputError:
            return ()
        gpus = [gpu.uuid for gpu in self.reports[workload.node].gpus] if workload.node in self.reports else []
        fitting = self.placer.fit_together(demand.parts, workload.node, now_ns=0)
        anywhere = [
            Placement(part, workload.node, tuple(gpus[: part.gpus]) or ("",)) for part in demand.parts
        ]
        return demand.places(fitting or anywhere)


def _request_of(place: Place) -> Request:
    return Request(
        gpus=len(place.gpus),
        slices=place.slices,
        time_ppm=place.time_ppm,
        fraction_ppm=place.fraction_ppm or 0,
    )


def _healthy_ppm(report: NodeReport | None) -> Counter[str]:
    found = Counter[str]()
    for gpu in report.gpus if report else ():
        found[gpu.model] += round(gpu.part * WHOLE_PPM) * gpu.healthy
    return found


def type_of(gpu: GpuReport) -> GpuType:
    return GpuType(gpu.model, gpu.slices, int(gpu.part * WHOLE_PPM))
