"""Puts each GPU's tenants before `core.elastic.lending`, and stores what that decides."""

import platform
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fairslice.core.devices.gpus import Gpu
from fairslice.core.elastic import eligibility
from fairslice.core.elastic.eligibility import SwapSpeed
from fairslice.core.elastic.lending import lend
from fairslice.core.elastic.members import LendingGpu, LoanSettings, Member, Notice, Timing, available_bytes
from fairslice.core.elastic.processes import UNHEARD, TenantMemory
from fairslice.core.tenants.elasticity import RIGID, Allowance, Rehearsal
from fairslice.core.tenants.tenant import Tenant
from fairslice.core.units import SLICE_BYTES
from fairslice.gpu import host_memory
from fairslice.node.config import AgentConfig
from fairslice.node.devices.inventory import Inventory
from fairslice.node.elastic.self_test import SelfTests
from fairslice.node.tenants.table import TenantTable

# Growth waits this long for the sampler, which raises the driver's own limit for a cgroup.
CGROUP_DELAY_S = 1.5
# After a loan is refused, as large ones fail at once for this long.
REFUSAL_S = 10.0
# Time in which no step was taken is held against nobody.
LONGEST_GAP_S = 3.0

_REFUSALS = {
    "no-room": "other containers' guarantees leave too little of its GPU",
    "no-host-memory": "its node has too little memory for a copy of its GPU memory",
}


class LoanRefusal(NamedTuple):
    cause: str
    most_bytes: int
    until_s: float


@dataclass
class _Known:
    timings: dict[str, Timing] = field(default_factory=dict)  # by GPU
    memory: TenantMemory = UNHEARD
    grown_s: float = -CGROUP_DELAY_S
    refusal: LoanRefusal | None = None


