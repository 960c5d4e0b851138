"""The one judgement of how a GPU's time was divided.

Load on the machine leaves the GPU idle more often, but disturbs order and ratio little, so those are held
tightly. A test that fails under load takes the marker `alone`. It does not take a wider bound.
"""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import permutations
from typing import Any

Amounts = Mapping[Any, float] | Sequence[float]

# The spreads are of windows of 2 to 4 s on two cores: first with those to themselves, then with three lanes.
WITHIN = 0.05  # parts were within 0.012 of their due; under load, within 0.025
BUSY = 0.8  # 0.97 to 1.00; under load, from 0.85
LIMIT_WITHIN = 0.03  # from 0.011 below a limit to 0.001 above it; under load, to 0.05 below
SETTLE_TIMEOUT_S = 60
SETTLE_WINDOW_S = 1.0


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
    _judge(received, split_faults(received, shares, within=within, busy=busy))


def limit_faults(received: Amounts, limits: Amounts, *, within: float = LIMIT_WITHIN) -> list[str]:
    """Every way in which `received` is not what `limits` allow. See `assert_limits`."""
    allowed, amounts = _by_name(limits), _by_name(received)
    if not allowed or any(0 < limit <= within for limit in allowed.values()):
        raise ValueError(f"a tenant that never ran would pass these limits within {within}")
    faults = [
        f"{name} has {amounts.get(name, 0):.3f} of the time, not {limit:.3f} within {within}"
        for name, limit in allowed.items()
        if limit < 1 and not abs(amounts.get(name, 0) - limit) <= within
    ]
    total = sum(amounts.get(name, 0) for name in allowed)
    if 1 in allowed.values() and not total >= BUSY:
        faults.append(f"the GPU was busy for {total:.3f} of the time, not at least {BUSY}")
    return faults


def assert_limits(received: Amounts, limits: Amounts, *, within: float = LIMIT_WITHIN) -> None:
    """Asserts that tenants who all want the whole GPU each received their limit, and neither more nor less.

    A limit of 1 is none: that tenant must keep the GPU busy with what the others leave.
    """
    __tracebackhide__ = True
    _judge(received, limit_faults(received, limits, within=within))


def assert_settles(
    measure: Callable[[float], Amounts],
    faults: Callable[[Amounts], list[str]],
    window_s: float,
    *,
    settle_window_s: float = SETTLE_WINDOW_S,
    timeout_s: float = SETTLE_TIMEOUT_S,
) -> None:
    """Waits for a window with no faults, since settings take a moment to apply, and then judges the next.

    The window that ends the wait may be one lucky try of many, so it proves nothing.
    """
    __tracebackhide__ = True
    deadline_s = time.monotonic() + timeout_s
    while found := faults(received := measure(settle_window_s)):
        if time.monotonic() >= deadline_s:
            _judge(received, [f"it did not settle in {timeout_s:g} s", *found])
    received = measure(window_s)
    _judge(received, faults(received))


def assert_split_settles(measure: Callable[[float], Amounts], shares: Amounts, window_s: float = 3) -> None:
    """`measure` gives each tenant's part of the coming seconds."""
    __tracebackhide__ = True
    assert_settles(measure, lambda received: split_faults(received, shares), window_s)


def _judge(received: Amounts, faults: Sequence[str]) -> None:
    """Also prints what passes, so that `pytest -rP` shows the spread."""
    __tracebackhide__ = True
    measured = ", ".join(f"{name}: {amount:.3f}" for name, amount in _by_name(received).items())
    if faults:
        raise AssertionError(f"{'; '.join(faults)} (received {measured})")
    print(f"received {measured}")


def _by_name(amounts: Amounts) -> dict[Hashable, float]:
    if isinstance(amounts, Mapping):
        return dict(amounts)
    return {f"tenant {index}": amount for index, amount in enumerate(amounts)}
