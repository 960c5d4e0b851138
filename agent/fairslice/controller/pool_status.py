"""Each Pool's status: its figures for `kubectl get pools`, and what is wrong with it."""

import functools
import random
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime

from fairslice.controller.cluster_cache import ClusterCache
from fairslice.core.pool_specs.stored import ACCEPTED_SPEC, accepted_text, spec_text
from fairslice.core.pools.model import PoolStatus
from fairslice.core.scheduling.openings import view_of
from fairslice.kube import events
from fairslice.kube.api import GROUP_VERSION, POOLS, Api, Object
from fairslice.kube.writer import Wanted

# The types of condition. Only a Pool that follows Keystone has the last.
_ACCEPTED, _CLEAR, _FITS = _KINDS = "Accepted", "Clear", "GuaranteeFits"
_SYNCED = "Synced"
_KEPT, _LEFT_OUT = "its last accepted spec holds", "it is left out, having no accepted spec"


def status_writes(api: Api, cluster: ClusterCache, statuses: dict[str, PoolStatus]) -> Wanted:
    problems = _problems(cluster)
    # In no fixed order: each pass begins this list anew, and its end might never be reached.
    pools = random.sample(list(cluster.pools.items.values()), len(cluster.pools.items))
    # But a new spec goes first: until it is recorded, a mistake would bring back an older one.
    for pool in sorted(pools, key=lambda pool: accepted_text(pool) == spec_text(pool)):
        name, old = pool["metadata"]["name"], pool.get("status", {})
        before = {each["type"]: each for each in old.get("conditions", [])}
        conditions = [_condition(kind, problems[name, kind], before.get(kind, {})) for kind in _KINDS]
        if cluster.awaits_keystone:
            conditions += [before[_SYNCED]] if _SYNCED in before else []
        elif name in cluster.sync_problems:
            conditions.append(_condition(_SYNCED, cluster.sync_problems[name], before.get(_SYNCED, {})))
        status = {**_figures(statuses.get(name)), "conditions": conditions}
        if not problems[name, _ACCEPTED]:
            status[ACCEPTED_SPEC] = spec_text(pool)
        if any(old.get(key) != value for key, value in status.items()):
            yield name, None, functools.partial(_write, api, pool, status, before)


def _problems(cluster: ClusterCache) -> defaultdict[tuple[str, str], list[tuple[str, str]]]:
    """Reasons and messages, by pool and type of condition."""
    found = defaultdict[tuple[str, str], list[tuple[str, str]]](list)
    for mistake in cluster.mistakes:
        if not found[mistake.pool, _ACCEPTED]:
            outcome = _KEPT if mistake.pool in cluster.policy.pools else _LEFT_OUT
            found[mistake.pool, _ACCEPTED].append(("Invalid", outcome))
        found[mistake.pool, _ACCEPTED].append(("Invalid", str(mistake)))
    cards = cluster.cache.gpus_by_model
    shortfalls = cluster.policy.shortfalls(sum(cards.values()), datetime.now(UTC), cards=cards)
    for kind, doubts in (_CLEAR, cluster.policy.doubts()), (_FITS, shortfalls):
        for doubt in doubts:
            found[doubt.pool, kind].append((doubt.reason.value, str(doubt)))
    return found


def _figures(pool_status: PoolStatus | None) -> Object:
    if not pool_status:
        return {}
    figures = view_of(pool_status, {}).model_dump(
        mode="json", by_alias=True, exclude={"can_start"}, exclude_none=True
    )
    # None makes a merge patch remove a key.
    return {
        "maximum": None,
        **figures,
        "models": figures["models"] or None,
        "measured": round(pool_status.measured_gpus, 2),
    }


async def _write(api: Api, pool: Object, status: Object, before: dict[str, Object]) -> None:
    name, uid = pool["metadata"]["name"], pool["metadata"]["uid"]
    await api.patch(f"{POOLS}/{name}/status", {"status": status})
    for each in status["conditions"]:
        if each["status"] == "False" and before.get(each["type"], {}).get("reason") != each["reason"]:
            about = {"apiVersion": GROUP_VERSION, "kind": "Pool", "name": name, "uid": uid}
            await events.write_event(api, about, each["reason"], each["message"])


def _condition(kind: str, problems: Sequence[tuple[str, str]], before: Object) -> Object:
    status = str(not problems)
    return {
        "type": kind,
        "status": status,
        "reason": problems[0][0] if problems else kind,
        "message": "; ".join(message for _, message in problems)[:1000],
        "lastTransitionTime": before["lastTransitionTime"]
        if before.get("status") == status
        else events.timestamp(),
    }
