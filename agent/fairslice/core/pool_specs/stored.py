"""The policy of a cluster, in which a mistake can have got past the webhook.

Such a change is treated as if it had been refused: the Pool keeps the accepted spec that its status records.
That follows from the objects alone, so every replica has the same policy, whenever it started.
"""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fairslice.core.pool_specs.policy import PolicyError, PoolPolicy, read_policy
from fairslice.core.pool_specs.spec import API_VERSION

# In a Pool's status. It is text, as a merge patch would keep the keys that a map has lost.
ACCEPTED_SPEC = "acceptedSpec"

Json = Mapping[str, Any]


def spec_text(pool: Json) -> str:
    return json.dumps(pool.get("spec") or {}, sort_keys=True, separators=(",", ":"))


def accepted_text(pool: Json) -> str:
    return str((pool.get("status") or {}).get(ACCEPTED_SPEC, ""))


def read_stored(pools: Sequence[Json]) -> tuple[PoolPolicy, list[PolicyError]]:
    """The mistakes are those of the Pools as they are written."""
    in_force, steps_back, told = dict(enumerate(pools)), [0] * len(pools), list[PolicyError]()
    while True:
        places = list(in_force)
        policy, mistakes = read_policy(in_force.values())
        if not mistakes:
            return policy, told
        mistakes = [replace(each, place=places[each.place]) for each in mistakes]
        # An old spec can close a cycle with another Pool's new one. Then the newer gives way.
        step = min(steps_back[each.place] for each in mistakes)
        told += [each for each in mistakes if not steps_back[each.place]]
        for place in {each.place for each in mistakes if steps_back[each.place] == step}:
            steps_back[place] += 1
            if rest := _stand_ins(pools[place])[step:]:
                in_force[place] = rest[0]
            else:
                del in_force[place]


def _stand_ins(pool: Json) -> list[Json]:
    """If its ancestors have changed so that it cannot have its old place, it stands at the top."""
    with contextlib.suppress(ValueError):
        if isinstance(spec := json.loads(accepted_text(pool)), dict):
            head = {"apiVersion": API_VERSION, "kind": "Pool", "metadata": {"name": pool["metadata"]["name"]}}
            return [head | {"spec": spec}, head | {"spec": spec | {"parent": None}}]
    return []
