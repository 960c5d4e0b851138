"""Turns the scheduler's cache into what a pass over the pools is told."""

import contextlib
import functools
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from fnmatch import fnmatchcase

from fairslice.controller.cluster_cache import ClusterCache
from fairslice.core.errors import InputError
from fairslice.core.placement.model import Request
from fairslice.core.pools.model import DEFAULT_POOL, Gang, PoolPod, Promise, Settings, Snapshot
from fairslice.core.pools.policy import PoolPolicy
from fairslice.core.requests.request import GANG, POOL, PREEMPTIBLE, parse_preemptible
from fairslice.core.requests.selectors import selects
from fairslice.core.scheduling import constraints
from fairslice.core.scheduling.demand import WorkProgress, parse_gang, parse_progress
from fairslice.core.scheduling.objects import Budget, NodeInfo, PodInfo
from fairslice.core.units import SECOND


def capacity_gpus(cluster: ClusterCache) -> float:
    """Cards whose agent is away count, so that its restart moves no pool's figures."""
    return sum(gpu.part for report in cluster.cache.reports.values() for gpu in report.gpus if gpu.healthy)


def is_pool_work(workload: PodInfo) -> bool:
    return workload.uses_gpu or needs_a_pass(workload)


def needs_a_pass(workload: PodInfo) -> bool:
    """Even while there is no Pool. Nothing else lifts the gate of a pod that has since left its gang."""
    return workload.ours and (POOL in workload.gates or bool(workload.pod.labels.get(GANG)))


