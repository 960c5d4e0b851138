"""Which nodes a pod's selectors and tolerations allow, as Kubernetes defines them.

The scheduler has the last word. This keeps the pools from making room where a pod could not go.
"""

from collections.abc import Iterable, Mapping

from fairslice.core.requests.selectors import Json, all_hold

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"  # the key of an affinity's rules


def allows(spec: Json, name: str, labels: Mapping[str, str], taints: Iterable[Json]) -> bool:
    """`spec` has a pod's `nodeSelector` and `tolerations`, and the `terms` of its required node affinity."""

    def holds(term: Json) -> bool:
        by_label, by_field = term.get("matchExpressions", ()), term.get("matchFields", ())
        stated = bool(by_label or by_field)
        return stated and all_hold(by_label, labels) and all_hold(by_field, {"metadata.name": name})

    return (
        spec["nodeSelector"].items() <= labels.items()
        and (not spec["terms"] or any(map(holds, spec["terms"])))
        and all(
            any(_tolerates(toleration, taint) for toleration in spec["tolerations"])
            for taint in taints
            if taint["effect"] != "PreferNoSchedule"
        )
    )


def _tolerates(toleration: Json, taint: Json) -> bool:
    return (
        toleration.get("effect", taint["effect"]) == taint["effect"]
        and toleration.get("key", taint["key"]) == taint["key"]
        and (toleration.get("operator") == "Exists" or toleration.get("value") == taint.get("value"))
    )
