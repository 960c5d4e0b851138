"""Hours of the agent's own accounting, in virtual time, and what Prometheus's rules make of them."""

from collections import defaultdict
from dataclasses import replace

import pytest

from fairslice.core.accounting.bills import (
    KEEP_S,
    MAX_BILLS,
    MAX_LOANS,
    Bills,
    Entry,
    Loans,
    Payer,
    largest_loans,
)
from fairslice.core.accounting.meter import Meter
from fairslice.core.accounting.summary import Accounting, UnbilledUsage
from fairslice.core.allocation.slices import slice_ids
from fairslice.core.devices.gpus import Gpu, Instance
from fairslice.core.pools.model import PoolLimits
from fairslice.core.shares import Share
from fairslice.core.tenants.tenant import Owner
from fairslice.core.tenants.usage import Usage
from fairslice.core.units import SECOND
from fairslice.node.reporting.metric_tables import BILLS
from fairslice.node.state.records import UsageRecord
from tests.core.pools.rig import Cluster, nodes
from tests.tenants import tenant_of_slices

SCRAPE_S, SLICES = 15, slice_ids("GPU-0", 64)


class Rig:
    def __init__(self):
        self.now_s, self.serial, self.tenants, self.meter = 0, 0, [], Meter()
        self.cards = []
        self.series = defaultdict(dict)  # values by the number of the scrape
        self.accounting = Accounting(self.meter, [], UnbilledUsage(), scrape_interval_s=60)

    def admit(self, namespace, slices, time_share=None, **fields):
        self.serial += 1
        part, owner = len(slices) / 64, Owner(namespace, f"pod-{self.serial}", "main", f"uid-{self.serial}")
        share = Share.of_time(time_share or part)
        tenant = tenant_of_slices(
            owner.pod, self.serial, self.now_s, tuple(slices), part, share, owner=owner, pool="p"
        )
        self.tenants.append(replace(tenant, **fields))

    def release_all(self):
        self.update()
        self.tenants = []

    def restart(self):
        self.accounting = Accounting(self.meter, self.tenants, self.accounting.arrears(), 60)

    def update(self):
        self.accounting.update(self.tenants, self.cards, self.now_s)

    def run(self, seconds, busy=0.0, scraped=True):
        for _ in range(seconds):
            for tenant in self.tenants if busy else ():
                self.meter.record(tenant, "GPU-0", Usage(gpu_ns=round(busy * SECOND)))
            self.now_s += 1
            if scraped and self.now_s % SCRAPE_S == 0:
                self._scrape()

    def _scrape(self):
        self.update()
        for family in BILLS.collect(self.accounting.bills.show(self.now_s)):
            for sample in family.samples:
                labels = ",".join(f'{key}="{value}"' for key, value in sample.labels.items())
                self.series[f"{sample.name}{{{labels}}}"][self.now_s // SCRAPE_S] = sample.value

    def scraped(self):
        scrapes = range(self.now_s // SCRAPE_S + 1)
        return {name: " ".join(str(seen.get(n, "_")) for n in scrapes) for name, seen in self.series.items()}

    def owed(self):
        self.update()
        return {(*payer[:2], item): seconds for payer, item, seconds in self.accounting.bills.owed()}


def hours(item, namespace):
    return f'namespace_pool:fairslice_{item}_gpu_hours:increase1h{{namespace="{namespace}",pool="p"}}'


def about(expression, value):
    return f"abs({expression} / {value} - 1) < 0.005"


def four_quarters():
    rig = Rig()
    for start in range(0, 64, 16):
        rig.admit("vision", SLICES[start : start + 16])
    return rig


def test_four_quarter_card_pods_for_an_hour_make_one_gpu_hour(check_rules):
    rig = four_quarters()
    rig.run(3600, busy=0.1)
    rig.release_all()
    rig.run(3700)
    reserved, used = hours("reserved", "vision"), hours("used", "vision")
    claims = [(60, about(reserved, 1)), (60, about(used, 0.4)), (121, f"{reserved} == 0")]
    check_rules(rig.scraped(), claims, "15s")


def test_five_second_jobs_count_though_no_scrape_meets_one(check_rules):
    rig = Rig()
    for namespace in ["once"] + ["often"] * 100:
        rig.run(5)
        rig.admit(namespace, SLICES[:32])
        rig.run(5, busy=0.2)
        rig.release_all()
        rig.run(5)
    rig.run(3600 - rig.now_s)
    seconds = {
        ("reserved", "once"): 2.5,
        ("used", "once"): 1,
        ("reserved", "often"): 250,
        ("used", "often"): 100,
    }
    check_rules(rig.scraped(), [(60, about(hours(*key), s / 3600)) for key, s in seconds.items()], "15s")


def test_restarts_of_the_agent_and_gaps_in_scraping_neither_lose_nor_double_anything(check_rules):
    rig = four_quarters()
    rig.run(600, busy=0.1, scraped=False)
    for seconds in 60, 900, 30:  # two end before their bills have shown anything
        rig.run(seconds, busy=0.1)
        rig.restart()
    rig.run(900, busy=0.1, scraped=False)
    rig.run(3600 - rig.now_s, busy=0.1)
    rig.release_all()
    rig.run(600)
    total = "increase(fairslice_pool_{}_gpu_seconds_total[1d]) / 3600".format
    check_rules(rig.scraped(), [(70, about(total("reserved"), 1)), (70, about(total("used"), 0.4))], "15s")


def test_a_mig_instance_is_billed_as_its_part_of_a_gpu():
    rig = Rig()
    rig.cards = [Gpu("GPU-0", 0, 0, "", 0, instance=Instance("GPU-parent", 1, 0, 3 / 7))]
    rig.admit("vision", SLICES[:32])
    rig.run(70, busy=0.1, scraped=False)
    assert rig.owed() == pytest.approx({("vision", "p", "reserved"): 15, ("vision", "p", "used"): 3})


def test_a_mig_instance_that_is_gone_is_not_billed_as_a_whole_gpu():
    rig = Rig()
    rig.admit("vision", slice_ids("MIG-gone", 32))
    rig.run(70, scraped=False)
    assert rig.owed() == {}


def test_a_container_pays_for_the_larger_of_its_parts_on_each_of_its_gpus():
    rig = Rig()
    rig.admit("time", SLICES[:8], time_share=0.5)
    rig.admit("memory", SLICES[32:], time_share=0.1)
    rig.admit("two", [*slice_ids("GPU-1", 16), *slice_ids("GPU-2", 16)], 0.1, memory_part=0.25)
    rig.run(10, scraped=False)
    assert rig.owed() == {(namespace, "p", "reserved"): 5 for namespace in ("time", "memory", "two")}


def test_slices_that_pass_from_an_init_container_to_the_next_are_paid_for_once():
    rig = Rig()
    rig.admit("vision", SLICES[:32])
    rig.admit("vision", SLICES[:16])
    rig.run(10, scraped=False)
    assert rig.owed() == {("vision", "p", "reserved"): 5}


def test_a_pod_pays_from_its_admission_however_late_it_is_known_and_not_after_its_end():
    rig = Rig()
    rig.admit("vision", SLICES[:32], owner=Owner("vision", "late", "main"), pool="default")
    rig.run(6, busy=0.5, scraped=False)
    assert rig.owed() == {}
    rig.tenants = [replace(rig.tenants[0], owner=Owner("vision", "late", "main", "uid"), pool="p")]
    rig.run(4, scraped=False)
    for _ in range(2):
        rig.accounting.note_over([rig.tenants[0].name], rig.now_s)
        rig.run(3, scraped=False)
        assert rig.owed() == {("vision", "p", "reserved"): 5, ("vision", "p", "used"): pytest.approx(3)}


def test_a_bill_that_has_long_stood_still_goes_and_comes_back_at_zero():
    bills, payer = Bills(scrape_interval_s=10), Payer("vision", "p")
    for start_s in 0, 2 * KEEP_S:
        bills.add([Entry(payer, "used", 7)])
        assert [bills.show(start_s + s)[payer]["used"] for s in (0, 19, 20, KEEP_S)] == [0, 0, 7, 7]
        assert bills.show(start_s + KEEP_S + 21) == {}


def test_what_a_pool_borrows_is_split_among_its_pods_by_size_and_a_parent_counts_only_its_own():
    pools = {
        "org": PoolLimits(guarantee_gpus=3),
        "a": PoolLimits("org", guarantee_gpus=1),
        "b": PoolLimits("org", guarantee_gpus=2),
    }
    cluster = Cluster(pools, nodes(1, 8))
    [large], halves = cluster.run("a", "n0/0"), cluster.run("a", "n0/1", "n0/2", slices=50)
    cluster.run("b", "n0/3")
    [own] = cluster.run("org", "n0/4")
    assert {pod.key: gpus for pod, gpus in cluster.decide().borrowed_gpus} == {
        large: 0.5,
        halves[0]: 0.25,
        halves[1]: 0.25,
        own: 1,
    }


def test_a_loan_is_billed_for_as_long_as_it_lasts():
    loans, payer = Loans(scrape_interval_s=10), Payer("vision", "p")
    loans.change([(payer, 0.5), (payer, 0.25)], 100)
    loans.change([], 104)
    loans.change([], 200)
    assert loans.owed() == [Entry(payer, "borrowed", 3)]


def test_a_bill_names_its_model_and_workload_and_keeps_them_on_the_disk():
    rig = Rig()
    rig.cards = [Gpu("GPU-0", 0, 0, "Tesla T4", 0), Gpu("GPU-1", 1, 1, "NVIDIA H100", 0)]
    rig.admit("vision", [*SLICES[:32], *slice_ids("GPU-1", 32)], 0.5, memory_part=0.5, workload="Job/j")
    rig.run(10, scraped=False)
    rig.update()
    text = UsageRecord(version=1, totals=[], arrears=rig.accounting.arrears()).model_dump_json()
    assert UsageRecord.model_validate_json(text).arrears.entries == tuple(
        Entry(Payer("vision", "p", model, "Job/j"), "reserved", 5) for model in ("Tesla T4", "NVIDIA H100")
    )


def test_a_storm_of_workloads_shares_one_bill_and_loses_nothing():
    bills, payers = Bills(60), [Payer("n", "p", "T4", f"Job/{number}") for number in range(3 * MAX_LOANS)]
    bills.add(Entry(payer, "used", 1) for payer in payers)
    assert (len(bills.owed()), sum(each.gpu_seconds for each in bills.owed())) == (MAX_BILLS + 1, len(payers))
    loans = largest_loans({payer: number for number, payer in enumerate(payers)})
    assert (len(loans), sum(gpus for _, gpus in loans)) == (MAX_LOANS, sum(range(len(payers))))