class Snapshots:
    """What it works out about a pod is kept until the pod, the policy or the nodes change."""

    def __init__(self, cluster: ClusterCache, settings: Settings) -> None:
        self.invalid: dict[str, str] = {}  # the pods left out of the last snapshot, and why
        # For the pods that it has turned away: the nodes that the scheduler found fit in all but GPUs.
        self.offers: dict[str, frozenset[str]] = {}
        self.need_offers: list[str] = []  # the pods that may evict nobody until the scheduler has seen them
        self._cluster, self._settings = cluster, settings
        self._hosts: dict[str, NodeInfo] = {}  # as `_nodes` has them
        self._basis: object = None
        self._pods: dict[str, tuple[object, PoolPod]] = {}
        self._nodes: dict[str, frozenset[str]] = {}  # by constraints

    def take(
        self, now_ns: int, promises: Mapping[str, Promise], offered: Mapping[str, frozenset[str]]
    ) -> Snapshot:
        """`offered` has, for some pods, the only nodes that the scheduler accepts."""
        cluster, cache = self._cluster, self._cluster.cache
        budgets = defaultdict[str, list[Budget]](list)
        for budget in cluster.budgets.items.values():
            budgets[budget.namespace].append(budget)
        selectors = [(each.namespace, each.name, each.selector) for each in cluster.budgets.items.values()]
        if self._basis != (basis := (cluster.policy, set(cache.cards), selectors)):
            self._basis, self._pods = basis, {}
        self._follow_hosts()

        known, self._pods, self.invalid = self._pods, {}, {}
        pods, succeeded = [], Counter(cache.gang_successes.deleted)
        waiting = (uid for uid in self.offers if uid in cache.pods and not cache.pods[uid].node)
        self.offers = {uid: self.offers[uid] for uid in waiting}
        self.need_offers = []
        # Each is worked out only if a waiting pod needs it, and then once.
        generations, worth_evicting = (
            functools.cache(self._generations),
            functools.cache(self._worth_evicting),
        )
        cpu_milli, memory_mib = Counter[str](), Counter[str]()
        for uid, workload in cache.pods.items():
            placements = cache.placements.get(uid, ())
            if not is_pool_work(workload):
                for placement in placements:
                    cpu_milli[placement.node] += placement.request.cpu_milli
                    memory_mib[placement.node] += placement.request.host_memory_mib
            elif workload.pod.ended:
                if workload.succeeded and GANG in workload.pod.labels:
                    succeeded[f"{workload.pod.namespace}/{workload.pod.labels[GANG]}"] += 1
            elif placements or (
                workload.ours and not workload.leaving_since_s and set(workload.gates) <= {POOL}
            ):
                facts, pod = known.get(uid, (None, None))
                try:
                    if not pod or facts != (workload, placements):
                        pod = self._describe(workload, now_ns, budgets[workload.pod.namespace])
                except InputError as error:
                    self.invalid[uid] = str(error)
                    continue
                self._pods[uid] = (workload, placements), pod
                if uid in offered and pod.nodes is not None:
                    pod = pod._replace(nodes=pod.nodes & offered[uid])
                if not placements and _is_rolling_out(workload, generations()):
                    pod = pod._replace(may_borrow=True)
                if not placements and workload.has_other_rules:
                    pod = self._with_nodes_to_evict_on(pod, workload, worth_evicting)
                pods.append(_with_promise(pod, promises[uid]) if uid in promises else pod)

        now = datetime.fromtimestamp(now_ns / SECOND, UTC)
        return Snapshot(
            now_ns,
            cluster.policy.limits(capacity_gpus(cluster), now) if cluster.policy else {},
            list(cache.nodes.values()),
            pods,
            self._settings,
            other_load={name: Request(cpu_milli[name], memory_mib[name], gpus=0) for name in cpu_milli},
            budgets={
                f"{b.namespace}/{b.name}": b.disruptions_allowed for b in cluster.budgets.items.values()
            },
            withheld=[each for placements in cache.withheld.values() for each in placements],
            succeeded=succeeded,
            busy_gpus=self._busy_gpus(),
        )

    def _with_nodes_to_evict_on(
        self, pod: PoolPod, workload: PodInfo, worth_evicting: Callable[..., frozenset[str]]
    ) -> PoolPod:
        offer = self.offers.get(workload.uid)
        if offer is None and not workload.unschedulable:
            self.need_offers.append(workload.uid)
            return pod._replace(evicts_on=frozenset())
        return pod._replace(
            evicts_on=worth_evicting(pod.nodes, offer, workload.cpu_milli, workload.host_memory_mib)
        )

    def _generations(self) -> dict[tuple[str, str], set[str]]:
        """For each Deployment, the ReplicaSets that have GPU pods on nodes."""
        cache, found = self._cluster.cache, defaultdict[tuple[str, str], set[str]](set)
        for each in map(cache.pods.__getitem__, cache.plans):
            if each.owner_kind == "ReplicaSet" and not each.leaving_since_s:
                found[each.pod.namespace, each.family].add(each.owner)
        return found

    def _worth_evicting(
        self, nodes: frozenset[str], offer: frozenset[str] | None, cpu_milli: int, memory_mib: int
    ) -> frozenset[str]:
        """The scheduler also refuses a node for CPU or memory that victims hold, and then tells us no
        more."""
        ledger = self._cluster.cache.placer.cluster
        is_full = (ledger.free_cpu_milli < cpu_milli) | (ledger.free_host_memory_mib < memory_mib)
        return nodes & (offer or frozenset()).union(ledger.names(is_full.nonzero()[0]))

    def _describe(self, workload: PodInfo, now_ns: int, budgets: list[Budget]) -> PoolPod:
        cache, policy, uid, pod = self._cluster.cache, self._cluster.policy, workload.uid, workload.pod
        created_ns = int(workload.created_s * SECOND)
        if not (placements := cache.placements.get(uid)):
            gang = parse_gang(pod.labels, pod.annotations)
            return PoolPod(
                uid,
                policy.pool_of(pod.namespace, pod.labels.get(POOL)),
                workload.priority,
                created_ns,
                cache.demand(uid).parts,
                self._allowed_nodes(workload.constraints),
                Gang(f"{pod.namespace}/{gang[0]}", gang[1]) if gang else None,
                name=pod.name,
                preemptible=self._preemptible(workload, parse_preemptible(pod.labels)),
                evicts=_evicts(workload),
            )

        plan, progress = cache.plans.get(uid), WorkProgress()
        pool = plan.pool if plan else DEFAULT_POOL
        if pool == DEFAULT_POOL:
            pool = _pool_since(policy, pod.namespace)
        # A pod that has given itself more grace than an eviction would is a victim like any other.
        leaves_soon = workload.grace_s * SECOND <= self._settings.longest_grace_ns
        leaving_since_s = workload.leaving_since_s if leaves_soon else None
        with contextlib.suppress(InputError):
            progress = parse_progress(pod.annotations)
        return PoolPod(
            uid,
            pool,
            workload.priority,
            created_ns,
            tuple(placement.request for placement in placements),
            gang=Gang(f"{pod.namespace}/{plan.gang}", plan.gang_size) if plan and plan.gang_size else None,
            preemptible=self._preemptible(workload, plan.preemptible if plan else None),
            may_borrow=bool(plan and plan.may_borrow),
            placements=placements,
            started_ns=int((workload.bound_s or workload.created_s) * SECOND) if workload.node else now_ns,
            leaving_since_ns=int(leaving_since_s * SECOND) if leaving_since_s else None,
            budgets=tuple(
                f"{each.namespace}/{each.name}"
                for each in budgets
                if each.selector is not None and selects(each.selector, pod.labels)
            ),
            progress=progress.done,
            checkpoint_ns=None if progress.checkpoint_s is None else int(progress.checkpoint_s * SECOND),
        )

    def _preemptible(self, workload: PodInfo, stated: bool | None) -> bool | None:
        patterns = self._settings.preemptible_classes if stated is None and workload.priority_class else ()
        return True if any(fnmatchcase(workload.priority_class, each) for each in patterns) else stated

    def _allowed_nodes(self, text: str) -> frozenset[str]:
        if text not in self._nodes:
            self._nodes[text] = _allowed(text, self._hosts.values())
        return self._nodes[text]

    def _follow_hosts(self) -> None:
        """Only the nodes that have changed are judged again: each pod may have constraints of its own."""
        cache = self._cluster.cache
        changed = [host for name, host in cache.hosts.items() if self._hosts.get(name) is not host]
        self._hosts, names = dict(cache.hosts), {host.name for host in changed}
        in_use = {workload.constraints for workload in cache.pods.values()}
        self._nodes = {text: nodes for text, nodes in self._nodes.items() if text in in_use}
        for text, nodes in self._nodes.items() if changed else ():
            if (allowed := _allowed(text, changed)) != nodes & names:
                self._nodes[text], self._pods = nodes - names | allowed, {}

    def _busy_gpus(self) -> dict[str, float]:
        busy = defaultdict[str, float](float)
        for report in self._cluster.cache.reports.values():
            for part, tenant in ((gpu.part, each) for gpu in report.gpus for each in gpu.tenants):
                if tenant.pod_uid and tenant.pod_uid in self._pods:
                    busy[self._pods[tenant.pod_uid][1].pool] += tenant.busy * part
        return busy