class Lender:
    def __init__(
        self, table: TenantTable, inventory: Inventory, tests: SelfTests, config: AgentConfig
    ) -> None:
        self._table, self._inventory, self._tests, self._config = table, inventory, tests, config
        self._settings = LoanSettings(config.elastic.idle_seconds, config.elastic.recall_seconds)
        # The tenants that are not `RIGID`.
        self.known = {name: _Known() for name, each in table.tenants.items() if each.elasticity != RIGID}
        self._stepped_s: dict[str, float] = {}  # by GPU

    def amend(self, old: Tenant | None, tenant: Tenant) -> Tenant:
        """Every change of a tenant passes here. A new or grown guarantee is held back while it is lent
        out."""
        grows = bool(old and tenant.elasticity.resized_bytes > old.elasticity.resized_bytes)
        if grows or (self.known and (old is None or tenant.quota_bytes != old.quota_bytes)):
            tenant = tenant.with_elasticity(allowances=tuple(self._held_back(old, tenant, grows)))
        if tenant.elasticity == RIGID or not tenant.quota_bytes:
            return tenant
        known, elastic = self.known.setdefault(tenant.name, _Known()), self._config.elastic
        if grows and self._config.cgroups:
            known.grown_s = time.monotonic()
        tenant = tenant.with_elasticity(waits_s=(elastic.recall_seconds, elastic.wake_seconds))
        return self._with_terms(tenant, known) if tenant.elasticity.consents else tenant

    def problem(self, tenant: Tenant) -> str:
        """Why a tenant that has a limit cannot borrow now."""
        known, card = self.known[tenant.name], self._card_of(tenant)
        obstacle = self._gpu_problem(card) or eligibility.tenant_obstacle(tenant, known.memory.obstacle)
        return obstacle or (known.refusal.cause if known.refusal else "")

    def step(self, now_s: float) -> Iterator[tuple[Tenant, Notice]]:
        tenants = self._table.tenants
        for name, known in self.known.items():
            if known.refusal and now_s >= known.refusal.until_s:
                known.refusal = None
            self._table.update(tenants[name])  # its terms may have changed
        elastic = [tenants[name] for name in self.known]
        gpus = {
            gpu for t in elastic for gpu in t.quota_bytes if t.elasticity.consents or t.elasticity.allowances
        }
        for card in filter(None, map(self._inventory.cards.get, gpus)):
            yield from self._step_on(card, now_s)

    def stuck_bytes(self) -> Counter[str]:
        """By GPU, the loans that are not coming back."""
        stuck = Counter[str]()
        for tenant in map(self._table.tenants.__getitem__, self.known):
            for each in tenant.elasticity.allowances:
                if each.is_stuck or not self.known[tenant.name].memory.can_sleep:
                    stuck[each.gpu] += max(each.held_bytes - tenant.quota_bytes[each.gpu], 0)
        return +stuck

    def _step_on(self, card: Gpu, now_s: float) -> Iterator[tuple[Tenant, Notice]]:
        members, tenants = self._members(card.uuid, now_s), self._table.tenants
        if now_s - self._stepped_s.get(card.uuid, now_s) > LONGEST_GAP_S:
            for member in members:
                member.timing.changed_s = now_s
        self._stepped_s[card.uuid] = now_s
        borrows = any(tenants[each.name].elasticity.consents for each in members) and not self._obstacle(card)
        result = self._tests.result(card) if borrows else None
        gpu = LendingGpu(
            card.slice_count * SLICE_BYTES,
            self._withheld_bytes(card),
            0 if card.used_bytes is None else card.usable_bytes - card.used_bytes,
            self._host_room_bytes() if borrows else 0,
            result.speed if result else SwapSpeed(),
            lends=bool(result and not result.problem and not card.fault),
        )
        notices = lend(members, gpu, self._settings, now_s)
        for notice in (each for each in notices if each.kind in _REFUSALS):
            self.known[notice.name].refusal = LoanRefusal(
                _REFUSALS[notice.kind], int(notice.amount), now_s + REFUSAL_S
            )
        for member in (each for each in members if each.name in self.known):
            tenant, plain = tenants[member.name], _plain(card.uuid, member.guarantee_bytes)
            kept = [each for each in tenant.elasticity.allowances if each.gpu != card.uuid]
            allowances = sorted(
                kept + [member.allowance] * (member.allowance != plain), key=lambda each: each.gpu
            )
            self._table.update(tenant.with_elasticity(allowances=tuple(allowances)))
        yield from ((tenants[notice.name], notice) for notice in notices)

    def _withheld_bytes(self, card: Gpu) -> int:
        """Stuck loans are withheld too, but count among the allowances."""
        return max(
            self._inventory.withheld_slices[card.uuid] * SLICE_BYTES - self.stuck_bytes()[card.uuid], 0
        )

    def _members(self, gpu: str, now_s: float, but: str = "") -> list[Member]:
        members = []
        for name, tenant in self._table.tenants.items():
            if (
                gpu not in tenant.quota_bytes
                or name == but
                or (tenant.finished and not tenant.elasticity.allowances)
            ):
                continue
            own, guarantee_bytes = tenant.elasticity, tenant.quota_bytes[gpu]
            member = Member(name, guarantee_bytes, own.allowance_on(gpu) or _plain(gpu, guarantee_bytes))
            if known := self.known.get(name):
                member.ceiling_bytes, member.memory = own.ceiling_bytes, known.memory
                member.pool, member.pool_weight = tenant.pool, tenant.share.pool_weight
                member.is_growing = now_s - known.grown_s < CGROUP_DELAY_S
                member.timing = known.timings.setdefault(gpu, Timing(now_s, now_s))
            members.append(member)
        return members

    def _held_back(self, old: Tenant | None, tenant: Tenant, grows: bool) -> Iterator[Allowance]:
        for gpu, guarantee_bytes in tenant.quota_bytes.items():
            had_bytes = min(old.quota_bytes.get(gpu, 0), guarantee_bytes) if old else 0
            if allowance := tenant.elasticity.allowance_on(gpu):
                yield allowance
            elif grows:
                yield _plain(gpu, had_bytes)
            elif card := self._inventory.cards.get(gpu):
                others = self._members(gpu, time.monotonic(), but=tenant.name)
                size_bytes = max(
                    available_bytes(
                        guarantee_bytes, others, card.slice_count * SLICE_BYTES - self._withheld_bytes(card)
                    ),
                    had_bytes,
                )
                if size_bytes < guarantee_bytes:
                    yield _plain(gpu, size_bytes)

    def _with_terms(self, tenant: Tenant, known: _Known) -> Tenant:
        card, ceiling_bytes = self._card_of(tenant), min(tenant.quota_bytes.values())
        # Even on a GPU that has stopped lending, a new process must not keep a borrower from sleeping.
        is_borrower = any(
            each.phase != "awake" or each.held_bytes > ceiling_bytes for each in tenant.elasticity.allowances
        )
        rehearsal: Rehearsal = "due" if is_borrower else "none"
        if card and not self._gpu_problem(card) and not eligibility.tenant_obstacle(tenant, 0):
            result, elastic = self._tests.result(card), self._config.elastic
            rehearsal, speed = ("due", result.speed) if result else ("after-self-test", SwapSpeed())
            most_bytes = eligibility.ceiling_bytes(
                tenant, card, elastic.max_ratio, speed, elastic.recall_seconds
            )
            if known.memory.can_sleep:
                ceiling_bytes = max(
                    ceiling_bytes, min(most_bytes, known.refusal.most_bytes if known.refusal else most_bytes)
                )
        return tenant.with_elasticity(ceiling_bytes=ceiling_bytes, rehearsal=rehearsal)

    def _card_of(self, tenant: Tenant) -> Gpu | None:
        return self._inventory.cards.get(next(iter(tenant.quota_bytes)))

    def _obstacle(self, card: Gpu) -> str:
        if not self._config.elastic.lends(card):
            return "its GPU does not lend: an administrator can add it to the agent's elastic.gpus"
        if self._config.enforcement != "enforce":
            return f"its node's agent has enforcement: {self._config.enforcement}"
        return eligibility.gpu_obstacle(card, self._inventory.driver_version, platform.machine() == "aarch64")

    def _gpu_problem(self, card: Gpu | None) -> str:
        if not card or (obstacle := self._obstacle(card)):
            return obstacle if card else "its GPU is gone"
        result = self._tests.result(card)
        return result.problem if result else ""

    def _host_room_bytes(self) -> int:
        """Every awake borrower of the node may be suspended at once. Linux has counted those that are."""
        stated_bytes = self._config.elastic.host_memory
        room_bytes = (host_memory.available_bytes() or 0) if stated_bytes is None else stated_bytes
        for tenant in map(self._table.tenants.__getitem__, self.known):
            for each in tenant.elasticity.allowances:
                if each.phase == "suspended":
                    room_bytes -= each.size_bytes * (stated_bytes is not None)
                elif each.held_bytes > tenant.quota_bytes[each.gpu]:
                    room_bytes -= each.held_bytes
        return room_bytes


def _plain(gpu: str, size_bytes: int) -> Allowance:
    return Allowance(gpu, size_bytes, size_bytes)
