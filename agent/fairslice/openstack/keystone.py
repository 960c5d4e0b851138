"""Reads and registers our unified limits."""

from collections import defaultdict
from collections.abc import Collection
from typing import Literal, NamedTuple
from urllib.parse import quote

from fairslice.core.openstack.entitlements import LIMITS, Answer, Problem
from fairslice.openstack.service import CloudError, Json, Service


class Addition(NamedTuple):
    kind: Literal["service", "limit"]
    name: str
    default: int | None = None  # of a limit


async def read_limits(keystone: Service, service_type: str, projects: Collection[str]) -> Answer | Problem:
    service = _service_id(keystone, service_type)
    registered = await _registered(keystone, service) if service else {}
    if not service or registered.keys() != LIMITS.keys():
        cure = "run `fairslice openstack register`"
        return Problem("NotRegistered", f"Keystone lacks the limits of service {service_type}: {cure}")

    pages = [await keystone.get("/limits", service_id=service)]
    if pages[0].get("truncated"):  # by its `list_limit`, and it has no further pages of limits
        pages += [await keystone.get("/limits", service_id=service, project_id=each) for each in projects]
        if any(page.get("truncated") for page in pages[1:]):
            raise CloudError(0, "Keystone cuts short even one project's limits: raise its list_limit")
    own = defaultdict[str, dict[str, int]](dict)
    for limit in (limit for page in pages for limit in page["limits"]):
        name = limit["resource_name"]
        if limit["project_id"] and name in registered and limit["region_id"] == registered[name]["region_id"]:
            own[limit["project_id"]][name] = limit["resource_limit"]

    found = {each: await _look_up(keystone, "project", each) for each in projects}
    doubts = {each: _doubt(keystone, each, found[each], own) for each in projects if each not in own}
    domain_ids = {each["domain_id"] for each in found.values() if each}
    domains = {each: await _look_up(keystone, "domain", each) for each in domain_ids}
    disabled = {
        project
        for project, each in found.items()
        if each
        and not (each.get("enabled", True) and (domains[each["domain_id"]] or {}).get("enabled", True))
    }
    defaults = {name: each["default_limit"] for name, each in registered.items()}
    unknown = {project: doubt for project, doubt in doubts.items() if doubt}
    return Answer(defaults, dict(own), unknown, disabled)


async def _look_up(keystone: Service, kind: str, key: str) -> Json | None:
    """Empty if there is none, and None if the token may not see it."""
    try:
        found = await keystone.find(f"/{kind}s/{quote(key)}")
    except CloudError as error:
        if error.status != 403:
            raise
        return None
    return found[kind] if found else {}


def _doubt(keystone: Service, project: str, found: Json | None, seen: Collection[str]) -> Problem | None:
    """Whether a project that lists no limits really has none: Keystone leaves out what a token may not see,
    and says nothing. Which roles of a project's token see other projects depends on the release, so such a
    token is believed once it has shown another's limit."""
    token, cure = keystone.token, "use a system-scoped reader"
    hidden = Problem("TooLittleVisible", f"the token may not see the limits of project {project}: {cure}")
    if token.project_scoped and project != token.project_id and not set(seen) - {token.project_id}:
        return hidden
    if found is None:
        return None if token.project_scoped else hidden
    if not found:
        return Problem("ProjectMissing", f"Keystone has no project with the ID {project}")
    return hidden if token.domain_scoped and found["domain_id"] != token.domain_id else None


async def register(keystone: Service, service_type: str, dry_run: bool) -> list[Addition]:
    """Adds what is missing, and says what. It changes nothing that is there."""
    added = []
    if not (service := _service_id(keystone, service_type)):
        added.append(Addition("service", service_type))
        if not dry_run:
            body = {"type": service_type, "name": service_type, "description": "GPUs in Kubernetes"}
            service = (await keystone.call("POST", "/services", json={"service": body}))["service"]["id"]
    registered = await _registered(keystone, service) if service else {}
    missing = {name: limit for name, limit in LIMITS.items() if name not in registered}
    if missing and not dry_run:
        bodies = [
            {"service_id": service, "resource_name": name, "default_limit": default, "description": text}
            for name, (_, default, text) in missing.items()
        ]
        await keystone.call("POST", "/registered_limits", json={"registered_limits": bodies})
    return added + [Addition("limit", name, limit.default) for name, limit in missing.items()]


def _service_id(keystone: Service, service_type: str) -> str | None:
    """From the token's catalog, since listing services takes a further right."""
    catalog = keystone.token.service_catalog.catalog or ()
    return next((each["id"] for each in catalog if each["type"] == service_type), None)


async def _registered(keystone: Service, service: str) -> dict[str, Json]:
    """One that is registered for our region counts before one for no region."""
    found = {}
    for name in LIMITS:
        page = await keystone.get("/registered_limits", service_id=service, resource_name=name)
        by_region = {each["region_id"]: each for each in page["registered_limits"]}
        if limit := by_region.get(keystone.region) or by_region.get(None):
            found[name] = limit
    return found
