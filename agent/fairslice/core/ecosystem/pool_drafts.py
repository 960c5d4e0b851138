"""What KAI's queues and OSMO's pools have in common. OSMO itself turns each pool into a KAI queue."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from fairslice.core.errors import InputError
from fairslice.core.pool_specs.spec import API_VERSION, HIGHEST_WEIGHT, LOWEST_WEIGHT, MAX_POOL_GPUS
from fairslice.core.pools.model import DEFAULT_POOL
from fairslice.core.requests.fields import Field, number, shown

UNLIMITED = -1


@dataclass
class PoolDraft:
    source: Field
    name: str
    guarantee: Field
    weight: Field
    maximum: Field
    defaults: tuple[float, float, float]  # of those three, in the other system
    parent: Field | None = None
    description: str | None = None
    namespaces: Sequence[str] = ()


def finish(drafts: Sequence[PoolDraft], namespaces: Sequence[str]) -> list[dict[str, Any]]:
    """Pool objects. Those with no children are opened to these namespaces, as only they took work."""
    names = {draft.name for draft in drafts}
    parents = {str(draft.parent.value) for draft in drafts if draft.parent}
    pools = []
    for draft in drafts:
        spec, is_parent = dict[str, Any](), draft.name in parents
        if draft.parent and str(draft.parent.value) in names:
            spec["parent"] = str(draft.parent.value)
        elif draft.parent:
            draft.parent.warn(f"{shown(draft.parent.value)} is left out: convert that queue with this one")
        if not is_parent and (namespaces or draft.namespaces):
            spec["namespaces"] = list(namespaces or draft.namespaces)
        elif not is_parent and draft.name != DEFAULT_POOL:
            draft.source.warn(f"no pod can use pool {draft.name} until it has namespaces: give --namespace")
        if draft.name == DEFAULT_POOL:
            draft.source.warn(
                "a pool called default also takes the pods of every namespace that no pool names"
            )
        metadata: dict[str, Any] = {"name": draft.name}
        if draft.description:
            metadata["annotations"] = {"kubernetes.io/description": draft.description}
        spec |= _figures(draft, is_parent)
        pools.append({"apiVersion": API_VERSION, "kind": "Pool", "metadata": metadata, "spec": spec})
    return pools


def _figures(draft: PoolDraft, is_parent: bool) -> dict[str, float | str]:
    written = draft.guarantee.read(_gpus), draft.weight.read(_weight), draft.maximum.read(_gpus)
    guarantee, weight, maximum = (
        default if each is None else each for each, default in zip(written, draft.defaults, strict=True)
    )
    if maximum == 0 and not draft.maximum.given:
        maximum = guarantee
        draft.maximum.warn("is unset, so the maximum becomes the guarantee: write -1 to let it borrow")
    if guarantee > maximum != UNLIMITED:
        draft.guarantee.warn(f"is lowered from {guarantee:g} to {maximum:g}, the most that it could hold")
        guarantee = maximum
    if weight < LOWEST_WEIGHT:
        draft.weight.warn(f"is 0 or unset, which a weight cannot be: it becomes {LOWEST_WEIGHT}")

    figures: dict[str, float | str] = {"guarantee": guarantee, "weight": max(weight, LOWEST_WEIGHT)}
    if guarantee == UNLIMITED and is_parent:
        del figures["guarantee"]  # it then has whatever its children need
    elif guarantee == UNLIMITED:
        figures["guarantee"] = "100%" if maximum == UNLIMITED else maximum
        draft.guarantee.warn(f"is unlimited, and becomes {figures['guarantee']}: set what the team owns")
    return figures | ({} if maximum == UNLIMITED else {"maximum": maximum})


def warn_of_the_rest(section: Field, carried: Collection[str]) -> None:
    for key, each in section.entries().items():
        if key not in carried and each.value:
            each.warn("is not carried over: a Pool has nothing like it")


def _gpus(value: object) -> float:
    if number(value) != UNLIMITED and not 0 <= number(value) <= MAX_POOL_GPUS:
        raise InputError(f"{shown(value)} is not a number of GPUs: write it like 4, or -1 for no limit")
    return _plain(number(value))


def _weight(value: object) -> float:
    if not 0 <= number(value) <= HIGHEST_WEIGHT:
        raise InputError(f"{shown(value)} is not a weight: write a number from 0 to {HIGHEST_WEIGHT}")
    return _plain(number(value))


def _plain(figure: float) -> float:
    return int(figure) if figure.is_integer() else figure
