"""Makes a mix as small as it can be while it still fails."""

from collections.abc import Callable, Iterator
from typing import Any

from pydantic import ValidationError

from fairslice.sim.gpu.scenario import Scenario
from hack.mixes.generate import long_enough

Document = dict[str, Any]
REQUIRED = ("name", "timeShare")


def as_document(scenario: Scenario) -> Document:
    return scenario.model_dump(mode="json", by_alias=True, exclude_defaults=True)


def shrink(scenario: Scenario, fails: Callable[[Scenario], bool]) -> Scenario:
    """The result fails, and would not with any one tenant or setting fewer."""
    place, tried = 0, 0
    # It goes on from where the last cut was made, since the cuts before that will mostly fail again.
    while tried < len(cuts := list(_valid(_simpler(as_document(scenario))))):
        if fails(smaller := cuts[place % len(cuts)]):
            scenario, tried = smaller, 0
        else:
            place, tried = (place + 1) % len(cuts), tried + 1
    return scenario


def _valid(documents: Iterator[Document]) -> Iterator[Scenario]:
    for document in documents:
        try:
            yield long_enough(Scenario.model_validate(document))
        except ValidationError:
            continue


def _simpler(document: Document) -> Iterator[Document]:
    """The greatest cuts come first, as they make every later run cheaper."""
    tenants = document["tenants"]
    for size in sorted({max(1, len(tenants) // parts) for parts in (2, 4, len(tenants))}, reverse=True):
        for start in range(0, len(tenants), size):
            yield document | {"tenants": tenants[:start] + tenants[start + size :]}
    if "pools" in document:
        yield _without(document, "pools") | {"tenants": [_without(tenant, "pool") for tenant in tenants]}
    if len({tuple(tenant.get("gpus", [0])) for tenant in tenants}) == 1 and "gpus" in tenants[0]:
        yield document | {"tenants": [_without(tenant, "gpus") for tenant in tenants]}
    for place, tenant in enumerate(tenants):
        for key in (key for key in tenant if key not in REQUIRED):
            yield document | {"tenants": [*tenants[:place], _without(tenant, key), *tenants[place + 1 :]]}


def _without(document: Document, key: str) -> Document:
    return {each: value for each, value in document.items() if each != key}
