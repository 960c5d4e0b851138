"""Files of Pools, and what there is to say about them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from fairslice.core.errors import InputError
from fairslice.core.pool_specs import quotas
from fairslice.core.pool_specs.policy import UNLIMITED, PolicyWarning, PoolPolicy, WarningReason, read_policy
from fairslice.core.pools.model import DEFAULT_POOL
from fairslice.core.requests.fields import shown
from fairslice.core.requests.request import suggest
from fairslice.files import manifests
from fairslice.files.manifests import Diagnostic, in_order

MAX_POOLS = 5000


@dataclass(frozen=True)
class CheckResult:
    policy: PoolPolicy
    errors: list[Diagnostic]
    warnings: list[Diagnostic]


def load(path: Path) -> PoolPolicy:
    verdict = check([path])
    if verdict.errors:
        raise InputError("\n".join(map(str, verdict.errors)))
    return verdict.policy


def check(
    paths: Sequence[Path], capacity_gpus: float | None = None, now: datetime | None = None
) -> CheckResult:
    """The files together are one whole policy. Its guarantees are tried over the week from `now`."""
    found, errors, warnings = [], [], []
    for path in paths:
        try:
            found += manifests.read(path)
        except manifests.Unreadable as error:
            errors.append(error.diagnostic)
    pools = []
    for each in found:
        if not isinstance(each.value, dict):
            errors.append(each.diagnostic((), f"{shown(each.value)} is not a Pool: is it the right file?"))
        elif doubts := list(quotas.doubts(each.value)):
            warnings += [each.diagnostic(path, cause) for path, cause in doubts]
        elif _is_of_another_kind(each.value):
            hint = "; `fairslice convert` reads it" if each.value["kind"] == "Queue" else ""
            warnings.append(each.diagnostic(("kind",), f"{shown(each.value['kind'])} is skipped{hint}"))
        else:
            pools.append(each)
    if found and not pools and not errors:
        errors.append(Diagnostic(found[0].file, None, "", "holds no Pool: is it the right file?"))
    if len(pools) > MAX_POOLS:
        errors.append(pools[MAX_POOLS].diagnostic((), f"there are too many pools: keep to {MAX_POOLS}"))
        return CheckResult(PoolPolicy(), errors, warnings)

    policy, mistakes = read_policy(each.value for each in pools)
    errors += [pools[mistake.place].diagnostic(mistake.path, mistake.cause) for mistake in mistakes]
    unsound = {mistake.place: mistake.pool for mistake in mistakes}
    sound = {each.value["metadata"]["name"]: each for place, each in enumerate(pools) if place not in unsound}
    shortfalls = _shortfalls(policy, capacity_gpus, now) if now and not errors else ()
    for doubt in (*policy.doubts(), *shortfalls):
        if doubt.reason is not WarningReason.PARENT_MISSING:
            warnings.append(sound[doubt.pool].diagnostic(doubt.path, doubt.cause))
        elif (parent := policy.pools[doubt.pool].parent or "") not in unsound.values():
            # A cluster must take a child before its parent. Here nothing more is coming, so it is a slip.
            hint = suggest(parent, [name for name in sound if name != doubt.pool][:200])
            cause = f"there is no pool {parent}; {hint}" if hint.endswith("?") else doubt.cause
            errors.append(sound[doubt.pool].diagnostic(doubt.path, cause))
    if policy and not errors and policy.is_default_unlimited:
        about = sound.get(DEFAULT_POOL)
        unlimited = (
            about.diagnostic(("spec",), UNLIMITED)
            if about
            else Diagnostic(pools[0].file, None, "", UNLIMITED)
        )
        warnings.append(unlimited)
    return CheckResult(policy, in_order(errors), in_order(warnings))


def _is_of_another_kind(value: dict[str, object]) -> bool:
    """A Pool with a slip in either of these keys must not be taken for one."""
    version, kind = value.get("apiVersion"), value.get("kind")
    return bool(version and kind and kind != "Pool" and "fairslice" not in str(version))


def _shortfalls(policy: PoolPolicy, capacity_gpus: float | None, now: datetime) -> Iterator[PolicyWarning]:
    """One for each pool, and one for the cluster. With no capacity, only those that would hold for any."""
    every = [pool.usual for pool in policy.pools.values()]
    every += [figures for pool in policy.pools.values() for _, figures in pool.schedules]
    amounts = [amount for figures in every for amount in (figures.guarantee, figures.maximum) if amount]
    units = {amount.is_percent for amount in amounts if 0 < amount.size < float("inf")}
    unit, may_overflow = " GPUs", True
    if capacity_gpus is None:
        if len(units) > 1:
            return
        capacity_gpus, may_overflow = 100, True in units
        unit = "%" if may_overflow else unit
    scheduled = [pool for pool in policy.pools.values() if pool.schedules]
    start = now.astimezone(UTC).replace(minute=0)
    week = (start + timedelta(minutes=15 * quarter) for quarter in range(7 * 24 * 4))
    states, said = set(), set()
    for moment in week:
        if (state := tuple(id(pool.figures(moment)) for pool in scheduled)) in states:
            continue
        states.add(state)
        for doubt in policy.shortfalls(capacity_gpus, moment, unit):
            overflows = doubt.reason is WarningReason.OVER_CAPACITY
            subject = None if overflows else doubt.pool
            if subject not in said and (may_overflow or not overflows):
                said.add(subject)
                when = f" (on {moment:%A at %H:%M} UTC)" if scheduled else ""
                yield replace(doubt, cause=doubt.cause + when)