def _is_rolling_out(workload: PodInfo, generations: Mapping[tuple[str, str], set[str]]) -> bool:
    owners = generations.get((workload.pod.namespace, workload.family), ())
    return any(owner != workload.owner for owner in owners)


def _evicts(workload: PodInfo) -> bool | None:
    """A guarantee must serve a team that has never heard of priority classes."""
    if workload.never_evicts:
        return False
    return None if workload.priority_class or PREEMPTIBLE in workload.pod.labels else True


def _allowed(text: str, hosts: Iterable[NodeInfo]) -> frozenset[str]:
    spec = json.loads(text)
    return frozenset(
        each.name for each in hosts if constraints.allows(spec, each.name, each.labels, each.taints)
    )


def _pool_since(policy: PoolPolicy, namespace: str) -> str:
    """For a pod that started in the default pool: its namespace's own, if it may no longer use that one.

    Its label plays no part, since its owner could move it to a pool that is full.
    """
    for label in (DEFAULT_POOL, None):
        with contextlib.suppress(InputError):
            return policy.pool_of(namespace, label)
    return DEFAULT_POOL


def _with_promise(pod: PoolPod, promise: Promise) -> PoolPod:
    """A promise was for the request as it stood. A pod whose owner has changed that begins again."""
    promised = tuple(placement.request for placement in promise.placements)
    return pod._replace(promise=promise) if pod.placements or promised in ((), pod.parts) else pod
