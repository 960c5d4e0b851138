"""What the agent and the controller both read in a ResourceClaim."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from fairslice.core.errors import InputError
from fairslice.core.requests.pods import ClaimUse, ContainerKind
from fairslice.core.requests.request import DRIVER, parse_settings, refuse_unknown
from fairslice.core.requests.selectors import Json

_PARAMETERS = {"timeLimit": "time-limit", "latencySensitive": "latency-sensitive"}


class RequestGroup(NamedTuple):
    """Requests of one claim, and the containers that name exactly those. They make one tenant."""

    claim: str
    requests: tuple[str, ...]
    containers: tuple[str, ...]  # the first stands for them all


def group_requests(
    uses: Mapping[str, Iterable[ClaimUse]],
    kinds: Mapping[str, ContainerKind],
    requests: Mapping[str, Collection[str]],
) -> list[RequestGroup]:
    """`uses` and `kinds` are by container, in the kubelet's order. `requests` has ours, by claim."""
    groups: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for container, own in uses.items():
        named = {
            (use.claim, name)
            for use in own
            for name in requests.get(use.claim, ())
            if use.request in ("", name)
        }
        claims = sorted({claim for claim, _ in named})
        if len(claims) > 1:
            raise two_claims(container, *claims[:2])
        if claims:
            groups.setdefault((claims[0], tuple(sorted(name for _, name in named))), []).append(container)
    taken: dict[tuple[str, str], str] = {}
    for (claim, names), containers in groups.items():
        for name in names:
            if (other := taken.setdefault((claim, name), containers[0])) != containers[0]:
                raise InputError(
                    f"containers {other} and {containers[0]} share request {name} of claim {claim}, but not "
                    "their other requests, so no quota can hold both: give them the same requests, or none "
                    "in common"
                )
    return [
        RequestGroup(claim, names, tuple(sorted(containers, key=lambda name: kinds[name] != "app")))
        for (claim, names), containers in groups.items()
    ]


def two_claims(container: str, first: str, second: str) -> InputError:
    return InputError(
        f"container {container} has GPUs from the claims {first} and {second}, and can have only one "
        "quota: put the requests in one claim"
    )


def shared_claim(claim: str, pods: Iterable[str]) -> InputError:
    return InputError(
        f"claim {claim} is for the pods {' and '.join(pods)}, and a quota cannot hold across pods: give each "
        "its own claim, by a ResourceClaimTemplate"
    )


def read_settings(configs: Iterable[Json], requests: Collection[str]) -> dict[str, str]:
    """From the configuration of a claim or of its allocation, under the keys of annotations. A class's
    entries come first there, so the claim's own override them."""
    settings = {}
    for config in configs:
        opaque, meant = (
            config.get("opaque", {}),
            {name.partition("/")[0] for name in config.get("requests", ())},
        )
        if opaque.get("driver") != DRIVER or (meant and meant.isdisjoint(requests)):
            continue
        parameters = opaque.get("parameters") or {}
        refuse_unknown(parameters.keys() - {"apiVersion", "kind"}, _PARAMETERS, "parameter of the claim")
        for key in parameters.keys() & _PARAMETERS:
            value = parameters[key]
            settings[_PARAMETERS[key]] = value if isinstance(value, str) else json.dumps(value)
    parse_settings(settings, "the claim's ")
    return settings
