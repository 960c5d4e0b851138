"""The pools in a configuration of NVIDIA OSMO."""

import re
from collections.abc import Iterator

from fairslice.core.ecosystem.pool_drafts import UNLIMITED, PoolDraft, warn_of_the_rest
from fairslice.core.errors import InputError
from fairslice.core.pool_specs.spec import namespace_name, pool_name
from fairslice.core.requests.fields import Field, shown

_MARKS = ("backend", "platforms", "default_platform", "resources")
_MOST_POOLS = 5000


def drafts(root: Field) -> Iterator[PoolDraft]:
    """There are none if the document is not OSMO's."""
    # As `osmo config show POOL` prints it, and as the two layouts of OSMO's Helm values hold it.
    sections = (root, root["services"]["configs"], root["configuration"])
    section = next((each for each in sections if each["pools"].given), root)
    backends: list[str] = []
    for key, pool in _pools(section):
        name = _name(pool, key)
        warn_of_the_rest(pool, ("name", "description", "backend", "resources", "status", "resource_usage"))
        warn_of_the_rest(pool["resources"], ("gpu",))
        if (backend := pool["backend"].read(str)) and backend not in backends:
            if backends:
                pool["backend"].warn(f"differs from {shown(backends[0])}: keep only one cluster's pools")
            backends.append(backend)
        namespace = section["backends"][backend or ""]["k8s_namespace"].read(namespace_name)
        gpu = pool["resources"]["gpu"]
        gpu.entries(("guarantee", "weight", "maximum"))
        yield PoolDraft(
            pool,
            name,
            *(gpu["guarantee"], gpu["weight"], gpu["maximum"]),
            defaults=(UNLIMITED, 1, UNLIMITED),
            description=pool["description"].read(str),
            namespaces=[namespace] if namespace else [],
        )


def pool_of(queue: str, namespace: str) -> str:
    """The Pool that `convert` makes for the KAI queue in which OSMO puts a pod. Another queue keeps its
    name."""
    start = f"osmo-pool-{namespace}-"
    return _as_pool_name(queue.removeprefix(start)) if queue.startswith(start) else queue


def _as_pool_name(written: str) -> str:
    return re.sub(r"[_ ]", "-", written.lower())


def _pools(section: Field) -> list[tuple[str | None, Field]]:
    """Each with the key that it stands under, if any."""
    if section["node_sets"].given:  # as `osmo pool list` prints them: once for each set of nodes
        node_sets = section["node_sets"].items("", _MOST_POOLS)
        listed = [each for node_set in node_sets for each in node_set["pools"].items("", _MOST_POOLS)]
        return [(None, each) for each in {str(each["name"].value): each for each in listed}.values()]
    if isinstance(section["pools"].value, list):
        return [(None, each) for each in section["pools"].items("", _MOST_POOLS)]
    if section["pools"].given:
        return list(section["pools"].entries().items())
    if _is_pool(section):
        return [(None, section)]
    if isinstance(section.value, dict) and not section.value.keys() & {"apiVersion", "kind", "spec"}:
        entries = section.entries()
        return list(entries.items()) if any(map(_is_pool, entries.values())) else []
    return []


def _is_pool(each: Field) -> bool:
    return any((each[key]["gpu"] if key == "resources" else each[key]).given for key in _MARKS)


def _name(pool: Field, key: str | None) -> str:
    written = key or pool["name"].read(str, if_missing="give the pool a name") or ""
    name = _as_pool_name(written)
    try:
        if written and pool_name(name) != written:
            pool.warn(f"{shown(written)} is renamed {name}, as Kubernetes requires")
    except InputError as error:
        pool.refuse(str(error))
    return name
