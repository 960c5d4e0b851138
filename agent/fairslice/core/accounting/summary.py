"""What follows from the meter's readings over time: bills, fairness, and time that has no owner."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from fairslice.core.accounting.attribution import Attribution
from fairslice.core.accounting.bills import Bills, Entry, LoanItem, Payer
from fairslice.core.accounting.fairness import Fairness
from fairslice.core.accounting.meter import Meter, UsageAccount
from fairslice.core.devices.gpus import Gpu, is_instance
from fairslice.core.tenants.tenant import Tenant
from fairslice.core.tenants.usage import Usage
from fairslice.core.units import SECOND

_NOTHING = Usage()


@dataclass(frozen=True)
class UnbilledUsage:
    """What one agent leaves for the next to bill. This is stored on disk."""

    entries: tuple[Entry, ...] = ()
    reserved_until_s: float = 0


class Accounting:
    """Its times are Unix times, as a tenant's admission is."""

    def __init__(
        self, meter: Meter, tenants: Collection[Tenant], arrears: UnbilledUsage, scrape_interval_s: float
    ) -> None:
        self.bills = Bills(scrape_interval_s)
        self.bills.add(arrears.entries)
        self.fairness = Fairness()
        self.attributions: dict[str, Attribution] = defaultdict(Attribution)  # by GPU
        self._meter = meter
        self._models: dict[str, str] = {}  # by GPU. A card that is lost is still paid for.
        self._updated_s = arrears.reserved_until_s
        self._over_since_s: dict[str, float] = {}
        known = list(filter(_has_payer, tenants))
        self._reserved_until_s = dict.fromkeys((tenant.name for tenant in known), arrears.reserved_until_s)
        self._booked = self._read(known)

    def arrears(self) -> UnbilledUsage:
        return UnbilledUsage(tuple(self.bills.owed()), self._updated_s if self._reserved_until_s else 0)

    def note_over(self, names: Collection[str], now_s: float) -> None:
        """These tenants' pods have ended. They are kept a little longer, but not at their own cost."""
        self._over_since_s = {name: self._over_since_s.get(name, now_s) for name in names}

    def update(self, tenants: Collection[Tenant], cards: Collection[Gpu], now_s: float) -> None:
        """Call it when the meter is fresh, and before a tenant is dropped."""
        # As for the pools, a MIG instance is a part of a GPU.
        sizes_gpus = {card.uuid: card.instance.part for card in cards if card.instance}
        self._models |= {card.uuid: card.model for card in cards}
        self.bills.add(self._reservations(tenants, sizes_gpus, now_s))
        known = list(filter(_has_payer, tenants))
        self._reserved_until_s = {t.name: self._over_since_s.get(t.name, now_s) for t in known}

        before, self._booked = self._booked, self._read(known)
        received_ns, entitled_ns = Counter[UsageAccount](), Counter[UsageAccount]()
        charged_ns, running_ns = Counter[str](), Counter[str]()
        for tenant in known:
            for gpu in tenant.quota_bytes:
                usage, last = self._booked[tenant.name, gpu], before.get((tenant.name, gpu), _NOTHING)
                account = UsageAccount.of(tenant, gpu)
                received_ns[account] += usage.gpu_ns - last.gpu_ns
                entitled_ns[account] += usage.entitled_ns - last.entitled_ns
                if used_ns := usage.gpu_ns - last.gpu_ns:
                    charged_ns[gpu] += used_ns
                    self.bills.add(
                        [
                            Entry(
                                self._payer(tenant, gpu),
                                "used",
                                _size_gpus(gpu, sizes_gpus) * used_ns / SECOND,
                            )
                        ]
                    )
                running_ns[gpu] = max(running_ns[gpu], usage.running_ns)

        fresh_ns = {account: (ns, entitled_ns[account]) for account, ns in received_ns.items()}
        self.fairness.update(fresh_ns, max(0, now_s - self._updated_s))
        for card in cards:
            # While NVML is silent there is nothing to set the charges against.
            charge_ns = 0 if card.sensors.busy_ratio is None else charged_ns[card.uuid]
            self.attributions[card.uuid].update(card.busy_ns, charge_ns, running_ns[card.uuid], now_s)
        self._updated_s = now_s

    def add(self, tenant: Tenant, gpu: str, item: LoanItem, seconds: float) -> None:
        if _has_payer(tenant):
            self.bills.add([Entry(self._payer(tenant, gpu), item, seconds)])

    def _payer(self, tenant: Tenant, gpu: str) -> Payer:
        assert tenant.owner
        return Payer(tenant.owner.namespace, tenant.pool, self._models.get(gpu, ""), tenant.billed_workload)

    def _read(self, tenants: Collection[Tenant]) -> dict[tuple[str, str], Usage]:
        return {(t.name, gpu): self._meter.latest(t, gpu) for t in tenants for gpu in t.quota_bytes}

    def _reservations(
        self, tenants: Collection[Tenant], sizes_gpus: Mapping[str, float], now_s: float
    ) -> Iterator[Entry]:
        """A slice is paid for once: by the last to be given it, as an init container's are given again."""
        later, given_again_s = set[str](), dict[str, float]()
        for tenant in sorted(tenants, key=lambda each: -each.serial):
            if tenant.owner and _has_payer(tenant):
                start_s = max(tenant.admitted_s, self._reserved_until_s.get(tenant.name, 0))
                end_s = self._over_since_s.get(tenant.name, now_s)
                ends_s = [min(end_s, given_again_s[each]) for each in later & tenant.slice_set]
                kept_s = (len(tenant.slices) - len(ends_s)) * max(0, end_s - start_s)
                held_s = (kept_s + sum(max(0, each_s - start_s) for each_s in ends_s)) / len(tenant.slices)
                for gpu in tenant.quota_bytes:
                    gpus = max(tenant.booked_part(gpu), tenant.share.guarantee) * _size_gpus(gpu, sizes_gpus)
                    yield Entry(self._payer(tenant, gpu), "reserved", gpus * held_s)
            later |= tenant.slice_set
            given_again_s |= dict.fromkeys(tenant.slice_set, tenant.admitted_s)


def _size_gpus(gpu: str, sizes_gpus: Mapping[str, float]) -> float:
    """A pod can outlast its MIG instance, which a reboot destroys."""
    return sizes_gpus.get(gpu, 0 if is_instance(gpu) else 1)


def _has_payer(tenant: Tenant) -> bool:
    """A pod's pool is known only once the pod is. Until then nothing is booked, and nothing is lost."""
    return bool(tenant.owner and (tenant.owner.pod_uid or not tenant.owner.pod) and tenant.quota_bytes)
