"""Adds up a period's bills."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from fairslice.core.accounting.bills import Item, Payer
from fairslice.core.chargeback.model import (
    ANY_MODEL,
    Grouping,
    Observations,
    Prices,
    Saving,
    UsageLine,
    UsageReport,
)
from fairslice.core.explain.advice import HEADROOM, WORTHWHILE, share_for
from fairslice.core.units import GIB, SLICE_BYTES, slices_for

MOST_SAVINGS = 10
LEAST_SLICES = 3  # a CUDA context alone may take more than two

NAMES: dict[Grouping, tuple[str, ...]] = {
    "pool": ("pool", "model"),
    "namespace": ("namespace", "model"),
    "workload": ("namespace", "workload", "model"),
}

_Bills = Mapping[Payer, Mapping[Item, float]]


def usage_report(seen: Observations, by: Grouping, prices: Prices | None) -> UsageReport:
    groups: dict[tuple[str, ...], dict[Payer, Mapping[Item, float]]] = defaultdict(dict)
    for payer, hours in sorted(seen.gpu_hours.items()):
        if any(hours.values()):
            groups[tuple(getattr(payer, name) for name in NAMES[by])][payer] = hours
    lines = [_line(dict(zip(NAMES[by], key, strict=True)), bills, prices) for key, bills in groups.items()]
    lines.sort(key=lambda line: (-(line.cost or 0), -line.reserved_gpu_hours))
    savings = sorted(_savings(seen, prices), key=lambda each: (-(each.cost or 0), -each.gpu_hours))
    return UsageReport(
        start=seen.start,
        end=seen.end,
        by=by,
        lines=tuple(lines),
        total=_line({}, seen.gpu_hours, prices),
        savings=tuple(savings[:MOST_SAVINGS]),
        timeline=tuple(seen.timeline),
        notes=tuple(_notes(seen, lines, prices)),
    )


def _line(names: Mapping[str, str], bills: _Bills, prices: Prices | None) -> UsageLine:
    """Waste is counted for each workload, so one that borrows idle time hides no other's."""
    reserved = {payer: hours.get("reserved", 0) for payer, hours in bills.items()}
    wasted = {payer: max(reserved[payer] - hours.get("used", 0), 0) for payer, hours in bills.items()}
    return UsageLine(
        **names,
        reserved_gpu_hours=sum(reserved.values()),
        used_gpu_hours=sum(hours.get("used", 0) for hours in bills.values()),
        borrowed_gpu_hours=sum(hours.get("borrowed", 0) for hours in bills.values()),
        wasted_gpu_hours=sum(wasted.values()),
        cost=_cost(reserved, prices),
        wasted_cost=_cost(wasted, prices),
        borrowed_memory_gib_hours=sum(hours.get("borrowed_memory_byte", 0) for hours in bills.values()) / GIB,
        suspended_hours=sum(hours.get("suspended", 0) for hours in bills.values()),
        wake_hours=sum(hours.get("wake", 0) for hours in bills.values()),
    )


def _cost(gpu_hours: Mapping[Payer, float], prices: Prices | None) -> float | None:
    by_model = defaultdict[str, float](float)
    for payer, hours in gpu_hours.items():
        by_model[payer.model] += hours
    known = [
        hours * price
        for model, hours in by_model.items()
        if prices and (price := prices.of(model)) is not None
    ]
    return sum(known) if known else None


def _savings(seen: Observations, prices: Prices | None) -> Iterator[Saving]:
    reserved: dict[tuple[str, str], dict[Payer, float]] = defaultdict(dict)
    for payer, hours in seen.gpu_hours.items():
        reserved[payer.namespace, payer.workload][payer] = hours.get("reserved", 0)
    all_bytes = Counter[tuple[str, str]]()
    for key, use in seen.containers.items():
        all_bytes[key[:2]] += int(use.limit_bytes)

    for key, use in sorted(seen.containers.items()):
        if use.may_need_more or not use.limit_bytes:
            continue
        slices = max(slices_for(math.ceil(use.peak_bytes * HEADROOM)), LEAST_SLICES)
        memory_bytes = min(slices * SLICE_BYTES, int(use.limit_bytes))
        share = use.time_share if use.demand is None else min(share_for(use.demand), use.time_share)
        # A container pays for the larger of its two parts, so its bill falls by at least the smaller fall.
        left = max(memory_bytes / use.limit_bytes, share / use.time_share if use.time_share else 0)
        part = (1 - left) * use.limit_bytes / all_bytes[key[:2]]
        saved = {payer: hours * part for payer, hours in reserved[key[:2]].items()}
        if left <= WORTHWHILE and any(saved.values()):
            yield Saving(
                **key._asdict(),
                memory_bytes=int(use.limit_bytes),
                peak_bytes=int(use.peak_bytes),
                suggested_memory_bytes=memory_bytes,
                time_share=round(use.time_share, 3),
                demand=None if use.demand is None else round(min(use.demand, 1), 3),
                suggested_time_share=round(share, 3),
                gpu_hours=sum(saved.values()),
                cost=_cost(saved, prices),
            )


def _notes(seen: Observations, lines: list[UsageLine], prices: Prices | None) -> Iterator[str]:
    yield from (f"The figures may be incomplete. Prometheus warns: {each}" for each in seen.warnings)
    if not lines:
        yield "Prometheus has no bills for this period. Check that it scrapes fairslice and keeps the data."
    elif seen.timeline and seen.timeline[0].at - seen.start > (seen.end - seen.start) / 20:
        yield f"Prometheus has no bills from before {seen.timeline[0].at:%Y-%m-%d %H:%M} UTC."
    if prices and (
        unpriced := sorted({line.model or "an unknown model" for line in lines if line.cost is None})
    ):
        yield f"The costs leave out {', '.join(unpriced)}: add a price for each, or one named {ANY_MODEL}."
