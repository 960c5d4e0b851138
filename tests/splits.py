"""The one judgement of how a GPU's time was divided.

Load on the machine leaves the GPU idle more often, but disturbs order and ratio little, so those are held
tightly. A test that fails under load takes the marker `alone`. It does not take a wider bound.
"""

from collections.abc import Hashable, Mapping, Sequence
from itertools import permutations
from typing import Any

Amounts = Mapping[Any, float] | Sequence[float]

WITHIN = 0.05
BUSY = 0.8


def split_faults(
    received: Amounts, shares: Amounts, *, within: float = WITHIN, busy: float | None = BUSY
) -> list[str]:
    """Every way in which `received` is not the split that `shares` ask for. See `assert_split`."""
    weights, amounts = _by_name(shares), _by_name(received)
    if len(weights) < 2:
        raise ValueError("a split needs at least two shares")
    if not isinstance(received, Mapping) and len(amounts) != len(weights):
        raise ValueError(f"{len(amounts)} amounts cannot be judged by {len(weights)} shares")
    amounts = {name: amounts.get(name, 0) for name in weights}
    total = sum(amounts.values())
    if not total > 0:
        return ["nothing ran"]

    faults = [
        f"{larger} has the larger share, but received no more than {smaller}"
        for smaller, larger in permutations(weights, 2)
        if weights[smaller] < weights[larger] and amounts[smaller] >= amounts[larger]
    ]
    for name, weight in weights.items():
        part, due = amounts[name] / total, weight / sum(weights.values())
        if abs(part - due) > within:
            faults.append(f"{name} has {part:.3f} of the total, not {due:.3f} within {within}")
    if busy is not None and total < busy:
        faults.append(f"the GPU was busy for {total:.3f} of the time, not at least {busy}")
    return faults


def assert_split(
    received: Amounts, shares: Amounts, *, within: float = WITHIN, busy: float | None = BUSY
) -> None:
    """Asserts that tenants who all want the whole GPU, and have no limit, received it as `shares` say.

    `received` is each tenant's part of the elapsed time. Both are mappings by name or sequences in one order,
    and only the ratio of the shares counts. A larger share must receive strictly more, each part of the total
    must be right to `within`, and the total must be at least `busy`. To judge amounts that are not parts of
    the time, such as steps completed, pass `busy=None`.
    """
    __tracebackhide__ = True
    if faults := split_faults(received, shares, within=within, busy=busy):
        measured = ", ".join(f"{name}: {amount:.3f}" for name, amount in _by_name(received).items())
        raise AssertionError(f"{'; '.join(faults)} (received {measured})")


def _by_name(amounts: Amounts) -> dict[Hashable, float]:
    if isinstance(amounts, Mapping):
        return dict(amounts)
    return {f"tenant {index}": amount for index, amount in enumerate(amounts)}
