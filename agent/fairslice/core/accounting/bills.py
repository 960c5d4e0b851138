"""GPU-seconds by payer, as counters of which Prometheus loses nothing.

Prometheus takes a counter's first sample for its starting point, so the use of a Job that ends between two
scrapes would never be counted. A bill therefore shows 0 until every scraper must have seen it, and then
catches up. After a restart it does so again, with only what was never shown: a stored total that came back
a little lower would be counted twice, whole.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

GpuItem = Literal["reserved", "used", "borrowed"]
LoanItem = Literal["borrowed_memory_byte", "suspended", "wake"]  # of memory loans; these too are seconds
Item = Literal[GpuItem, LoanItem]

USUAL_SCRAPE_INTERVAL_S, LONGEST_SCRAPE_INTERVAL_S = 60, 300  # Prometheus's default, and when it forgets
# Prometheus stretches a series that ends by half a scrape interval. Over this long, that is at most 0.2%.
KEEP_S = 6 * 3600
# So that a storm of Jobs cannot grow a scrape without bound, later workloads share one bill.
MAX_BILLS, MAX_LOANS, OTHER_WORKLOADS = 500, 2000, "other"  # for an agent, and for the controller


class Payer(NamedTuple):
    namespace: str
    pool: str
    # These two are empty for use that the first release stored.
    model: str = ""
    workload: str = ""


class Entry(NamedTuple):
    payer: Payer
    item: Item
    gpu_seconds: float


@dataclass
class _Bill:
    shown: dict[Item, float] = field(default_factory=lambda: defaultdict(float))
    owed: dict[Item, float] = field(default_factory=lambda: defaultdict(float))
    first_shown_s: float | None = None
    last_grown_s: float = 0


class Bills:
    def __init__(self, scrape_interval_s: float, most_bills: int = MAX_BILLS) -> None:
        self._most_bills = most_bills
        self._hold_s = 2 * scrape_interval_s  # one scrape may fail
        self._bills: dict[Payer, _Bill] = defaultdict(_Bill)

    def add(self, entries: Iterable[Entry]) -> None:
        for payer, item, gpu_seconds in entries:
            if gpu_seconds > 0:
                if payer not in self._bills and len(self._bills) >= self._most_bills:
                    payer = payer._replace(workload=OTHER_WORKLOADS)
                self._bills[payer].owed[item] += gpu_seconds

    def owed(self) -> list[Entry]:
        """What no scrape has been shown."""
        return [Entry(payer, *each) for payer, bill in self._bills.items() for each in bill.owed.items()]

    def show(self, now_s: float) -> dict[Payer, dict[Item, float]]:
        """The counters, for a scrape."""
        for payer, bill in list(self._bills.items()):
            if bill.first_shown_s is None:
                bill.first_shown_s = now_s
            if bill.owed and now_s - bill.first_shown_s >= self._hold_s:
                for item, gpu_seconds in bill.owed.items():
                    bill.shown[item] += gpu_seconds
                bill.owed.clear()
                bill.last_grown_s = now_s
            if not bill.owed and now_s - bill.last_grown_s > KEEP_S:
                del self._bills[payer]
        return {payer: bill.shown for payer, bill in self._bills.items()}


def largest_loans(gpus: Mapping[tuple[str, str, str, str], float]) -> list[tuple[Payer, float]]:
    """`gpus` is by the fields of a `Payer`. Of too many, the smallest are counted together."""
    least_gpus = sorted(gpus.values())[-MAX_LOANS] if len(gpus) > MAX_LOANS else 0
    kept = defaultdict[tuple[str, str, str, str], float](float)
    for key, amount in gpus.items():
        kept[key if amount > least_gpus else (key[0], key[1], key[2], OTHER_WORKLOADS)] += amount
    return [(Payer(*key), amount) for key, amount in kept.items()]


class Loans(Bills):
    """Bills that grow for as long as GPUs are borrowed."""

    _borrowed: Sequence[tuple[Payer, float]] = ()
    _since_s = 0.0

    def change(self, borrowed_gpus: Sequence[tuple[Payer, float]], now_s: float) -> None:
        self.add(Entry(payer, "borrowed", gpus * (now_s - self._since_s)) for payer, gpus in self._borrowed)
        self._borrowed, self._since_s = borrowed_gpus, now_s

    def show(self, now_s: float) -> dict[Payer, dict[Item, float]]:
        self.change(self._borrowed, now_s)
        return super().show(now_s)
